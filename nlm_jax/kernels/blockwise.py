"""Attention a piece of a row at a time, in linear memory and, with a window, in linear time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.kernels.random_bits import split_key

# The plain op: it takes queries, keys, values, a dense mask and dropout's `key`.
Attend = Callable[..., Array]
Queries = Float[Array, "batch query width"]
Keys = Float[Array, "batch key key_width"]  # or values
Rows = Shaped[Array, "batch length *rest"]
LONGEST_PLAIN = 512  # Up to here, the weights are no larger than the other activations.
BLOCK = 256  # queries
TILE = 128  # An accelerator multiplies matrices in blocks of this size.


def keys_reached(causal: bool, window: int | None, length: int) -> int:
    """Count the keys that one block of queries can see."""
    return min(length, BLOCK + (window - 1) * (1 if causal else 2)) if window else length


def blockwise_attention(
    attend: Attend,
    queries: Queries,
    keys: Keys,
    values: Keys,
    mask: MaskSpec,
    *,
    key: PRNGKeyArray | None = None,
    **by_query: Int[Array, "batch query"] | None,
) -> Queries:
    """Run the plain op on one block of queries at a time, and again in the backward pass.

    This is the method of Rabe and Staats (2021). The op also gets its block of each array in
    `by_query`. Without any, it gets only the keys that a block's window reaches.
    """
    length = queries.shape[1]
    if length <= LONGEST_PLAIN:
        return attend(queries, keys, values, mask.dense(), key=key, **by_query)
    count = math.ceil(length / BLOCK)
    reach = keys_reached(mask.causal, mask.window, keys.shape[1])
    skips_keys = mask.is_whole_row and not by_query and reach < keys.shape[1]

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
    whole = queries, mask.query_segments, indices, by_query
    blocks = jax.tree.map(lambda x: chunks(x, BLOCK).swapaxes(0, 1), whole)
    # Tied to the queries, the masks differ by layer. A loop over layers would otherwise compute
    # them all beforehand, and store them.
    blocks = jax.lax.optimization_barrier(blocks)
    mixed = jax.lax.map(one_block, (blocks, None if key is None else split_key(key, count)))
    return mixed.swapaxes(0, 1).reshape(len(queries), count * BLOCK, -1)[:, :length]


def is_narrow(window: int | None, length: int) -> bool:
    """Say whether chunks suit a row. The weights of all of a wide window's chunks would not fit."""
    return window is not None and window <= BLOCK and length > 3 * window


def windowed_attention(
    attend: Attend,
    queries: Queries,
    keys: Keys,
    values: Keys,
    mask: MaskSpec,
    *,
    key: PRNGKeyArray | None = None,
) -> Queries:
    """Run the plain op on each chunk of queries, with only the keys that are near it.

    A mask alone would still score every pair. So the queries are cut into chunks as long as the
    window, and each chunk attends only to the keys of its own chunk and of those beside it.
    """
    assert mask.window
    batch, length, width = queries.shape
    cut = partial(chunks, size=mask.window)
    indices = jnp.arange(length)[None]
    near = partial(neighbourhoods, size=mask.window, causal=mask.causal)
    mask = mask._replace(
        query_segments=cut(mask.query_segments),
        key_segments=near(mask.key_segments),
        query_indices=cut(indices),
        key_indices=near(indices),
    )
    mixed = attend(cut(queries), near(keys), near(values), mask.dense(), key=key)
    return mixed.reshape(batch, -1, width)[:, :length]


def chunks(x: Rows, size: int) -> Shaped[Array, "batch chunks size *rest"]:
    """Cut each row into pieces, and fill up the last of them with zeros."""
    return padded(x, size).reshape(len(x), -1, size, *x.shape[2:])


def neighbourhoods(x: Rows, size: int, *, causal: bool) -> Shaped[Array, "batch chunks near *rest"]:
    """Join each chunk to the one before it and, unless `causal`, to the one after."""
    pieces = jnp.pad(chunks(x, size), [(0, 0), (1, 1), *[(0, 0)] * (x.ndim - 1)])
    before, middle, after = pieces[:, :-2], pieces[:, 1:-1], pieces[:, 2:]
    return jnp.concatenate([before, middle] if causal else [before, middle, after], axis=2)


def padded(x: Rows, multiple: int) -> Shaped[Array, "batch padded *rest"]:
    """Pad each row to a multiple of this length with zeros, which as segments mean padding."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)])
