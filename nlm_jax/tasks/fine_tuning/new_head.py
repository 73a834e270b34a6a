"""`load(head=...)`: a task's head on any encoder, to train in a loop of one's own."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from nlm_jax import console
from nlm_jax.errors import NlmError, listing, suggestion
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.architectures.heads import ENCODER_HEADS
from nlm_jax.tasks import task_named


def put_head(folder: ModelSpec, task: str, labels: Iterable[object] | None) -> ModelSpec:
    """A trained head is kept, if it is for the same task and no other labels are given."""
    if task not in ENCODER_HEADS:
        raise NlmError(f"{task} is not a head. {suggestion(task, ENCODER_HEADS)}")
    if task not in folder.config.architecture.heads:
        raise NlmError(f"{folder.name} takes no head for {task}.\nChoose an encoder, such as BERT.")
    if isinstance(labels, Set | Mapping):
        raise NlmError(
            f"The labels are a {type(labels).__name__}.\nList them in the logits' order."
        )
    names = None if labels is None else tuple(map(str, labels))
    if folder.config.task == task and names in (None, folder.config.labels):
        return folder
    # A task whose outputs are not classes has names for them already.
    named: Any = task_named(task)
    usual = None if named.has_classes else named.labels
    if usual is not None and names is not None:
        raise NlmError(f"A head for {task} has no classes.\nLeave out labels.")
    if usual is None and (
        isinstance(labels, str) or not names or not 1 < len(names) == len({*names})
    ):
        raise NlmError(
            f"The labels are {labels!r}, but a head for {task} needs two or more, each once.\n"
            'Give them in the order of the logits, as in labels=["no", "yes"].'
        )
    folder = folder.with_new_head(task, names or usual or ())
    console.say(f"New, with random weights: {listing(folder.new_layers)}.")
    return folder
