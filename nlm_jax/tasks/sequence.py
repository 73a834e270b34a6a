"""Tasks with one target for each text or pair, which the head reads off its first token."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Shaped

from nlm_jax.config.run import RunConfig
from nlm_jax.data.examples import Example
from nlm_jax.data.packing import EMPTY, Placement, fill
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.models import SequenceClassifier
from nlm_jax.tasks.encoder_task import EncoderTask, Split
from nlm_jax.tasks.inference import outputs_for
from nlm_jax.tokenizers.encoded import Encoded

Outputs = Float[np.ndarray, "examples outputs"]
Targets = Shaped[np.ndarray, "examples *classes"]


class SequenceTask(EncoderTask):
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

    def weights(self, targets: Targets) -> Float[np.ndarray, " examples"]:
        return np.ones(len(targets), np.float32)

    def check(self, examples: Sequence[Example]) -> None:
        self.targets(examples)

    def split(
        self, examples: Sequence[Example], model: Blueprint, max_length: int, config: RunConfig
    ) -> "Sequences":
        return Sequences(self, examples, model.encode([e.texts for e in examples], max_length))


class Sequences(Split):
    def __init__(self, task: SequenceTask, examples: Sequence[Example], encoded: Encoded) -> None:
        self.task, self.examples, self.encoded = task, examples, encoded
        self.sizes, self.truncated = encoded.lengths, encoded.truncated

    @cached_property
    def targets(self) -> Targets:
        return self.task.targets(self.examples)

    def describe(self) -> str:
        return self.task.describe(self.targets)

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        weights = self.task.weights(self.targets[placement.ravel()]).reshape(placement.shape)
        return {
            "inputs": fill(self.encoded, placement, length),
            "targets": self.targets[placement],
            "weights": weights * (placement != EMPTY),
        }

    def losses(
        self, outputs: Float[Array, "rows slots outputs"], batch: dict
    ) -> Float[Array, "rows slots"]:
        return self.task.losses(outputs, batch["targets"])

    def outputs(self, model: SequenceClassifier, mesh: Mesh) -> Outputs:
        return outputs_for(model, self.encoded, mesh)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return self.task.metrics(outputs, self.targets)

    def predictions(self, outputs: Outputs) -> list[dict[str, Any]]:
        return list(map(self.task.prediction, outputs))

    def baseline(self, train: Self) -> dict[str, float]:
        return self.metrics(np.tile(self.task.baseline(train.targets), (len(self.examples), 1)))
