"""Texts or pairs in tokens, each with one target."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Shaped

from nlm_jax.config.run import FOLDS
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.layouts.examples import Example
from nlm_jax.evaluation.calibration import Calibration, Decisions
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.inference.forward import features_for, outputs_for
from nlm_jax.models import SequenceClassifier
from nlm_jax.tasks.fine_tuning.linear import LinearProblem
from nlm_jax.tasks.fine_tuning.probing import Probe
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.windows import Windowed

if TYPE_CHECKING:
    from nlm_jax.tasks.fine_tuning.sequence_task import SequenceTask

Outputs = Float[np.ndarray, "examples outputs"]
Targets = Shaped[np.ndarray, "examples *classes"]


class Sequences(Split):
    def __init__(self, task: "SequenceTask", examples: Sequence[Example], encoded: Encoded) -> None:
        self.task, self.examples, self.encoded = task, examples, encoded
        self.sizes, self.truncated = encoded.lengths, encoded.truncated

    @cached_property
    def targets(self) -> Targets:
        return self.task.targets(self.examples)

    @cached_property
    def owners(self) -> Int[np.ndarray, " items"]:
        return super().owners

    @cached_property
    def _item_weights(self) -> Float[np.ndarray, " items"]:
        return self.task.weights(self.targets)

    def _by_example(
        self, values: Float[np.ndarray, "items some"]
    ) -> Float[np.ndarray, "examples some"]:
        return values

    def describe(self) -> str:
        return self.task.describe(self.targets)

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        return {
            "inputs": fill(self.encoded, placement, length),
            "targets": self.targets[self.owners[placement]],
            "weights": self._item_weights[placement] * (placement != EMPTY),
        }

    def losses(
        self, outputs: Float[Array, "rows slots outputs"], batch: dict
    ) -> Float[Array, "rows slots"]:
        return self.task.losses(outputs, batch["targets"])

    def outputs(self, model: SequenceClassifier, mesh: Mesh) -> Outputs:
        return self._by_example(outputs_for(model, self.encoded, mesh))

    def features(
        self, model: SequenceClassifier, mesh: Mesh
    ) -> Float[np.ndarray, "examples width"]:
        return self._by_example(features_for(model, self.encoded, mesh))

    def probe(self, model: SequenceClassifier, mesh: Mesh) -> Probe:
        return Probe(self.features(model, mesh), self.problem)

    @cached_property
    def problem(self) -> LinearProblem:
        task, targets, owners = self.task, self.targets, np.arange(len(self.examples))
        return LinearProblem(
            task.summed_losses, task.outputs, targets, task.weights(targets), owners
        )

    def scorer(self, outputs: Outputs) -> Scorer:
        return lambda rows: self.task.metrics(outputs[rows], self.targets[rows])

    def calibration(self, outputs: Outputs) -> Calibration:
        return self.task.calibration(outputs, self.targets)

    def cross_calibrated(self, outputs: Outputs) -> Outputs:
        calibrated, parts = outputs.copy(), np.arange(len(outputs)) % FOLDS
        for in_part in (parts == part for part in range(FOLDS)):
            calibration = self.task.calibration(outputs[~in_part], self.targets[~in_part])
            calibrated[in_part] = calibration(outputs[in_part])
        return calibrated

    def decisions(self, outputs: Outputs) -> Decisions | None:
        return self.task.decisions(outputs, self.targets)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return self.task.metrics(outputs, self.targets)

    def predictions(self, outputs: Outputs) -> list[dict[str, Any]]:
        return list(map(self.task.prediction, outputs))

    def mistakes(self, outputs: Outputs) -> dict[str, Any]:
        return self.task.mistakes(self.examples, outputs, self.targets)

    def baseline(self, train: Self) -> dict[str, float]:
        return self.metrics(np.tile(self.task.baseline(train.targets), (len(self.examples), 1)))


class Documents(Sequences):
    """Texts that are read whole, in windows. Each window learns its text's label.

    A text's outputs are the mean of its windows', each weighted by its number of tokens.
    """

    def __init__(
        self, task: "SequenceTask", examples: Sequence[Example], windowed: Windowed
    ) -> None:
        super().__init__(task, examples, windowed.encoded)
        self.owners = windowed.owners
        self._firsts = np.searchsorted(self.owners, np.arange(len(examples)))
        self.truncated = windowed.encoded.truncated[self._firsts]

    @cached_property
    def _shares(self) -> Float[np.ndarray, " items"]:
        return (self.sizes / np.bincount(self.owners, self.sizes)[self.owners]).astype(np.float32)

    @cached_property
    def _item_weights(self) -> Float[np.ndarray, " items"]:
        """A long text weighs no more in all than a short one."""
        return self.task.weights(self.targets)[self.owners] * self._shares

    def _by_example(
        self, values: Float[np.ndarray, "items some"]
    ) -> Float[np.ndarray, "examples some"]:
        return np.add.reduceat(values * self._shares[:, None], self._firsts)
