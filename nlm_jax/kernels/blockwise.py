"""Attention in memory that is linear in length (Rabe and Staats 2021)."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax.kernels.masks import Attend, MaskSpec
from nlm_jax.kernels.padding import padded
from nlm_jax.kernels.random_bits import split_key

LONGEST_PLAIN = 512  # Up to here, the weights are no larger than the other activations.
BLOCK = 256  # queries


def keys_reached(causal: bool, window: int | None, length: int) -> int:
    """Count the keys that one block of queries can see."""
    return min(length, BLOCK + (window - 1) * (1 if causal else 2)) if window else length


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

    The op also gets its block of each array in `by_query`. Without any, it gets only the keys that
    a block's window reaches.
    """
    length = queries.shape[1]
    if length <= LONGEST_PLAIN:
        return attend(queries, keys, values, mask.dense(), key=key, **by_query)
    count = math.ceil(length / BLOCK)
    reach = keys_reached(mask.causal, mask.window, keys.shape[1])
    skips_keys = mask.is_whole_row and not by_query and reach < keys.shape[1]

    def in_blocks(x: Array) -> Array:
        return padded(x, BLOCK).reshape(len(x), count, BLOCK, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def one_block(block: tuple[Any, ...]) -> Array:
        (queries, segments, indices, by_query), key = block
        rule = mask._replace(query_segments=segments, query_indices=indices)
        near = (keys, values)
        if skips_keys:
            first = jnp.clip(indices[0, 0] - (mask.window or 0) + 1, 0, keys.shape[1] - reach)
            cut = partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=reach, axis=1)
            near = (cut(keys), cut(values))
            at = first + jnp.arange(reach)
            rule = rule._replace(key_segments=cut(mask.key_segments), key_indices=at)
        return attend(queries, *near, rule.dense(), key=key, **by_query)

    indices = jnp.arange(length)[None] if mask.query_indices is None else mask.query_indices
    by_query = jax.tree.map(lambda x: jnp.broadcast_to(x, queries.shape[:2]), by_query)
    blocks = jax.tree.map(in_blocks, (queries, mask.query_segments, indices, by_query))
    # Tied to the queries, the masks differ by layer. A loop over layers would otherwise compute
    # them all beforehand, and store them.
    blocks = jax.lax.optimization_barrier(blocks)
    mixed = jax.lax.map(one_block, (blocks, None if key is None else split_key(key, count)))
    return mixed.swapaxes(0, 1).reshape(len(queries), count * BLOCK, -1)[:, :length]
