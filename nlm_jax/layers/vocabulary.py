"""An RNN's one table of tokens, which gives both its embeddings and its logits."""

import math

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.layers.basic import random_matrix
from nlm_jax.ops.linear import unembed
from nlm_jax.ops.losses import vocabulary_loss


class Vocabulary(nnx.Module):
    """A table of tokens that is read in both directions: as embeddings, and for logits."""

    def __init__(self, config: NetworkConfig, width: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        axes = ("vocabulary", "width")
        self.tokens = random_matrix(config.vocab_size, width, 0.5 / math.sqrt(width), rngs, axes)

    def __call__(
        self, ids: Int[Array, "*batch"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch width"]:
        x = ops.embed(self.tokens[...], ids).astype(float)
        return ops.dropout(x * math.sqrt(x.shape[-1]), self.config.dropout, key)

    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        """Return a score for each token of the vocabulary."""
        return unembed(x, self.tokens[...], self.config.precision)

    def loss(
        self,
        x: Float[Array, "batch length width"],
        labels: Int[Array, "batch length"],
        weights: Float[Array, "batch length"],
        smoothing: float = 0.0,
    ) -> Float[Array, ""]:
        """Return the weighted sum of the logits' cross-entropies, computed in chunks."""
        table = self.tokens[...]
        precision = self.config.precision
        return vocabulary_loss(x, table, labels, weights, smoothing=smoothing, precision=precision)
