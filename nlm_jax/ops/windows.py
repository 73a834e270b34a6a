"""Restricted self-attention at a cost that is linear in length.

A mask alone would still score every pair. So the queries are cut into chunks as long as the
window, and each chunk attends only to the keys of its own chunk and of those beside it.
"""

import jax.numpy as jnp
from jaxtyping import Array, Shaped


def chunks(
    x: Shaped[Array, "batch length *rest"], size: int
) -> Shaped[Array, "batch chunks size *rest"]:
    """The sequence in pieces, the last of them filled up with zeros."""
    filled = _padded(x, 0, -x.shape[1] % size)
    return filled.reshape(len(x), -1, size, *x.shape[2:])


def neighbourhoods(
    x: Shaped[Array, "batch length *rest"], size: int, *, causal: bool
) -> Shaped[Array, "batch chunks near *rest"]:
    """Each chunk joined to the one before it and, unless `causal`, to the one after."""
    padded = _padded(chunks(x, size), 1, 1)
    before, own, after = padded[:, :-2], padded[:, 1:-1], padded[:, 2:]
    return jnp.concatenate([before, own] if causal else [before, own, after], axis=2)


def _padded(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
