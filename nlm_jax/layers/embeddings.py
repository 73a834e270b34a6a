"""From token ids to the vectors that the first block reads."""

import math
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import initial_deviation, norm_for, random_matrix
from nlm_jax.ops.positions import without_padding


class Embeddings(nnx.Module):
    """The sum of a token's vector, its position's, and its type's (first or second text).

    Rotary and relative positions add nothing here: they act in attention.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        matrix = partial(
            random_matrix, columns=config.width, deviation=initial_deviation(config), rngs=rngs
        )
        positions = config.max_positions + config.position_offset
        self.tokens = matrix(config.vocab_size, axes=("vocabulary", "width"))
        self.positions = (
            matrix(positions, axes=(None, "width")) if config.positions == "learned" else None
        )
        self.types = matrix(config.token_types) if config.token_types else None
        self.norm = norm_for(config) if config.embedding_norm else None

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        positions: Int[Array, "#batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length width"]:
        x = ops.embed(self.tokens[...], ids).astype(jnp.float32)
        if self.config.scale_embeddings:
            x *= math.sqrt(self.config.width)
        if self.types is not None:
            x += ops.embed(self.types[...], jnp.zeros_like(ids) if types is None else types)
        if self.config.positions == "sinusoidal":
            x += ops.sinusoidal_positions(positions, self.config.width)
        elif self.positions is not None:
            offset, padding = self.config.position_offset, self.config.padding_id
            if padding is not None:
                positions = without_padding(jnp.broadcast_to(positions, ids.shape), ids == padding)
            x += ops.learned_positions(self.positions[...], positions, offset=offset)
        if self.norm is not None:
            x = self.norm(x)
        return ops.dropout(x, self.config.dropout, key)
