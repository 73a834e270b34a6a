"""Normalisation of each token's vector, in float32 whatever the input."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def layer_norm(
    x: Float[Array, "*batch width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"],
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta."""
    x = x.astype(jnp.float32)
    return rms_norm(x - x.mean(-1, keepdims=True), scale, epsilon=epsilon) + bias


def rms_norm(
    x: Float[Array, "*batch width"], scale: Float[Array, " width"], *, epsilon: float = 1e-5
) -> Float[Array, "*batch width"]:
    """x / sqrt(mean(x^2) + epsilon) * gamma."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale
