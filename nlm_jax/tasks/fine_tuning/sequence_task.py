"""Tasks with one target for each text or pair."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float

from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.data.layouts.columns import Columns, LabelKind
from nlm_jax.data.layouts.examples import Dataset, Example, read_dataset
from nlm_jax.errors import BadText, NlmError
from nlm_jax.evaluation.calibration import Calibration, Decisions
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.fine_tuning.sequence import Documents, Outputs, Sequences, Targets
from nlm_jax.tasks.fine_tuning.task import FINE_TUNING_SETTINGS, EncoderTask


class SequenceTask(EncoderTask):
    settings: ClassVar[tuple[str, ...]] = (
        *FINE_TUNING_SETTINGS,
        *("data.windows", "data.truncation_side", "data.group"),
    )
    label_kind: ClassVar[LabelKind] = "class"
    can_explain: ClassVar = True
    exported_output: ClassVar = "logits"
    probe_tokens: ClassVar = 2_000_000

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Dataset:
        return read_dataset(source, config, self.label_kind, usual)

    def check_settings(self, config: RunConfig) -> None:
        if config.data.windows and config.data.truncation_side:
            raise NlmError("With data.windows no text is cut.\nLeave out data.truncation_side.")

    @abstractmethod
    def targets(self, examples: Sequence[Example]) -> Targets: ...

    @abstractmethod
    def losses(self, outputs: Array, targets: Array) -> Float[Array, "*batch"]: ...

    @abstractmethod
    def metrics(self, outputs: Outputs, targets: Targets) -> dict[str, float]: ...

    @abstractmethod
    def baseline(self, train_targets: Targets) -> Float[np.ndarray, " outputs"]:
        """The output that ignores the text."""

    @abstractmethod
    def prediction(self, output: Float[np.ndarray, " outputs"]) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, targets: Targets) -> str: ...

    @abstractmethod
    def mistakes(
        self, examples: Sequence[Example], outputs: Outputs, targets: Targets
    ) -> dict[str, Any]: ...

    def weights(self, targets: Targets) -> Float[np.ndarray, " examples"]:
        return np.ones(len(targets), np.float32)

    def summed_losses(self, outputs: Array, targets: Array) -> Float[Array, "*batch"]:
        """The `losses` as a linear model weighs them against its penalty."""
        return self.losses(outputs, targets)

    def calibration(self, outputs: Outputs, targets: Targets) -> Calibration:
        return Calibration()

    def decisions(self, outputs: Outputs, targets: Targets) -> Decisions | None:
        return None

    def check(self, examples: Sequence[Example]) -> None:
        self.targets(examples)

    def split(
        self, examples: Sequence[Example], model: ModelSpec, max_length: int, config: RunConfig
    ) -> Sequences:
        texts = [example.texts for example in examples]
        if config.data.windows:
            return Documents(self, examples, model.windows(texts, max_length, overlap=0))
        encoded = model.encode(texts, max_length)
        if not encoded.lengths.all():  # A decoder's tokenizer may put nothing around a text.
            empty = int(encoded.lengths.argmin())
            raise BadText(empty, texts[empty][0], "has no tokens.\nFill it in, or remove it.")
        return Sequences(self, examples, encoded)
