"""From the last block's vectors to a score for each token of the vocabulary."""

import math

from flax import nnx
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import initial_deviation, random_matrix
from nlm_jax.layers.embeddings import Embeddings


class Logits(nnx.Module):
    """x E^T, where E is the token embeddings if they are tied, or a table of their shape."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        shape, deviation = (config.vocab_size, config.width), initial_deviation(config)
        self.tokens = None if config.tied_output else random_matrix(*shape, deviation, rngs)

    def __call__(
        self, x: Float[Array, "*batch width"], embeddings: Embeddings
    ) -> Float[Array, "*batch vocabulary"]:
        table = embeddings.tokens if self.tokens is None else self.tokens
        if self.config.scale_output:
            x /= math.sqrt(self.config.width)
        return ops.linear(x, table[...].T, precision=self.config.precision)
