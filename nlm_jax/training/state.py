"""What a training step takes and gives."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from nlm_jax.parameters import Parameters
from nlm_jax.training.task import Batch


class State(NamedTuple):
    parameters: Parameters
    optimizer: Any
    buffers: Parameters  # the module's other state, such as batch statistics
    average: Parameters  # of the parameters over the steps; empty without `optim.ema`

    @property
    def weights(self) -> Parameters:
        """Those that are evaluated and kept."""
        average = {n: a.astype(self.parameters[n].dtype) for n, a in self.average.items()}
        return (average or self.parameters) | self.buffers


class Outcome(NamedTuple):
    loss_sum: Float[Array, ""]
    weight: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    metrics: dict[str, Float[Array, ""]]  # further numbers that the loss gives, for the log


def signature(batch: Batch) -> tuple[Any, ...]:
    """Batches that are alike in this share a compiled program."""
    arrays, tree = jax.tree.flatten(batch)
    return tree, *((array.shape, array.dtype) for array in arrays)
