"""An encoder's task with its data, in the form that the trainer takes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.data.batches import BatchPlan
from nlm_jax.data.order import Order
from nlm_jax.data.packing import EMPTY, Lengths, Shape
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import ModuleType, join_parameters, split_parameters
from nlm_jax.sharding import own_rows
from nlm_jax.tasks.encoder_task import EncoderTask, Split
from nlm_jax.tasks.metrics import merit


@dataclass
class FineTuning:
    task: EncoderTask
    train: Split
    held_out: Split
    plan: BatchPlan
    metric: str
    mesh: Mesh

    def __post_init__(self) -> None:
        self.loss_unit = self.task.scale**2

    def batch(self, step: int) -> tuple[dict, int]:
        placement, shape = self.plan.placement(step)
        own = own_rows(placement, self.mesh, EMPTY)
        return self.train.fill(own, shape.length), int((placement != EMPTY).sum())

    def batch_outlines(self) -> list[dict]:
        return [
            self.train.fill(np.full((s.rows, s.slots), EMPTY), s.length) for s in self.plan.shapes
        ]

    def loss(
        self, model: Any, batch: dict, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        losses = self.train.losses(model(**batch["inputs"], key=key), batch)
        return (losses * batch["weights"]).sum(), batch["weights"].sum()

    def evaluate(self, model: Any) -> dict[str, float]:
        if not self.held_out.examples:
            return {}
        return self.held_out.metrics(self.held_out.outputs(self.in_label_units(model), self.mesh))

    def merit(self, metrics: dict[str, float]) -> list[float]:
        return [merit(self.metric, metrics, self.task.lower_is_better), merit("loss", metrics)]

    def in_label_units(self, model: ModuleType) -> ModuleType:
        """The model as it is used and saved, with the task's scaling folded into its last layer."""
        return rescaled(model, self.task.scale, self.task.shift)

    def in_training_units(self, model: ModuleType) -> ModuleType:
        return rescaled(model, 1 / self.task.scale, -self.task.shift / self.task.scale)


def rescaled(model: ModuleType, scale: float, shift: float | np.ndarray) -> ModuleType:
    """The model whose outputs are scale * output + shift."""
    graph, parameters = split_parameters(model)
    is_same = scale == 1 and not np.any(shift)
    if is_same or isinstance(parameters["head.output.bias"], jax.ShapeDtypeStruct):
        return model  # an outline has no values
    parameters["head.output.kernel"] = parameters["head.output.kernel"] * scale
    parameters["head.output.bias"] = parameters["head.output.bias"] * scale + shift
    return join_parameters(graph, parameters)


def plan_batches(
    sizes: Lengths, order: Order, steps: int, row_multiple: int, config: NetworkConfig
) -> BatchPlan:
    return BatchPlan(sizes, order, steps, row_multiple, partial(_step_flops, config))


def _step_flops(config: NetworkConfig, shape: Shape) -> float:
    """Roughly what a step costs. Attention counts double, for its softmax and small products."""
    if not isinstance(config, TransformerConfig):
        return shape.rows * training_flops(config, shape.length, with_logits=0)
    per_token = 4 * config.width + 2 * config.feed_forward_width + 4 * shape.length
    return 6.0 * config.layers * config.width * per_token * shape.rows * shape.length
