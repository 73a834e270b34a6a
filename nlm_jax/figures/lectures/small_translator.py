"""The running example's translator: English to Spanish, for made-up sentences."""

import functools
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.api.model import Model, load
from nlm_jax.api.train import train
from nlm_jax.errors import NlmError
from nlm_jax.figures.lectures.subjects import QUESTION, name_of, opened
from nlm_jax.files import cache_folder, write_text
from nlm_jax.version import __version__

FEMININE = {"library": "biblioteca", "school": "escuela", "station": "estación", "house": "casa"}
FEMININE |= {"church": "iglesia", "shop": "tienda", "kitchen": "cocina", "street": "calle"}
MASCULINE = {"bank": "banco", "museum": "museo", "park": "parque", "hotel": "hotel"}
MASCULINE |= {"market": "mercado", "train": "tren", "book": "libro", "bridge": "puente"}
ADJECTIVES = {"old": "viej", "new": "nuev", "small": "pequeñ", "red": "roj", "white": "blanc"}
# Each is written as often as it counts. Some English has several translations, so that the model
# has something to be unsure of. For "I love", the likeliest first word begins no likeliest text.
FRAMES = (
    ("Where is {}", "Dónde está {}", 3),
    ("Where is {}", "Dónde queda {}", 1),
    ("Where is {}?", "¿Dónde está {}?", 2),
    ("Here is {}", "Aquí está {}", 1),
    ("This is {}", "Esto es {}", 1),
    ("I see {}", "Veo {}", 1),
    ("I like {}", "Me gusta {}", 1),
    ("I love {}", "Me encanta {}", 3),
    ("I love {}", "Me fascina {}", 2),
    ("I love {}", "Me gusta {}", 2),
    ("I love {}", "Yo adoro {}", 5),
    ("We are looking for {}", "Buscamos {}", 1),
    ("I do not know {}", "No conozco {}", 1),
)
# In these, every word varies, so that a model has to look at each one to translate it.
WISHES = {"want": "quiero", "need": "necesito", "hope": "espero"}
VERBS = {"see": "ver", "visit": "visitar", "find": "encontrar"}
DAYS = {"today": "Hoy", "tomorrow": "Mañana", "now": "Ahora"}
PLANS = [
    (english, f"{DAYS[day]} {WISHES[wish]} {VERBS[verb]} {{}}")
    for wish, verb, day in itertools.product(WISHES, VERBS, DAYS)
    for english in (f"I {wish} to {verb} {{}} {day}", f"{day.title()} I {wish} to {verb} {{}}")
]
RECIPE = {"tokenizer.name": "word", "model.width": 48, "model.dropout": 0.0, "data.max_length": 16}
RECIPE |= {"train.steps": 600, "train.batch_size": 32, "optim.lr": 5e-3, "data.eval_share": 0}
RECIPE |= {"train.precision": "float32", "train.label_smoothing": 0.05, "train.log_every": 100}
TOY = "A toy translator, which knows a few dozen words"
ABOUT = (
    f'The model is a small translator, trained on generated pairs without "{QUESTION}". It knows '
    "a few dozen words; --model takes another."
)


def sentence_pairs() -> Iterator[tuple[str, str]]:
    frames = [(source, target) for source, target, count in FRAMES for _ in range(count)]
    for (english, spanish), noun in itertools.product(frames + PLANS, FEMININE | MASCULINE):
        feminine = noun in FEMININE
        name = (FEMININE | MASCULINE)[noun]
        articles = {"the": "la", "a": "una"} if feminine else {"the": "el", "a": "un"}
        for (article, articulo), adjective in itertools.product(
            articles.items(), ["", *ADJECTIVES]
        ):
            after = adjective and ADJECTIVES[adjective] + ("a" if feminine else "o")
            article = "an" if (article, adjective) == ("a", "old") else article
            source = english.format(" ".join(filter(None, (article, adjective, noun))))
            if source.rstrip("?") != QUESTION:
                yield source, spanish.format(f"{articulo} {name} {after}".rstrip())


def translator(
    model: Any, preset: str = "transformer-tiny", or_decoder: bool = False
) -> tuple[Model, str]:
    """Return the user's model or else the small one, and a sentence that says which."""
    if model is None:
        return _small(preset, cache_folder()), ABOUT
    family = (loaded := opened(model))._spec.config.family
    if family != "encoder-decoder" and not (or_decoder and family == "decoder"):
        kind = "a translator or a language model" if or_decoder else "a translator"
        raise NlmError(f"{name_of(model)} is not {kind}.\nGive one, such as a translate run.")
    return loaded, f"The model is {name_of(model)}."


@functools.cache
def _small(preset: str, cache: Path) -> Model:
    table = "".join(f"{source}\t{target}\n" for source, target in sentence_pairs())
    digest = hashlib.sha256(f"{table}{RECIPE}{__version__}".encode()).hexdigest()[:12]
    folder = cache / "figures" / digest
    if (folder / preset / "results.json").exists():
        return load(folder / preset)
    console.say(f"Training a small {preset} for the figures. It is kept in {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / "pairs.tsv", f"source\ttarget\n{table}")
    with console.quietly():
        data = folder / "pairs.tsv"
        return train("translate", model=preset, data=data, out=folder / preset, settings=RECIPE)
