"""Attention in memory that is linear in length (Rabe and Staats 2021)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.kernels.masks import Attend, MaskSpec
from nlm_jax.kernels.padding import padded
from nlm_jax.kernels.random_bits import split_key

LONGEST_PLAIN = 512  # Up to here, the weights are no larger than the other activations.
BLOCK = 256  # queries


def blockwise_attention(
    attend: Attend,
    queries: Float[Array, "batch query width"],
    keys: Float[Array, "batch key key_width"],
    values: Float[Array, "batch key key_width"],
    mask: MaskSpec,
    *,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "batch query width"]:
    """Run the plain op on one block of queries at a time, and again in the backward pass."""
    length = queries.shape[1]
    if length <= LONGEST_PLAIN:
        return attend(queries, keys, values, mask.dense(), key=key)
    count = math.ceil(length / BLOCK)

    def blocks(x: Array) -> Array:
        return padded(x, BLOCK).reshape(len(x), count, BLOCK, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def one_block(block: tuple[Any, ...]) -> Array:
        queries, segments, indices, key = block
        visible = mask._replace(query_segments=segments, query_indices=indices).dense()
        return attend(queries, keys, values, visible, key=key)

    indices = jnp.arange(count * BLOCK).reshape(count, BLOCK)
    draws = None if key is None else split_key(key, count)
    mixed = jax.lax.map(one_block, (blocks(queries), blocks(mask.query_segments), indices, draws))
    return mixed.swapaxes(0, 1).reshape(len(queries), count * BLOCK, -1)[:, :length]
