"""Restricted self-attention at a cost that is linear in length.

A mask alone would still score every pair. So the queries are cut into chunks as long as the
window, and each chunk attends only to the keys of its own chunk and of those beside it.
"""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from nlm_jax.kernels.blockwise import BLOCK
from nlm_jax.kernels.masks import Attend, MaskSpec
from nlm_jax.kernels.padding import padded


def is_narrow(window: int | None, length: int) -> bool:
    """Say whether chunks suit a row. The weights of all of a wide window's chunks would not fit."""
    return window is not None and window <= BLOCK and length > 3 * window


def windowed_attention(
    attend: Attend,
    queries: Float[Array, "batch length width"],
    keys: Float[Array, "batch length key_width"],
    values: Float[Array, "batch length key_width"],
    mask: MaskSpec,
    *,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "batch length width"]:
    """Run the plain op on each chunk of queries, with only the keys that are near it."""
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


def chunks(
    x: Shaped[Array, "batch length *rest"], size: int
) -> Shaped[Array, "batch chunks size *rest"]:
    """Cut each row into pieces, and fill up the last of them with zeros."""
    return padded(x, size).reshape(len(x), -1, size, *x.shape[2:])


def neighbourhoods(
    x: Shaped[Array, "batch length *rest"], size: int, *, causal: bool
) -> Shaped[Array, "batch chunks near *rest"]:
    """Join each chunk to the one before it and, unless `causal`, to the one after."""
    pieces = jnp.pad(chunks(x, size), [(0, 0), (1, 1), *[(0, 0)] * (x.ndim - 1)])
    before, middle, after = pieces[:, :-2], pieces[:, 1:-1], pieces[:, 2:]
    return jnp.concatenate([before, middle] if causal else [before, middle, after], axis=2)
