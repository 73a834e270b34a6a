"""From the last block's vectors to a score for each token of the vocabulary."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import initial_deviation, random_matrix
from nlm_jax.layers.embeddings import Embeddings
from nlm_jax.ops.linear import unembed
from nlm_jax.ops.losses import vocabulary_loss


class Logits(nnx.Module):
    """The logits `x E^T`, where `E` is the token embeddings if tied, or a table of their shape."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        shape = (config.vocab_size, config.width)
        deviation = initial_deviation(config)
        self.tokens = (
            None
            if config.tied_output
            else random_matrix(*shape, deviation, rngs, ("vocabulary", "width"))
        )
        zeros = jnp.zeros(config.vocab_size)
        self.bias = nnx.Param(zeros, axes=("vocabulary",)) if config.output_bias else None

    def __call__(
        self, x: Float[Array, "*batch width"], embeddings: Embeddings
    ) -> Float[Array, "*batch vocabulary"]:
        logits = unembed(*self._factors(x, embeddings), self.config.precision)
        return logits if self.bias is None else logits + self.bias[...]

    def loss(
        self,
        x: Float[Array, "batch length width"],
        embeddings: Embeddings,
        labels: Int[Array, "batch length"],
        weights: Float[Array, "batch length"],
        smoothing: float = 0.0,
    ) -> Float[Array, ""]:
        """Return the weighted sum of the logits' cross-entropies, computed in chunks."""
        x, table = self._factors(x, embeddings)
        bias = None if self.bias is None else self.bias[...]
        return vocabulary_loss(
            x,
            table,
            labels,
            weights,
            bias=bias,
            smoothing=smoothing,
            precision=self.config.precision,
        )

    def _factors(self, x: Array, embeddings: Embeddings) -> tuple[Array, Array]:
        table = embeddings.tokens if self.tokens is None else self.tokens
        return x / math.sqrt(self.config.width) if self.config.scale_output else x, table[...]
