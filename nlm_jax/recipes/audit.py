"""Likely wrong labels, by confident learning (Northcutt et al. 2021), and copies that disagree."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float

from nlm_jax import console
from nlm_jax.config.run import FOLDS
from nlm_jax.errors import NlmError
from nlm_jax.evaluation.calibration import cross_calibrated
from nlm_jax.recipes.adaptive import held_out_folds
from nlm_jax.recipes.adaptive_data import AdaptiveData, Chosen
from nlm_jax.recipes.baselines import BASELINE_C
from nlm_jax.tasks.classify import MultiLabel
from nlm_jax.tasks.heads import texts_by_name
from nlm_jax.tasks.task import Prediction

Scores = Float[np.ndarray, "examples classes"]
# A judge predicts for the examples of each fold, without having learned that fold.
Judge = Callable[[Sequence[Chosen]], list[list[Prediction]]]
SURE_MARGIN = 0.5  # by which a suggestion's score is over the label's, to be listed in any case


class Audit(NamedTuple):
    suspects: list[dict[str, Any]]  # worst first
    rows: int
    agreement: float  # of the judge with the labels
    baseline: float  # the agreement of a judge that ignores the texts


def audit(data: AdaptiveData, judge: Judge) -> Audit:
    """Find the suspect rows. Near-copies share a fold, so no judge has learned a row's copy."""
    task, rows, examples = data.task, data.train, data.train.examples
    if (learned := data.seen.holds(examples).sum()) or not data.seen.is_complete:
        what = f"has learned {learned:,}" if learned else "may have learned some"
        raise NlmError(
            f"{data.spec.name} {what} of these rows, and would only agree with them.\n"
            "Give the encoder that it started from, or leave out --model."
        )
    if len(folds := held_out_folds(task, rows, data.groups, FOLDS)) < 2:
        raise NlmError("All the texts are alike, so none can judge another.\nGive more rows.")
    scores = np.zeros((len(examples), len(task.labels)))
    for fold, predictions in zip(folds, judge(folds), strict=True):
        scores[fold] = [[p["scores"].get(name, 0) for name in task.labels] for p in predictions]
    multi_label, one_hot = isinstance(task, MultiLabel), np.eye(len(task.labels), dtype=bool)
    flags = rows.targets if multi_label else one_hot[rows.targets]
    chosen = scores > 0.5 if multi_label else one_hot[scores.argmax(1)]
    differs = (chosen != flags).any(1)
    # From 0 for a label that the judge is sure of, to 1 for one that it is sure is wrong.
    if multi_label:
        doubt = np.abs(flags - scores).max(1)
    else:
        doubt = (1 + np.where(flags, 0, scores).max(1) - scores[flags]) / 2
    is_suspect = differs & (
        _confident_errors(flags, scores, multi_label) | (2 * doubt - 1 > SURE_MARGIN)
    )

    is_glob = len({example.path for example in examples}) > 1
    keys, copies = rows.copy_keys(data.spec.tokenizer, data.max_length), defaultdict(list)
    for number, key in enumerate(keys):
        copies[key].append(number)

    def named(row: Bool[np.ndarray, " classes"]) -> Any:
        names = list(compress(task.labels, row))
        return names if multi_label else names[0]

    suspects = []
    for number in np.argsort(-doubt, kind="stable").tolist():
        example = examples[number]
        others = [examples[n] for n in copies[keys[number]] if (flags[n] != flags[number]).any()]
        if is_suspect[number] or others:
            suspects.append(
                ({"file": example.path} if is_glob else {})
                | {"line": example.line}
                | texts_by_name(example)
                | {"label": named(flags[number]), "suggested": named(chosen[number])}
                | {"score": float(doubt[number])}
                | {"copies": [e.place if is_glob else e.line for e in others[:20]]}
            )
    commonest = np.unique(flags, axis=0, return_counts=True)[1].max() / len(examples)
    return Audit(suspects, len(examples), 1 - differs.mean(), commonest)


def probed(
    data: AdaptiveData, frozen: Any, mesh: Mesh, folds: Sequence[Chosen]
) -> list[list[Prediction]]:
    """Judge by linear models of the frozen encoder's vectors, which wrong labels hardly move."""
    task: Any = data.task
    rows: Any = data.train
    with console.spinner("Reading the texts with the frozen encoder"):
        features = rows.features(frozen, mesh)
    problem = task.linear_problem(rows)
    outputs = np.zeros((len(features), problem.outputs), np.float32)
    with console.spinner("Judging each fold by the others"):
        for fold in folds:
            outputs[fold] = problem.fit(features, ~fold, BASELINE_C)(features[fold])
    outputs = cross_calibrated(task.calibration, outputs, rows.targets)
    return [list(map(task.prediction, outputs[fold])) for fold in folds]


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
