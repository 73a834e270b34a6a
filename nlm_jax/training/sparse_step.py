"""A step that costs by the rows of some tables that it reads, and not by their size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nlm_jax.errors import NlmError
from nlm_jax.parameters import Parameters
from nlm_jax.runtime.hardware import compiler_options
from nlm_jax.runtime.sharding import AnyMesh, by_rows, platform, put, replicated
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.interface import Batch, SparseLoss
from nlm_jax.training.partition import Partition
from nlm_jax.training.step import Outcome, State, signature


class SparseStep:
    """Plain gradient descent on the sum of the losses. It is used as a TrainStep is.

    AdamW would move every row at every step. A common word's many gradients in one batch would
    overshoot together, so those of a row are scaled down to move it by at most `clip`.
    """

    def __init__(
        self, parts: Partition, loss: SparseLoss, config: TrainerConfig, mesh: AnyMesh
    ) -> None:
        if parts.frozen or parts.buffers:
            raise NlmError("A SparseLoss trains every array of its module.\nGive only its tables.")
        by_layer = config.freeze_layers, config.optim.layer_decay != 1, config.optim.lr_factors
        if config.watch_every or any(by_layer):
            raise NlmError(
                "A SparseLoss has no layers to watch, freeze or give rates.\nLeave that out."
            )
        self._loss, self._config, self._mesh = loss, config, mesh
        parameters = parts.trained
        whole, sharded = replicated(mesh), {name: p.sharding for name, p in parameters.items()}
        self._state = State(sharded, dict.fromkeys(sharded, whole), {}, {})
        self._like = jax.eval_shape(_first_state, parameters)
        self._step = jax.jit(
            self._updated,
            in_shardings=(self._state, by_rows(mesh), whole),
            out_shardings=(self._state, whole),
            donate_argnums=0,
            compiler_options=compiler_options(platform(mesh), mesh.size, config.deterministic),
        )
        self._step_for: dict[Any, jax.stages.Compiled] = {}

    def initial_state(self, parameters: Parameters) -> State:
        return jax.jit(_first_state, out_shardings=self._state, donate_argnums=0)(parameters)

    def is_compiled(self, batch: Batch) -> bool:
        return signature(batch) in self._step_for

    def trace(self, batch: Batch) -> jax.stages.Traced:
        return self._step.trace(self._like, batch, np.float32(0))

    def compile(self, batch: Batch) -> None:
        self._step_for[signature(batch)] = self.trace(batch).lower().compile()

    def __call__(self, state: State, batch: Batch, step: int) -> tuple[State, Outcome]:
        lr = np.float32(self._config.learning_rate(step))
        return self._step_for[signature(batch)](state, put(batch, by_rows(self._mesh)), lr)

    def release_memory(self) -> None:
        """Do nothing, since nothing is kept between steps."""

    def _updated(self, state: State, batch: Batch, lr: Float[Array, ""]) -> tuple[State, Outcome]:
        tables, ids = state.parameters, self._loss.rows_read(batch)
        rows = {name: tables[name][ids[name]] for name in tables}
        loss = jax.value_and_grad(self._loss.of_rows, has_aux=True)
        (loss_sum, weight), gradients = loss(rows, batch)
        new, squares = State({}, {}, {}, {}), jnp.zeros(())
        for name, gradient in gradients.items():
            norms = jnp.linalg.norm(gradient, axis=-1)
            totals = state.optimizer[name].at[ids[name]].add(norms)
            rates = jnp.minimum(lr, self._config.optim.clip / totals[ids[name]])
            new.parameters[name] = tables[name].at[ids[name]].add(-rates[..., None] * gradient)
            # The tally goes back to zeros only after it is read, so that it is never copied.
            new.optimizer[name] = totals.at[ids[name]].set(0 * rates)
            squares += (norms**2).sum()
        return new, Outcome(loss_sum, weight, jnp.sqrt(squares) / jnp.maximum(weight, 1), {})


def _first_state(parameters: Parameters) -> State:
    """Give the optimizer only a tally for each row, which is zero between steps."""
    return State(parameters, {name: jnp.zeros(len(p)) for name, p in parameters.items()}, {}, {})
