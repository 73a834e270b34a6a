"""Zero-shot classification (Yin et al. 2019): which label's sentence does the text entail?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from nlm_jax import console
from nlm_jax.config.run import DecodeConfig, Source
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import outputs_for, warm_up
from nlm_jax.tasks import heads, per_text
from nlm_jax.tasks.classify import labels as classes
from nlm_jax.tasks.head_rows import Outputs
from nlm_jax.tasks.task import LoadedModel, Prediction, Task

HYPOTHESIS = "This example is {}."


@dataclass(frozen=True)
class ZeroShot(Task):
    """An NLI model reads each text with each label's hypothesis, which gives that label's logit."""

    classifier: Any  # the task for one label or for several, which takes those logits
    hypotheses: tuple[str, ...]
    entailment: int  # its place among the model's outputs
    contradiction: int | None  # Each label is weighed against this, or else against the others.

    name: ClassVar = "classify"
    has_classes: ClassVar = True

    read = classes.read

    @classmethod
    def of(cls, classifier: Task, config: DecodeConfig, verdicts: Sequence[str]) -> Self:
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

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        if not examples:
            return []
        if model.config.decode.explain:
            per_text.refuse_to_explain(model.spec)
        predictions = list(map(self.classifier.prediction, self._logits(model, examples)))
        return heads.with_abstentions(predictions, model.config)

    def explain(self, model: LoadedModel, texts: Texts, label: str | None) -> Prediction:
        per_text.refuse_to_explain(model.spec)

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        dataset = heads.read_to_score(self, model, source)
        examples = self.classifier.adopt_labels(dataset, order_is_given=not model.spec.details)
        targets = self.classifier.targets(examples)
        logits = self._logits(model, [example.texts for example in examples])
        answered = heads.coverage(
            self.classifier.decisions(logits, targets), len(examples), model.config
        )
        return self.classifier.scores(logits, targets) | answered

    def warm_up(self, model: LoadedModel) -> None:
        self._logits(model, [("a",)])  # It checks the call.
        warm_up(model.module, model.mesh, model.max_length())

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterable[str]:
        return self.classifier.format_predictions(examples, predictions)

    def _logits(self, model: LoadedModel, examples: Sequence[Texts]) -> Outputs:
        heads.check_truncation_side(model)
        if any(len(texts) > 1 for texts in examples):
            raise NlmError("Zero-shot labels are for single texts.\nGive one text, or one --text.")
        pairs = [(text, hypothesis) for (text,) in examples for hypothesis in self.hypotheses]
        encoded = model.spec.encode(pairs, model.max_length())
        cut = encoded.truncated.reshape(len(examples), -1).any(1).sum()
        console.warn_of(cut, f"text(s) were cut to fit {model.max_length()} tokens.")
        verdicts = outputs_for(model.module, encoded, model.mesh)
        against = 0 if self.contradiction is None else verdicts[:, self.contradiction]
        return np.reshape(verdicts[:, self.entailment] - against, (len(examples), -1))
