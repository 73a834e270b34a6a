"""Does one vector for a whole source hurt long sentences?

Multi30k's captions are short, so up to four are joined into one source of at most 60 words.
The two models differ only in attention.
"""

import random
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.claims import runs_folder
from experiments.claims.translation import files
from experiments.results import record
from nlm_jax.tasks.translate import metrics
from nlm_jax.training.run_folder import RunFolder

RECIPE = {"model.name": "rnn-bahdanau", "model.width": 128, "model.dropout": 0.1}
RECIPE |= {"train.precision": "float32"}
RECIPE |= {"tokenizer.vocab_size": 2000, "data.max_length": 128, "eval.lowercase": True}
# The rate is constant, so that a curve that flattens does not owe that to a schedule.
RECIPE |= {"optim.schedule": "constant", "optim.lr": 4e-3, "optim.warmup_steps": 100}
RECIPE |= {"train.epochs": 20, "train.metric": "loss", "train.patience": 2, "train.seed": 0}
MODELS = {
    "with attention": {"model.attention": "bahdanau", "model.score": "scaled_dot"},
    "without attention": {"model.attention": "none"},
}
MOST_WORDS, BAND, TESTS_IN_A_BAND = 60, 10, 300
Pair = tuple[str, str]


def captions(split: str) -> list[Pair]:
    sides = (path.read_text("utf-8").replace("\t", " ").splitlines() for path in files(split))
    return list(zip(*sides, strict=True))


def joined(pairs: list[Pair]) -> Pair:
    sources, targets = zip(*pairs, strict=True)
    return " ".join(sources), " ".join(targets)


def write_joined(split: str, out: Path) -> list[Path]:
    """Each caption is used once, in a group of one to four."""
    left, draws, pairs = captions(split), random.Random(0), []
    while left:
        count = draws.choice((1, 1, 2, 3, 4))
        pair, left = joined(left[:count]), left[count:]
        pairs += [pair] * (len(pair[0].split()) <= MOST_WORDS)
    paths = [out / f"{split}.{language}" for language in ("de", "en")]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(lines), encoding="utf-8")
    return paths


def tests_by_length() -> dict[str, list[Pair]]:
    """As many in each band of ten words, drawn from the test set's captions."""
    pool, draws = captions("test_2016_flickr"), random.Random(0)
    pairs = dict.fromkeys(joined(draws.sample(pool, draws.randint(1, 4))) for _ in range(40_000))
    return {
        f"{low} to {low + BAND - 1}": [
            pair for pair in pairs if low <= len(pair[0].split()) < low + BAND
        ][:TESTS_IN_A_BAND]
        for low in range(1, MOST_WORDS, BAND)
    }


def measure(attention: dict[str, str], out: Path) -> dict[str, Any]:
    data = {"data": write_joined("train", out), "eval_data": write_joined("val", out)}
    run = out / attention["model.attention"]
    model = nlm_jax.train("translate", **data, out=run, settings=RECIPE | attention)
    bands = []
    for words, pairs in tests_by_length().items():
        sources, targets = zip(*pairs, strict=True)
        outputs = [each["text"] for each in model(sources, settings={"decode.beams": 1})]
        bleu = metrics(outputs, targets, lowercase=True)["bleu"]
        bands.append({"words": words, "sentences": len(pairs), "bleu": bleu})
    curve = [line for line in RunFolder(run).metrics.lines() if "eval_loss" in line]
    return {
        "attention": attention,
        "validation": model.results,
        "test_by_length": bands,
        "curve": curve,
    }


if __name__ == "__main__":
    (out := runs_folder(__doc__) / "bottleneck").mkdir(exist_ok=True)
    models = {name: measure(attention, out) for name, attention in MODELS.items()}
    record("bottleneck", {"settings": RECIPE, "models": models})
