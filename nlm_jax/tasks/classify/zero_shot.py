"""Zero-shot classification (Yin et al. 2019): which label's sentence does the text entail?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from nlm_jax.config.run import DecodeConfig, RunConfig
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.fine_tuning.sequence import Outputs, Sequences

HYPOTHESIS = "This example is {}."


class Hypotheses(NamedTuple):
    """One for each label, and where an NLI model's verdicts are among its outputs."""

    sentences: tuple[str, ...]
    entailment: int
    contradiction: int | None  # Each label is weighed against this, or else against the others.

    @staticmethod
    def of(config: DecodeConfig, classes: Sequence[str]) -> "Hypotheses":
        labels, template = config.labels, config.hypothesis or HYPOTHESIS
        places = {
            verdict: next((n for n, c in enumerate(classes) if c.lower().startswith(verdict)), None)
            for verdict in ("entail", "contradict")
        }
        if (entailment := places["entail"]) is None:
            raise NlmError(
                f"Zero-shot labels need a model with a class named entailment, and this one has "
                f"{listing(classes)}.\nChoose an NLI model, such as facebook/bart-large-mnli."
            )
        if len({*labels}) < max(len(labels), 2 - config.multi_label) or not all(labels):
            raise NlmError(
                f"The labels are {list(labels)}, but must be two or more, each once.\n"
                "To judge each label by itself, set decode.multi_label=true."
            )
        if "{}" not in template:
            raise NlmError(
                f"decode.hypothesis is {template!r}.\n"
                f"Put {{}} where the label goes, as in {HYPOTHESIS!r}."
            )
        against = places["contradict"] if places["contradict"] is not None else -(entailment == 0)
        sentences = tuple(template.replace("{}", label) for label in labels)
        return Hypotheses(sentences, entailment, against if config.multi_label else None)


class Premises(Sequences):
    """Each text is read once with each hypothesis."""

    def __init__(
        self, task: Any, examples: Sequence[Example], model: ModelSpec, length: int
    ) -> None:
        self.hypotheses: Hypotheses = task.hypotheses
        pairs = [(e.texts[0], sentence) for e in examples for sentence in self.hypotheses.sentences]
        super().__init__(task, examples, model.encode(pairs, length))
        self.truncated = np.asarray(self.encoded.truncated.reshape(len(examples), -1).any(1))

    def outputs(self, model: Any, mesh: Mesh) -> Outputs:
        verdicts, (_, entailment, contradiction) = super().outputs(model, mesh), self.hypotheses
        against = 0 if contradiction is None else verdicts[:, contradiction]
        return np.reshape(verdicts[:, entailment] - against, (len(self.examples), -1))


@dataclass(frozen=True, kw_only=True)
class ZeroShot:
    """What turns a task for classes into its zero-shot form."""

    hypotheses: Hypotheses

    def columns_of(self, folder: ModelSpec) -> Columns:
        return Columns()

    def check_texts(self, folder: ModelSpec, count: int) -> None:
        """The pairs that the model was trained on are made here."""

    def split(
        self, examples: Sequence[Example], model: ModelSpec, max_length: int, config: RunConfig
    ) -> Premises:
        if any(len(example.texts) > 1 for example in examples):
            raise NlmError("Zero-shot labels are for single texts.\nGive one text, or one --text.")
        return Premises(self, examples, model, max_length)
