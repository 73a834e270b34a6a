"""A short run that is only scored and then thrown away, so it keeps no log or checkpoint."""

from collections.abc import Iterable

import jax
from flax import nnx
from jax.sharding import Mesh

from nlm_jax import heap
from nlm_jax.errors import Interrupted
from nlm_jax.parameters import Parameters
from nlm_jax.training.signals import Agreement, StopRequest
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Batch


def rehearse(
    train_step: TrainStep, parameters: Parameters, batches: Iterable[tuple[int, Batch]], mesh: Mesh
) -> nnx.Module:
    """Each batch comes with the step whose learning rate and dropout it is to have."""
    state = train_step.initial_state(train_step.trainable(parameters))
    with StopRequest() as stop, heap.keeping_freed_memory(jax.default_backend()):
        agreement, running = Agreement(stop, mesh), None
        for step, batch in batches:
            if not train_step.is_compiled(batch):
                train_step.compile(batch)
            state, outcome = train_step(state, batch, step)
            jax.block_until_ready(running)  # so the host is never more than one step ahead
            running = outcome
            if agreement.cause():
                break
    if cause := agreement.final_cause():
        raise Interrupted(
            f"Stopped by {cause.name} while cross-validating. The model and the finished folds "
            "are saved.\nRun the same command to resume.",
            cause,
        )
    train_step.release_memory()
    return train_step.model(state.weights)
