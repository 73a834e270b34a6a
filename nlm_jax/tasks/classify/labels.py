"""What one label for a text and several have in common."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats.values import label_key
from nlm_jax.data.layouts.examples import Dataset, Example, read_dataset
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, excerpt, listing
from nlm_jax.tasks import per_text
from nlm_jax.tasks.task import Task

CLASS_SETTINGS = ("data.label_columns", "data.label_separator", "train.class_weights")
SETTINGS = (*per_text.SETTINGS, *CLASS_SETTINGS, "data.exact_labels")


def read(task: Task, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
    return read_dataset(source, options, "class", usual)


def classes_in(task: Task, example: Example) -> Sequence[str]:
    return example.label if isinstance(example.label, tuple) else [example.label]


def format_label(task: Task, row: dict[str, Any]) -> str:
    label = row["label"]
    return label if isinstance(label, str) else ", ".join(label) or "(none)"


def describe_counts(labels: Sequence[str], counts: Iterable[int], rows: int) -> str:
    each = zip(labels, counts, strict=True)
    return listing((f"{name!r} {n:,} ({n / rows:.0%})" for name, n in each), 30)


def refuse_lists(dataset: Dataset) -> None:
    """Refuse a file with several labels in a row, for a model that gives one."""
    if dataset.multi_label:
        raise NlmError(
            f"{dataset.source} has lists of labels, but the model is trained to give one class."
            "\nGive each row one label."
        )


def unknown_label(example: Example, label: str, known: Sequence[str]) -> NlmError:
    return NlmError(
        f"{example.place}: training never saw the label {excerpt(label)}. "
        f"The classes are {listing(known)}.\n"
        "Correct the label, remove the row, or train with examples of it."
    )


def places_by_name(labels: Collection[str], known: Sequence[str]) -> dict[str, int]:
    """Return the index in `known` of each label that is there, however it is spelled."""
    by_key = {label_key(name): place for place, name in enumerate(known)}
    return {
        label: known.index(label) if label in known else by_key[label_key(label)]
        for label in labels
        if label_key(label) in by_key
    }
