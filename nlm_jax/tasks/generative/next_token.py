"""Predicting each next token, which is how both a language model and a translator learn."""

from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.data.batching.packing import Lengths, Placement
from nlm_jax.inference.forward import batches, summed
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.models import Seq2Seq
from nlm_jax.models.bilm import BiLM


class Sequences(Protocol):
    @property
    def sizes(self) -> Lengths:
        """How much of a row each example takes."""

    @property
    def mean_tokens(self) -> float:
        """In an example, on both its sides."""

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        """The model's `inputs`, and the token that follows each as its `targets`."""

    def flops(self, config: NetworkConfig, length: int | None = None) -> float:
        """Of training on a row of this length or, without one, on an average example."""


def mean_loss(model: nnx.Module, sequences: Sequences, mesh: Mesh) -> float:
    """The cross-entropy for each token, in nats, without smoothing."""
    work = (sequences.fill(*batch) for batch in batches(model, sequences.sizes, mesh))
    sums = summed(model, mesh, summed_loss, work)
    return float(sums[0] / sums[1])


def summed_loss(
    model: Any, batch: dict, key: PRNGKeyArray | None = None, smoothing: float = 0.0
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    inputs, targets = batch["inputs"], batch["targets"]
    # Padding is known by its segment, not by its id, which may be the end token's too.
    real = ((inputs["segments"] != 0) * batch.get("scored", 1)).astype(np.float32)
    if isinstance(model, BiLM):  # going backward, the targets are read and the inputs predicted
        ids, segments, keys = inputs["ids"], inputs["segments"], split_key(key, 2)
        ahead = model.vectors("forward", ids, segments, key=keys[0])
        behind = model.vectors("backward", targets, segments, key=keys[1])
        x, labels = jnp.concatenate([ahead, behind], 1), jnp.concatenate([targets, ids], 1)
        return model.encoder.embeddings.loss(
            x, labels, jnp.tile(real, 2), smoothing
        ), 2 * real.sum()
    x = model.vectors(**inputs, key=key)
    if isinstance(model, Seq2Seq):
        return model.embeddings.loss(x, targets, real, smoothing), real.sum()
    return model.logits.loss(x, model.embeddings, targets, real, smoothing), real.sum()
