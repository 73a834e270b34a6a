"""From token ids to the vectors that the first block reads."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import Norm, random_matrix


class Embeddings(nnx.Module):
    """The sum of a token's vector, its position's, and its type's (first or second text)."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width, positions = config.width, config.max_positions + config.position_offset
        learned = config.positions == "learned"
        self.tokens = random_matrix(config.vocab_size, width, rngs)
        self.positions = random_matrix(positions, width, rngs) if learned else None
        self.types = random_matrix(config.token_types, width, rngs) if config.token_types else None
        self.norm = Norm(config) if config.embedding_norm else None

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        positions: Int[Array, "#batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length width"]:
        x = ops.embed(self.tokens[...], ids)
        if self.types is not None:
            x += ops.embed(self.types[...], jnp.zeros_like(ids) if types is None else types)
        if self.positions is None:
            x += ops.sinusoidal_positions(positions, self.config.width)
        else:
            offset = self.config.position_offset
            x += ops.learned_positions(self.positions[...], positions, offset=offset)
        if self.norm is not None:
            x = self.norm(x)
        return ops.dropout(x, self.config.dropout, key)
