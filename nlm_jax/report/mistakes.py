"""Where a fine-tuned encoder errs, for the report."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nlm_jax.data.entities import Entity
from nlm_jax.data.examples import Example
from nlm_jax.report import plots
from nlm_jax.tasks import Classify, MultiLabel, metrics
from nlm_jax.tasks.answer import Questions, answer_scores
from nlm_jax.tasks.calibration import Decisions
from nlm_jax.tasks.choose import Choices
from nlm_jax.tasks.encoder_task import Split
from nlm_jax.tasks.own import Plugged
from nlm_jax.tasks.sequence import Outputs, Sequences
from nlm_jax.tasks.tag import TaggedTexts

MISTAKES = 20
MOST_CLASSES_IN_A_MATRIX = 30
CONFIDENT = "The most confident mistakes"


class Mistake(NamedTuple):
    example: Example
    true: str
    predicted: str
    size: float


class ClassRow(NamedTuple):
    name: str
    precision: float
    recall: float
    f1: float
    support: int


def mistakes_in(held_out: Split, outputs: Outputs) -> dict[str, Any]:
    details = _task_details(held_out, outputs)
    if "classes" in details:
        classes = (ClassRow(*row) for row in details["classes"])
        details["classes"] = sorted(
            classes, key=lambda row: (not row.support, row.f1, -row.support)
        )
    if decisions := held_out.decisions(outputs):
        # With several labels, a row is as sure as its least sure class, and right if all are.
        confidence, right = (values.reshape(len(outputs), -1) for values in decisions)
        by_row = Decisions(confidence.min(1), np.asarray(right.all(1)))
        details["plots"] = [plots.reliability(decisions), plots.accuracy_by_coverage(by_row)]
    return details


def _task_details(held_out: Split, outputs: Outputs) -> dict[str, Any]:
    if isinstance(held_out, TaggedTexts):
        return _tag_details(held_out, outputs)
    if isinstance(held_out, Questions | Choices):
        of = _answer_mistake if isinstance(held_out, Questions) else _choice_mistake
        found = map(of, held_out.examples, held_out.predictions(outputs))
        return _worst(CONFIDENT, "confidence", "{:.1%}", filter(None, found))
    assert isinstance(held_out, Sequences)
    if isinstance(held_out.task, Classify):
        return _class_details(held_out.task, held_out, outputs)
    if isinstance(held_out.task, MultiLabel):
        return _label_set_details(held_out.task, held_out, outputs)
    if isinstance(held_out.task, Plugged):
        return _own_details(held_out.task, held_out, outputs)
    return _score_details(held_out, outputs)


def _worst(title: str, measure: str, style: str, found: Iterable[Mistake]) -> dict[str, Any]:
    worst = sorted(found, key=lambda mistake: -abs(mistake.size))[:MISTAKES]
    rows = [(*mistake[:3], style.format(mistake.size)) for mistake in worst]
    return {"mistakes": rows, "mistakes_title": title, "mistakes_measure": measure}


def _class_details(task: Classify, held_out: Sequences, outputs: Outputs) -> dict[str, Any]:
    labels, predicted = task.labels, outputs.argmax(-1)
    confusion = metrics.confusion_matrix(held_out.targets, predicted, len(labels))
    wrong = [
        Mistake(example, example.label, guess["label"], max(guess["scores"].values()))
        for index in np.flatnonzero(predicted != held_out.targets).tolist()
        for example, guess in [(held_out.examples[index], task.prediction(outputs[index]))]
    ]
    mixed_up = [
        (labels[true], labels[guess], confusion[true, guess])
        for true, guess in np.argwhere(confusion)
        if true != guess
    ]
    return {
        "labels": labels,
        "confusion": confusion.tolist() if len(labels) <= MOST_CLASSES_IN_A_MATRIX else None,
        "mixed_up": sorted(mixed_up, key=lambda pair: -pair[2])[:MISTAKES],
        "classes": list(zip(labels, *metrics.class_scores(confusion), strict=True)),
    } | _worst(CONFIDENT, "confidence", "{:.1%}", wrong)


def _score_details(held_out: Sequences, outputs: Outputs) -> dict[str, Any]:
    errors = (
        Mistake(example, f"{true:g}", f"{value:.4g}", value - true)
        for example, true, (value,) in zip(
            held_out.examples, held_out.targets, outputs, strict=True
        )
    )
    scatter = plots.scatter(held_out.targets, outputs[:, 0])
    return _worst("The largest errors", "error", "{:+.4g}", errors) | {"plots": [scatter]}


def _own_details(task: Plugged, held_out: Sequences, outputs: Outputs) -> dict[str, Any]:
    losses = np.asarray(task.losses(outputs, held_out.targets))
    found = (
        Mistake(example, example.label, str(task.prediction(outputs[index])), losses[index])
        for index in np.argsort(-losses)[:MISTAKES].tolist()
        for example in [held_out.examples[index]]
    )
    return _worst("The largest losses", "loss", "{:.3g}", found)


def _label_set_details(task: MultiLabel, held_out: Sequences, outputs: Outputs) -> dict[str, Any]:
    def named(flags: np.ndarray) -> str:
        return ", ".join(np.compress(flags, task.labels))

    wrong = (
        Mistake(example, named(true), named(chosen), (true != chosen).sum())
        for example, true, chosen in zip(
            held_out.examples, held_out.targets, outputs > 0, strict=True
        )
        if (true != chosen).any()
    )
    scores = task.class_scores(outputs, held_out.targets)
    classes = list(zip(task.labels, *scores, strict=True))
    return _worst("The worst mistakes", "wrong labels", "{}", wrong) | {"classes": classes}


def _tag_details(held_out: TaggedTexts, outputs: Outputs) -> dict[str, Any]:
    def only_in(example: Example, these: Sequence[Entity], others: Sequence[Entity]) -> str:
        text = example.texts[0]
        return ", ".join(f"{text[e.start : e.end]} ({e.label})" for e in these if e not in others)

    found = held_out.entities(held_out.word_tags(outputs))
    wrong = (
        Mistake(example, only_in(example, true, ours), only_in(example, ours, true), len(differ))
        for example, ours in zip(held_out.examples, found, strict=True)
        if (differ := {*(true := example.label.entities)} ^ {*ours})
    )
    classes = [(name, *metrics.scores_of(*n)) for name, n in held_out.counts(found).items()]
    return _worst("The worst mistakes", "entities that differ", "{}", wrong) | {"classes": classes}


def _choice_mistake(example: Example, guess: dict[str, Any]) -> Mistake | None:
    if guess["label"] == str(example.label):
        return None
    prompt, true = example._replace(texts=example.texts[:1]), example.texts[1 + example.label]
    return Mistake(prompt, true, guess["choice"], guess["scores"][guess["label"]])


def _answer_mistake(example: Example, guess: dict[str, Any]) -> Mistake | None:
    """Only an answer that shares no word with a true one."""
    if any(answer_scores(guess["answer"], [answer.text for answer in example.label])):
        return None
    return Mistake(example, example.label[0].text, guess["answer"], guess["score"])
