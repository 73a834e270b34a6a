"""What the figures are drawn from: models, configs, traces, results, and vectors for bare words."""

import functools
import re
import unicodedata
import zlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.api.model import Model, load
from nlm_jax.api.tracing import Trace
from nlm_jax.config.architecture import Family, NetworkConfig, Word2VecConfig
from nlm_jax.config.presets import ALL_PRESETS, BY_FAMILY
from nlm_jax.data.formats.text import composed
from nlm_jax.errors import NlmError, Unavailable, excerpt, listing
from nlm_jax.files import read_json
from nlm_jax.hub.opening import find_config
from nlm_jax.report.viewer import AttentionMap

QUESTION = "Where is the library"
TIRED = "The animal didn't cross the street because it was too tired."
BERT = "google-bert/bert-base-uncased"
MOST_TOKENS, MOST_WORDS = 40, 16  # that stay readable on a handout
UNTRAINED = "The embeddings and weights are random, from a fixed seed."
START_TOKEN = "<s>"
TARGET = "Dónde está la biblioteca"
# Each of these is the line at a slide's foot, which says where its numbers are from.
MADE_UP = "Made-up numbers, small enough to check by hand"
RANDOM = "Random weights: nothing here has been learned"
COMPUTED = "Computed from the formula"
DIAGRAM = "A diagram, with no model's numbers"
IN_A_WHEEL = Path(__file__).parents[1] / "results"
IN_A_CHECKOUT = Path(__file__).parents[3] / "experiments" / "results"

Config = TypeVar("Config", bound=NetworkConfig)


def opened(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    return _bert() if model == BERT else load(model)


@functools.cache
def _bert() -> Model:
    """Load BERT once. Any other name may be a folder that has been trained again since."""
    return load(BERT)


def name_of(model: Any) -> str:
    return model._spec.shared_name if isinstance(model, Model) else str(model)


def numbers_of(model: Any, usual: str = MADE_UP) -> str:
    """Say at a slide's foot which model it shows, or else the `usual`."""
    return usual if model is None else f"A real model: {name_of(model)}"


def sizes_of(model: Any) -> str:
    return f"A diagram, with the shape of {name_of(model)}"


def target_words(text: str, pair: str | None) -> list[str]:
    """Return the words of a translation: the user's, the running example's, or placeholders."""
    return words_of(pair or (TARGET if text == QUESTION else "y₁ y₂ y₃"))


def config_of(model: Any, kind: type[Config], *families: Family) -> Config:
    """Return the config of a preset or of any model, without loading its weights."""
    presets = {n: own for f in families for n, own in BY_FAMILY[f].items() if isinstance(own, kind)}
    if (name := name_of(model)) in presets:
        return presets[name]
    if name not in ALL_PRESETS:
        found = find_config(name)
        if found.family in families and isinstance(found.network, kind):
            return found.network
    raise NlmError(
        f"{name} is another kind of model.\n"
        f"Give one of the {' or '.join(families)} family, such as {listing(presets)}."
    )


def recorded(name: str, results: Any) -> tuple[dict[str, Any], str]:
    """Read a result from the user's folder or else ours, and say in a sentence which it was."""
    ours = IN_A_WHEEL if IN_A_WHEEL.is_dir() else IN_A_CHECKOUT
    if results is not None and not Path(results).is_dir():
        raise NlmError(f"{results} is not a folder.\nGive the one that holds {name}.json.")
    own = results is not None and Path(results, f"{name}.json").exists()
    if not (path := Path(results if own else ours, f"{name}.json")).exists():
        raise Unavailable(f"No {name}.json has been recorded.\nRun it, and give --results.")
    found = read_json(path)
    where = path if own else f"the project's {name}.json"
    cpu = found["machine"]["cpu"].split(",")[0]
    return found, f"The numbers are from {where}, measured on {cpu}."


def traced(model: Model, text: str, pair: str | None = None) -> Trace:
    check_known(model, text, pair)
    trace = model._trace(text, pair)
    if (count := max(len(trace.ids), len(trace.target))) > MOST_TOKENS:
        raise NlmError(
            f"The text has {count} tokens, and a figure has room for {MOST_TOKENS}.\n"
            "Shorten it, or use nlm attention."
        )
    return trace


def own_attention(model: Model, text: str) -> AttentionMap:
    if "rnn" in (trace := traced(model, text)).maps:
        raise NlmError(f"{name_of(model)} has no self-attention.\nGive a Transformer.")
    return next(iter(trace.maps.values()))


def check_known(model: Model, text: str, pair: str | None = None) -> None:
    """Refuse unknown words, since a figure of unknown tokens would not be about the user's text."""
    unknown = []
    for tokenizer, own in ((model.tokenizer, text), (model.tokenizer.for_targets, pair or "")):
        pieces = zip(own.split(), tokenizer.encode_bare(own.split()), strict=True)
        unknown += [word for word, ids in pieces if tokenizer.unknown_id in ids]
    if unknown:
        raise NlmError(
            f"The model does not know {listing(map(excerpt, dict.fromkeys(unknown)))}.\n"
            "Use other words, or give --model one that knows them. google-t5/t5-small translates "
            'any English that follows "translate English to German: ".'
        )


def place_of(model: Model, text: str, word: str) -> int:
    """Return the index of a word's first token, counting any special tokens and prefix."""
    text = composed(text)
    pattern = re.escape(composed(word))
    if not any(unicodedata.east_asian_width(letter) == "W" for letter in word):  # no spaces there
        pattern = rf"(?<!\w){pattern}(?!\w)"
    if len(word.split()) != 1 or not (found := re.search(pattern, text, re.IGNORECASE)):
        raise NlmError(f"{excerpt(text)} has no word {word!r}.\nName one with --set word=WORD.")
    if isinstance(model._spec.network, Word2VecConfig):
        raise NlmError(f"{name_of(model)} has one vector for a word.\nGive a contextual model.")
    prefix = composed(model._spec.prefix(model._config.data.prefix))
    (located,) = model.tokenizer.locate_all([(prefix + text,)])
    starts, stops = located.spans.T
    is_bare_space = np.isin(model.tokenizer.tokens(located.ids.tolist()), "\u2581")
    is_bare_space = is_bare_space[located.first : located.first + len(starts)]
    reached = (starts < stops) & (stops > len(prefix) + found.start()) & ~is_bare_space
    return located.first + int(reached.argmax())


def index_of(name: str, number: int, count: int) -> int:
    """Return the index of a layer or a head, which figures count from 1."""
    if number > count:
        raise NlmError(f"{name} is {number}.\nGive one from 1 to {count}.")
    return number - 1


def words_of(text: str) -> list[str]:
    if len(words := text.split()) > MOST_WORDS:
        raise NlmError(f"The text has {len(words)} words.\nThis figure has room for {MOST_WORDS}.")
    return list(map(console.visible, words))


def drawn(name: str, *shape: int) -> Float[np.ndarray, "*shape"]:
    """Draw random numbers that depend only on the name, with one decimal for checking by hand."""
    draws = np.random.default_rng(zlib.crc32(name.encode()))
    return draws.uniform(-1, 1, shape).round(1)


def embedded(words: list[str], width: int) -> Float[np.ndarray, "words width"]:
    return np.array([drawn(word, width) for word in words])
