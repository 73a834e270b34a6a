"""Rows made up to a kernel's block size."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped

TILE = 128  # An accelerator multiplies matrices in blocks of this size.


def padded(
    x: Shaped[Array, "batch length *rest"], multiple: int
) -> Shaped[Array, "batch padded *rest"]:
    """Pad each row to a multiple of this length with zeros, which as segments mean padding."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)])
