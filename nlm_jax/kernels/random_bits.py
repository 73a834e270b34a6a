"""Random bits and keys for dropout, from a hash that is cheap to compile."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32


def split_key(key: PRNGKeyArray | None, count: int) -> PRNGKeyArray | list[None]:
    """Return `count` independent keys or, without a key, as many Nones."""
    if key is None:
        return [None] * count
    # Hashed, like the masks: each jax.random.split is a loop of its own to compile.
    data = random_bits(key, (count, *jax.random.key_data(key).shape))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def random_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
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
