"""A sequence task with its data, in the form that the trainer takes."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.data.batches import BatchPlan
from nlm_jax.data.examples import Example
from nlm_jax.data.order import Order
from nlm_jax.data.packing import EMPTY, Placement, Shape, fill
from nlm_jax.models import SequenceClassifier
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.tasks import SequenceTask
from nlm_jax.tasks.inference import outputs_for
from nlm_jax.tasks.metrics import merit
from nlm_jax.tokenizers.encoded import Encoded


class Split(NamedTuple):
    examples: list[Example]
    encoded: Encoded
    targets: Shaped[np.ndarray, " examples"]


@dataclass
class FineTuning:
    task: SequenceTask
    train: Split
    held_out: Split
    plan: BatchPlan
    metric: str
    mesh: Mesh

    def __post_init__(self) -> None:
        self.loss_unit = self.task.scale**2
        self._weights = self.task.weights(self.train.targets)

    def batch(self, step: int) -> tuple[dict, int]:
        placement, shape = self.plan.placement(step)
        return self._filled(placement, shape), int((placement != EMPTY).sum())

    def batch_outlines(self) -> list[dict]:
        return [self._filled(np.full((s.rows, s.slots), EMPTY), s) for s in self.plan.shapes]

    def _filled(self, placement: Placement, shape: Shape) -> dict:
        return {
            "inputs": fill(self.train.encoded, placement, shape.length),
            "targets": self.train.targets[placement],
            "weights": self._weights[placement] * (placement != EMPTY),
        }

    def loss(
        self, model: SequenceClassifier, batch: dict, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        losses = self.task.losses(model(**batch["inputs"], key=key), batch["targets"])
        return (losses * batch["weights"]).sum(), batch["weights"].sum()

    def evaluate(self, model: SequenceClassifier) -> dict[str, float]:
        if not self.held_out.examples:
            return {}
        outputs = outputs_for(self.in_label_units(model), self.held_out.encoded, self.mesh)
        return self.task.metrics(outputs, self.held_out.targets)

    def merit(self, metrics: dict[str, float]) -> list[float]:
        return [merit(self.metric, metrics), merit("loss", metrics)]

    def in_label_units(self, model: SequenceClassifier) -> SequenceClassifier:
        """The model as it is used and saved, with the task's scaling folded into its last layer."""
        return _rescaled(model, self.task.scale, self.task.shift)

    def in_training_units(self, model: SequenceClassifier) -> SequenceClassifier:
        return _rescaled(model, 1 / self.task.scale, -self.task.shift / self.task.scale)


def _rescaled(model: SequenceClassifier, scale: float, shift: float) -> SequenceClassifier:
    if (scale, shift) == (1, 0):
        return model
    graph, parameters = split_parameters(model)
    parameters["head.output.kernel"] = parameters["head.output.kernel"] * scale
    parameters["head.output.bias"] = parameters["head.output.bias"] * scale + shift
    return join_parameters(graph, parameters)


def plan_batches(
    encoded: Encoded, order: Order, steps: int, row_multiple: int, config: TransformerConfig
) -> BatchPlan:
    return BatchPlan(encoded.lengths, order, steps, row_multiple, partial(_step_flops, config))


def _step_flops(config: TransformerConfig, shape: Shape) -> float:
    """Roughly what a step costs. Attention counts double, for its softmax and small products."""
    per_token = 4 * config.width + 2 * config.feed_forward_width + 4 * shape.length
    return 6.0 * config.layers * config.width * per_token * shape.rows * shape.length
