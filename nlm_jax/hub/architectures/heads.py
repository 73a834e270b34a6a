"""The kinds of head in a Transformers folder, each under the name of the task that it serves."""

from collections.abc import Callable
from typing import NamedTuple

from nlm_jax.config.architecture import Family


class HeadKind(NamedTuple):
    class_suffix: str  # how the name of Transformers' class ends
    reads_tokens: bool = False  # every one, rather than one vector for the text
    has_labels: bool = False
    problem_type: str | None = None
    # Where kinds share a class, the number of labels and the problem_type tell them apart.
    fits: Callable[[int, str | None], bool] = lambda labels, problem_type: True


ENCODER_HEADS = {
    "classify": HeadKind(
        "ForSequenceClassification",
        has_labels=True,
        problem_type="single_label_classification",
        fits=lambda labels, problem_type: labels != 1 and problem_type != "regression",
    ),
    "regress": HeadKind(
        "ForSequenceClassification",
        has_labels=True,
        problem_type="regression",
        fits=lambda labels, problem_type: labels == 1,
    ),
    "choose": HeadKind("ForMultipleChoice"),
    "tag": HeadKind("ForTokenClassification", reads_tokens=True, has_labels=True),
    "answer": HeadKind("ForQuestionAnswering", reads_tokens=True),
}
# The head for masks stands apart, since only a folder's weights show that it has one.
HEADS = ENCODER_HEADS | {"mlm": HeadKind("ForMaskedLM", reads_tokens=True)}
FAMILY_HEADS: dict[Family, str] = {"decoder": "lm", "encoder-decoder": "translate"}
