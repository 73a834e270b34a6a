"""The kinds of head in a Transformers folder, each under the name of the task that it serves."""

from typing import NamedTuple

from nlm_jax.config.architecture import Family


class HeadKind(NamedTuple):
    class_suffix: str  # how the name of Transformers' class ends
    reads_tokens: bool = False  # every one, rather than one vector for the text
    has_labels: bool = False
    problem_type: str | None = None


_OF_SEQUENCES = HeadKind("ForSequenceClassification", has_labels=True)
ENCODER_HEADS = {
    "classify": _OF_SEQUENCES._replace(problem_type="single_label_classification"),
    "regress": _OF_SEQUENCES._replace(problem_type="regression"),
    "choose": HeadKind("ForMultipleChoice"),
    "tag": HeadKind("ForTokenClassification", reads_tokens=True, has_labels=True),
    "answer": HeadKind("ForQuestionAnswering", reads_tokens=True),
}
# The head for masks stands apart, since only a folder's weights show that it has one.
HEADS = ENCODER_HEADS | {"mlm": HeadKind("ForMaskedLM", reads_tokens=True)}
FAMILY_HEADS: dict[Family, str] = {"decoder": "lm", "encoder-decoder": "translate"}
