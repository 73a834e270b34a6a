"""What one label for a text and several have in common."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from nlm_jax.data.formats.values import label_key
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError, excerpt, listing
from nlm_jax.tasks.fine_tuning.sequence_task import SequenceTask

CLASS_SETTINGS = ("data.label_columns", "data.label_separator", "train.class_weights")


class ClassTask(SequenceTask):
    can_abstain: ClassVar = True
    can_audit: ClassVar = True
    name: ClassVar = "classify"
    settings: ClassVar = (*SequenceTask.settings, *CLASS_SETTINGS, "data.exact_labels")
    has_classes: ClassVar = True
    is_calibrated_on_rows: ClassVar = True

    def classes_in(self, example: Example) -> Sequence[str]:
        return example.label if isinstance(example.label, tuple) else [example.label]

    def format_label(self, row: dict[str, Any]) -> str:
        label = row["label"]
        return label if isinstance(label, str) else ", ".join(label) or "(none)"


def unknown_label(example: Example, label: str, known: Sequence[str]) -> NlmError:
    return NlmError(
        f"{example.place}: training never saw the label {excerpt(label)}. "
        f"The classes are {listing(known)}.\n"
        "Correct the label, remove the row, or train with examples of it."
    )


def places_by_name(labels: Collection[str], known: Sequence[str]) -> dict[str, int]:
    """The index in `known` of each label that is there, however it is spelled."""
    by_key = {label_key(name): place for place, name in enumerate(known)}
    return {
        label: known.index(label) if label in known else by_key[label_key(label)]
        for label in labels
        if label_key(label) in by_key
    }
