"""Dropout, and the random bits behind it."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32


def dropout(
    x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None
) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate`, and scale the rest up. No key, no dropout."""
    if key is None or rate == 0:
        return x
    keep = _random_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)


def split_key(key: PRNGKeyArray | None, count: int) -> PRNGKeyArray | list[None]:
    """`count` independent keys, or as many Nones."""
    if key is None:
        return [None] * count
    # Hashed, like the masks: each jax.random.split is a loop of its own to compile.
    data = _random_bits(key, (count, *jax.random.key_data(key).shape))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _random_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """Hash each element's index with the key, by the mixing constants of MurmurHash3.

    This fuses with its neighbours. On a CPU, jax.random's Threefry is a loop that does not, and
    nearly doubles the time that a training step takes to compile.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.key_data(key)[:2]:
        bits = bits + word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
        bits = bits ^ (bits >> 16)
    return bits
