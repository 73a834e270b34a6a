"""Where a fine-tuned encoder errs, in the form that the report shows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from nlm_jax.data.layouts.examples import Example

MISTAKES = 20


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
