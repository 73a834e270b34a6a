"""What is timed. A large input has ten times the rows of a small one."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from experiments.benchmarks.breadth import inputs
from experiments.benchmarks.speed.rows import BERT_BASE, MINILM, T5

DISTILBERT = "distilbert/distilbert-base-uncased"
DISTILGPT2 = "distilbert/distilgpt2"
NEW_TOKENS = 24
VOCABULARY = 4000  # of a trained tokenizer
WINDOW = 128  # tokens, of a language model's training

SIDES = ("command", "python", "peer")
NO_PEER, NO_FUNCTION = ("command", "python"), ("command", "peer")


class Row(NamedTuple):
    work: str  # the name of a function on each side
    task: str
    model: str | None  # None is the model that the task's small training run saved.
    source: Callable[[], Iterator[inputs.Record]]
    rows: int  # of the small input
    sides: tuple[str, ...] = SIDES
    large_model: str | None = None  # where the model is the input


class Job(NamedTuple):
    """One row at one size, as a side is given it."""

    work: str
    task: str
    model: str
    data: str
    held_out: str
    out: str
    precision: str  # of training


BATCH = {"lm": 8, "bilm": 8, "choose": 8, "answer": 8}


def batch_size(task: str) -> int:
    return BATCH.get(task, 32)


def training_settings(task: str) -> dict[str, Any]:
    """Return the settings under which `nlm train` does the work that the peer does."""
    if task == "word2vec":
        return {"train.epochs": 5}
    settings: dict[str, Any] = {"train.epochs": 1, "train.batch_size": batch_size(task)}
    settings["train.keep_best"] = False
    if task in ("classify", "regress", "choose", "tag", "answer"):
        settings["train.recipe"] = "plain"
    if task in ("lm", "mlm", "bilm"):
        settings["data.max_length"] = WINDOW
    return settings


def decoding_settings(task: str) -> dict[str, Any]:
    return {"decode.max_new_tokens": NEW_TOKENS} if task in ("lm", "translate") else {}


def _task(
    task: str, model: str, source: Callable, rows: int, evaluated: int, **others: tuple
) -> dict[str, Row]:
    """Return a task's three rows. `others` gives a work a source and a size of its own."""
    sides = NO_PEER if task == "bilm" else SIDES
    found = {f"{task}-train": Row("train", task, model, source, rows, sides)}
    for work in ("evaluate", "predict"):
        if own := others.get(work, (source, evaluated)):
            found[f"{task}-{work}"] = Row(work, task, None, *own, sides)
    return found


ROWS = {
    **_task("classify", MINILM, inputs.intents, 400, 800),
    **_task("regress", MINILM, inputs.similarities, 200, 400),
    **_task("choose", MINILM, inputs.endings, 80, 150),
    **_task("tag", MINILM, inputs.names, 300, 600),
    **_task("answer", MINILM, inputs.questions, 40, 80),
    **_task("embed", MINILM, inputs.matches, 150, 200),
    **_task("mlm", DISTILBERT, inputs.sentences, 64, 100, predict=(inputs.masked, 100)),
    **_task("lm", DISTILGPT2, inputs.sentences, 64, 80, predict=(inputs.sentences, 16)),
    **_task("translate", T5, inputs.translations, 64, 24),
    **_task("bilm", "elmo-tiny", inputs.sentences, 300, 400, predict=()),
    **_task(
        "word2vec",
        "skip-gram",
        inputs.lines,
        3800,
        0,
        evaluate=(inputs.analogies, 1900),
        predict=(inputs.words, 1000),
    ),
    "audit": Row("audit", "classify", MINILM, inputs.intents, 900, NO_FUNCTION),
    "explain": Row("explain", "classify", None, inputs.intents, 5),
    "score": Row("score", "lm", DISTILGPT2, inputs.endings, 20),
    "estimator": Row("estimator", "classify", MINILM, inputs.intents, 400, ("python",)),
    "export": Row("export", "embed", MINILM, inputs.sentences, 1, NO_FUNCTION, BERT_BASE),
    **{
        f"tokenizer-{kind}": Row("tokenizer", kind, "", inputs.lines, 4000)
        for kind in ("bpe", "byte-bpe", "unigram", "wordpiece")
    },
}
