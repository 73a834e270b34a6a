"""Scores of predictions against targets, and the worst mistakes as the report shows them.

A score that is undefined, as for a constant guess, is 0.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nlm_jax.data.layouts.examples import Example

Confusion = Int[np.ndarray, "true predicted"]
Counts = Int[np.ndarray, "*classes"]
Values = Float[np.ndarray, " examples"]
BITS = "bits_per_byte"
LOWER_IS_BETTER = {"loss", "rmse", "mae", "perplexity", BITS}
MISTAKES = 20


class ClassScores(NamedTuple):
    precision: Float[np.ndarray, " classes"]
    recall: Float[np.ndarray, " classes"]
    f1: Float[np.ndarray, " classes"]
    support: Int[np.ndarray, " classes"]


def selection_score(name: str, scores: dict[str, float], lower_too: Collection[str] = ()) -> float:
    """Return one of the scores, with the sign that makes more of it better."""
    return -scores[name] if name in LOWER_IS_BETTER or name in lower_too else scores[name]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # which a float still holds


def confusion_matrix(
    true: Int[np.ndarray, " examples"], predicted: Int[np.ndarray, " examples"], classes: int
) -> Confusion:
    return np.bincount(true * classes + predicted, minlength=classes**2).reshape(classes, classes)


def class_scores(confusion: Confusion) -> ClassScores:
    return scores_of(confusion.diagonal(), confusion.sum(1), confusion.sum(0))


def scores_of(right: Counts, true: Counts, predicted: Counts) -> ClassScores:
    return ClassScores(
        precision=right / np.maximum(predicted, 1),
        recall=right / np.maximum(true, 1),
        f1=2 * right / np.maximum(true + predicted, 1),
        support=true,
    )


def matthews(confusion: Confusion) -> float:
    """Return the correlation between the one-hot rows of the true and the predicted classes."""
    counts = confusion.astype(np.float64)
    true, predicted, total = counts.sum(1), counts.sum(0), counts.sum()
    spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
    return float((counts.trace() * total - true @ predicted) / spread**0.5) if spread else 0.0


def pearson(a: Values, b: Values) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def spearman(a: Values, b: Values) -> float:
    from scipy.stats import rankdata  # slow to import, and only regression needs it

    return pearson(rankdata(a), rankdata(b))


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


def worst(title: str, measure: str, style: str, found: Iterable[Mistake]) -> dict[str, Any]:
    largest = sorted(found, key=lambda mistake: -abs(mistake.size))[:MISTAKES]
    rows = [(*mistake[:3], style.format(mistake.size)) for mistake in largest]
    return {"mistakes": rows, "mistakes_title": title, "mistakes_measure": measure}


def most_confident(found: Iterable[Mistake]) -> dict[str, Any]:
    return worst("The most confident mistakes", "confidence", "{:.1%}", found)


def worst_classes_first(rows: Iterable[Iterable[Any]]) -> dict[str, Any]:
    classes = (ClassRow(*row) for row in rows)
    return {"classes": sorted(classes, key=lambda row: (not row.support, row.f1, -row.support))}
