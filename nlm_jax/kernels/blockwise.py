"""Attention in memory that is linear in length (Rabe and Staats 2021)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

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
    **by_query: Int[Array, "batch query"] | None,
) -> Float[Array, "batch query width"]:
    """Run the plain op on one block of queries at a time, and again in the backward pass.

    The op also gets its block of each array in `by_query`.
    """
    length = queries.shape[1]
    if length <= LONGEST_PLAIN:
        return attend(queries, keys, values, mask.dense(), key=key, **by_query)
    count = math.ceil(length / BLOCK)

    def in_blocks(x: Array) -> Array:
        return padded(x, BLOCK).reshape(len(x), count, BLOCK, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def one_block(block: tuple[Any, ...]) -> Array:
        (queries, segments, indices, by_query), key = block
        visible = mask._replace(query_segments=segments, query_indices=indices).dense()
        return attend(queries, keys, values, visible, key=key, **by_query)

    indices = jnp.arange(length)[None] if mask.query_indices is None else mask.query_indices
    by_query = jax.tree.map(lambda x: jnp.broadcast_to(x, queries.shape[:2]), by_query)
    blocks = jax.tree.map(in_blocks, (queries, mask.query_segments, indices, by_query))
    # Tied to the queries, the masks differ by layer. A loop over layers would otherwise compute
    # them all beforehand, and store them.
    blocks = jax.lax.optimization_barrier(blocks)
    mixed = jax.lax.map(one_block, (blocks, None if key is None else split_key(key, count)))
    return mixed.swapaxes(0, 1).reshape(len(queries), count * BLOCK, -1)[:, :length]
