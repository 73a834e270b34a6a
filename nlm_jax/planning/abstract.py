"""A training step of arrays that have only shapes and shardings, and a batch to trace it with."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx.filterlib import Filter
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.config.settings import apply
from nlm_jax.layers.kernel_choice import stacks_of_any
from nlm_jax.models import MaskedLanguageModel, next_token_loss
from nlm_jax.parameters import dotted
from nlm_jax.runtime.hardware import Devices
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.interface import Batch, Loss
from nlm_jax.training.partition import Partition
from nlm_jax.training.step import TrainStep

TRAINED_WHEN_FROZEN = ("head.", "encoder.mix.")
TOKEN_TABLES = ("embeddings.tokens", "encoder.words")


def trainable_filters(config: TrainConfig, new: frozenset[str]) -> dict[str, Filter]:
    """Return `fit`'s two filters. The `new` parameters of a user's classes are always trained."""

    def is_new(path: Any, _: Any) -> bool:
        return dotted(path) in new

    def is_of_the_head(path: Any, _: Any) -> bool:
        return dotted(path).startswith(TRAINED_WHEN_FROZEN)

    def is_no_token_table(path: Any, _: Any) -> bool:
        return not dotted(path).endswith(TOKEN_TABLES)

    trainable: Filter = nnx.Param
    if config.freeze:
        trainable = [is_of_the_head, is_new]
    elif config.freeze_embeddings:
        trainable = is_no_token_table
    return {"trainable": trainable, "unfrozen": is_new}


def abstract_step(
    module: nnx.Module,
    loss: Loss,
    config: RunConfig,
    mesh: AnyMesh,
    devices: Devices,
    accumulate: int = 1,
) -> TrainStep:
    """Make the step that `fit` would, for a module whose arrays are abstract."""
    train = config.train
    parts = Partition.of(module, config=train, **trainable_filters(train, frozenset()))
    # A step passes a batch's layout on to the layers only along with a change of its own.
    changes = {"attention_kernel": train.attention_kernel} if stacks_of_any(module) else {}
    known = {"train.steps": 1, "train.accumulate": accumulate, "optim.beta2": 0.999}
    trainer = TrainerConfig.of(apply(config, known), changes)
    return TrainStep(parts, loss, trainer, mesh, devices)


def stand_in(
    module: nnx.Module, rows: int, length: int, logit_share: float, has_source: bool
) -> tuple[Batch, Loss]:
    """Return a batch of full rows and a loss, which cost what a task's own would."""
    ids = np.ones((rows, length), np.int32)
    inputs = {"ids": ids, "segments": ids}
    if has_source:
        inputs |= {"source_ids": ids, "source_segments": ids}
    if isinstance(module, MaskedLanguageModel):
        inputs["masked"] = ids[:, : math.ceil(logit_share * length)]
    elif logit_share:
        return {"inputs": inputs, "targets": ids}, next_token_loss
    return {"inputs": inputs}, _loss_without_labels


def _loss_without_labels(
    module: Any, batch: Batch, key: PRNGKeyArray | None
) -> tuple[Float[Array, ""] | float, float]:
    """Sum each softmax's normaliser, which costs as little as an encoder's real loss."""
    outputs = jax.tree.leaves(module(**batch["inputs"], key=key))
    return sum(jax.nn.logsumexp(logits, -1).sum() for logits in outputs), 1.0
