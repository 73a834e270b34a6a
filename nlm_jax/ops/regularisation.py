"""Dropout (Srivastava et al. 2014)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.kernels.random_bits import random_bits


def dropout(
    x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None
) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate`, and scale the others by `1 / (1 - rate)`.

    If `key` is `None`, return `x` unchanged.
    """
    if key is None or rate == 0:
        return x
    keep = random_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)
