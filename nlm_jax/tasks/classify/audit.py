"""Likely wrong labels, by confident learning (Northcutt et al. 2021), and copies that disagree."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nlm_jax import console
from nlm_jax.config.run import FOLDS
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError
from nlm_jax.tasks.fine_tuning.baselines import BASELINE_C
from nlm_jax.tasks.fine_tuning.cross_validation import held_out_folds
from nlm_jax.tasks.fine_tuning.sequence import Sequences

if TYPE_CHECKING:
    from nlm_jax.tasks.fine_tuning.job import FineTuningJob

Scores = Float[np.ndarray, "examples classes"]
# From the rows to learn from and those to judge, to a fine-tuned model's predictions.
FineTune = Callable[[Sequence[Example], Sequence[Example]], list[dict[str, Any]]]
SURE_MARGIN = 0.5  # by which a suggestion's score is over the label's, to be listed in any case


class Audit(NamedTuple):
    suspects: list[dict[str, Any]]  # worst first
    rows: int
    agreement: float  # of the judge with the labels
    baseline: float  # the agreement of a judge that ignores the texts


def audit(job: "FineTuningJob", fine_tune: FineTune | None) -> Audit:
    """Near-copies of a text share a fold, so no judge has learned the row or a copy of it."""
    data, task, split = job.data, job.task, job.train
    assert isinstance(split, Sequences)
    examples, keys = split.examples, data.keys(split.examples)
    if (learned := data.memory.holds(examples).sum()) or not data.memory.is_complete:
        what = f"has learned {learned:,}" if learned else "may have learned some"
        raise NlmError(
            f"{job.start.name} {what} of these rows, and would only agree with them.\n"
            "Give the encoder that it started from, or leave out --model."
        )
    if len(folds := held_out_folds(data.train_groups.tolist(), task.strata(examples), FOLDS)) < 2:
        raise NlmError("All the texts are alike, so none can judge another.\nGive more rows.")
    scores = _fine_tuned(split, folds, fine_tune) if fine_tune else _probed(job, split, folds)
    flags = split.targets if task.multi_label else np.eye(task.outputs, dtype=bool)[split.targets]
    chosen = (
        scores > 0.5 if task.multi_label else np.eye(task.outputs, dtype=bool)[scores.argmax(1)]
    )
    differs = (chosen != flags).any(1)
    # From 0 for a label that the judge is sure of, to 1 for one that it is sure is wrong.
    if task.multi_label:
        doubt = np.abs(flags - scores).max(1)
    else:
        doubt = (1 + np.where(flags, 0, scores).max(1) - scores[flags]) / 2
    is_suspect = differs & (
        _confident_errors(flags, scores, task.multi_label) | (2 * doubt - 1 > SURE_MARGIN)
    )

    copies, is_glob = defaultdict(list), len({example.path for example in examples}) > 1
    for number, key in enumerate(keys):
        copies[key].append(number)

    def named(row: Bool[np.ndarray, " classes"]) -> Any:
        names = list(compress(task.labels, row))
        return names if task.multi_label else names[0]

    suspects = []
    for number in np.argsort(-doubt, kind="stable").tolist():
        example = examples[number]
        others = [examples[n] for n in copies[keys[number]] if (flags[n] != flags[number]).any()]
        if is_suspect[number] or others:
            suspects.append(
                ({"file": example.path} if is_glob else {})
                | {"line": example.line}
                | dict(zip(("text", "pair"), example.texts, strict=False))
                | {"label": named(flags[number]), "suggested": named(chosen[number])}
                | {"score": float(doubt[number])}
                | {"copies": [e.place if is_glob else e.line for e in others[:20]]}
            )
    commonest = np.unique(flags, axis=0, return_counts=True)[1].max() / len(examples)
    return Audit(suspects, len(examples), 1 - differs.mean(), commonest)


def _probed(job: "FineTuningJob", split: Sequences, folds: Sequence[np.ndarray]) -> Scores:
    """Linear models of the frozen encoder's vectors, which a few wrong labels hardly move."""
    with console.spinner("Reading the texts with the frozen encoder"):
        features = job.frozen_features()
    outputs = np.zeros((len(features), split.task.outputs), np.float32)
    with console.spinner("Judging each fold by the others"):
        for fold in folds:
            outputs[fold] = split.problem.fit(features, ~fold, BASELINE_C)(features[fold])
    return _scores(split, split.predictions(split.cross_calibrated(outputs)))


def _fine_tuned(split: Sequences, folds: Sequence[np.ndarray], fine_tune: FineTune) -> Scores:
    scores = np.zeros((len(split.examples), split.task.outputs))
    for number, fold in enumerate(folds, start=1):
        console.say(f"Fine-tuning without fold {number} of {len(folds)}")
        halves = (list(compress(split.examples, some)) for some in (~fold, fold))
        scores[fold] = _scores(split, fine_tune(*halves))
    return scores


def _scores(split: Sequences, predictions: Sequence[dict[str, Any]]) -> Scores:
    return np.array([[p["scores"].get(name, 0) for name in split.task.labels] for p in predictions])


def _confident_errors(
    flags: Bool[np.ndarray, "examples classes"], scores: Scores, multi_label: bool
) -> Bool[np.ndarray, " examples"]:
    from cleanlab.filter import find_label_issues  # slow to import

    def found(labels: np.ndarray, scores: Scores) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # of classes with one row
            return find_label_issues(labels, scores, filter_by="confident_learning", n_jobs=1)

    if not multi_label:
        return found(flags.argmax(1), scores)
    each = zip(flags.T.astype(int), scores.T, strict=True)
    errors = [found(yes, np.c_[1 - p, p]) for yes, p in each if 0 < yes.sum() < len(yes)]
    return np.any([np.zeros(len(flags), bool), *errors], axis=0)
