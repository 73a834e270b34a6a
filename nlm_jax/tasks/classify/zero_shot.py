"""Zero-shot classification (Yin et al. 2019): which label's sentence does the text entail?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from nlm_jax import console
from nlm_jax.config.run import DecodeConfig
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, listing
from nlm_jax.evaluation.calibration import Decisions
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import outputs_for
from nlm_jax.tasks.head_rows import Outputs, Targets
from nlm_jax.tasks.heads import HeadTask, check_truncation_side
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction

HYPOTHESIS = "This example is {}."


class Asked(NamedTuple):
    """The labels of the texts that were asked about, if they have any."""

    targets: Targets | None


@dataclass(frozen=True)
class ZeroShot(HeadTask):
    """An NLI model reads each text with each label's hypothesis, which gives that label's logit."""

    classifier: HeadTask  # the task for one label or for several, which takes those logits
    hypotheses: tuple[str, ...]
    entailment: int  # its place among the model's outputs
    contradiction: int | None  # Each label is weighed against this, or else against the others.

    name: ClassVar = "classify"
    has_classes: ClassVar = True

    @classmethod
    def of(cls, classifier: HeadTask, config: DecodeConfig, verdicts: Sequence[str]) -> Self:
        """Check the options of a call, for a model whose own classes are the `verdicts`."""
        labels, template = config.labels, config.hypothesis or HYPOTHESIS

        def place(verdict: str) -> int | None:
            return next((n for n, v in enumerate(verdicts) if v.lower().startswith(verdict)), None)

        if (entailment := place("entail")) is None:
            raise NlmError(
                f"Zero-shot labels need a model with a class named entailment, and this one has "
                f"{listing(verdicts)}.\nChoose an NLI model, such as facebook/bart-large-mnli."
            )
        fewest = 1 if config.multi_label else 2
        if len({*labels}) < max(len(labels), fewest) or not all(labels):
            raise NlmError(
                f"The labels are {list(labels)}, but must be two or more, each once.\n"
                "To judge each label by itself, set decode.multi_label=true."
            )
        if "{}" not in template:
            raise NlmError(
                f"decode.hypothesis is {template!r}.\n"
                f"Put {{}} where the label goes, as in {HYPOTHESIS!r}."
            )
        if (against := place("contradict")) is None:
            against = -1 if entailment == 0 else 0
        hypotheses = tuple(template.replace("{}", label) for label in labels)
        return cls(classifier, hypotheses, entailment, against if config.multi_label else None)

    def columns_of(self, spec: ModelSpec) -> Columns:
        """Try no columns first, since the model was trained on pairs."""
        return Columns()

    def adopt_labels(self, dataset: Dataset, order_is_given: bool) -> list[Example]:
        return self.classifier.adopt_labels(dataset, order_is_given)

    def targets(self, examples: Sequence[Example]) -> Targets:
        return self.classifier.targets(examples)

    def scores(self, outputs: Outputs, targets: Targets) -> Metrics:
        return self.classifier.scores(outputs, targets)

    def decisions(self, outputs: Outputs, targets: Targets) -> Decisions | None:
        return self.classifier.decisions(outputs, targets)

    def prediction(self, output: np.ndarray) -> Prediction:
        return self.classifier.prediction(output)

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return self.classifier.format_prediction(texts, prediction)

    def check_texts(self, model: LoadedModel, fewest: int) -> None:
        """Accept single texts, although the model was trained on pairs."""

    def outputs_on(self, model: LoadedModel, examples: Sequence[Example]) -> tuple[Outputs, Asked]:
        check_truncation_side(model)
        if any(len(example.texts) > 1 for example in examples):
            raise NlmError("Zero-shot labels are for single texts.\nGive one text, or one --text.")
        pairs = [(e.texts[0], hypothesis) for e in examples for hypothesis in self.hypotheses]
        encoded = model.spec.encode(pairs, model.max_length())
        cut = encoded.truncated.reshape(len(examples), -1).any(1).sum()
        console.warn_of(cut, f"text(s) were cut to fit {model.max_length()} tokens.")
        verdicts = outputs_for(model.module, encoded, model.mesh)
        against = 0 if self.contradiction is None else verdicts[:, self.contradiction]
        logits = np.reshape(verdicts[:, self.entailment] - against, (len(examples), -1))
        return logits, Asked(None if examples[0].label is None else self.targets(examples))
