"""What steadies training: norms of each token's vector and a cap, in float32, and dropout."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.kernels.random_bits import random_bits


def layer_norm(
    x: Float[Array, "*batch width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"] | None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """Apply layer normalisation, `(x - mean) / sqrt(variance + epsilon) * gamma + beta`."""
    x = x.astype(jnp.float32)
    normed = rms_norm(x - x.mean(-1, keepdims=True), scale, epsilon=epsilon)
    return normed if bias is None else normed + bias


def rms_norm(
    x: Float[Array, "*batch width"], scale: Float[Array, " width"], *, epsilon: float = 1e-5
) -> Float[Array, "*batch width"]:
    """Apply RMS normalisation, `x / sqrt(mean(x^2) + epsilon) * gamma`."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale


def qk_norm(
    x: Float[Array, "*batch heads_wide"], scale: Float[Array, " head_width"], *, epsilon: float
) -> Float[Array, "*batch heads_wide"]:
    """Apply RMS norm to each head's queries or keys, to bound the scores (Henry et al. 2020)."""
    heads = x.reshape(*x.shape[:-1], -1, len(scale))
    return rms_norm(heads, scale, epsilon=epsilon).reshape(x.shape).astype(x.dtype)


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Return `cap tanh(x / cap)`, which is about `x` near 0 and never passes the cap.

    Bello et al. (2016) bound logits in this way. If `cap` is `None`, return `x` unchanged.
    """
    return x if cap is None else cap * jnp.tanh(x.astype(jnp.float32) / cap)


def dropout(
    x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None
) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate`, and scale the others by `1 / (1 - rate)`.

    This is the dropout of Srivastava et al. (2014). If `key` is `None`, return `x` unchanged.
    """
    if key is None or rate == 0:
        return x
    keep = random_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)
