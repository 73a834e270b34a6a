"""Ways to score a key against a query. The sixth, `scaled_dot_scores`, is the Transformer's."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nlm_jax.config.architecture import Precision
from nlm_jax.ops.linear import linear, matmul


def dot_scores(
    queries: Float[Array, "*batch query width"],
    keys: Float[Array, "*batch key width"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch query key"]:
    """Return the dot-product scores, `e_ti = q_t . k_i` (Luong et al. 2015)."""
    return matmul(queries, keys.mT, precision)


def cosine_scores(
    queries: Float[Array, "*batch query width"],
    keys: Float[Array, "*batch key width"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch query key"]:
    """Return the cosine scores, `e_ti = q_t . k_i / (|q_t| |k_i|)` (Graves et al. 2014)."""

    def unit(x: Array) -> Array:  # the small term keeps a zero vector's gradient finite
        return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-12)

    return dot_scores(unit(queries), unit(keys), precision=precision)


def general_scores(
    queries: Float[Array, "*batch query width"],
    keys: Float[Array, "*batch key key_width"],
    kernel: Float[Array, "width key_width"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch query key"]:
    """Return the bilinear ("general") scores, `e_ti = q_t W k_i` (Luong et al. 2015)."""
    return dot_scores(linear(queries, kernel, precision=precision), keys, precision=precision)


def additive_scores(
    queries: Float[Array, "*batch query width"],
    keys: Float[Array, "*batch key key_width"],
    query_kernel: Float[Array, "width hidden"],
    key_kernel: Float[Array, "key_width hidden"] | None,
    vector: Float[Array, " hidden"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch query key"]:
    """Return the additive scores, `e_ti = v . tanh([q_t; k_i] W)` (Bahdanau et al. 2015).

    `query_kernel` and `key_kernel` are the two halves of `W`. A decoder scores the same keys at
    every step, so it can project them once and pass `None` as `key_kernel`.
    """
    queries = linear(queries, query_kernel, precision=precision)
    keys = keys if key_kernel is None else linear(keys, key_kernel, precision=precision)
    # A CPU would round each of the many sums to 16 bits in software, which is far slower.
    queries, keys = queries.astype(jnp.float32), keys.astype(jnp.float32)
    return (jnp.tanh(queries[..., :, None, :] + keys[..., None, :, :]) * vector).sum(-1)


def location_scores(
    queries: Float[Array, "*batch query width"],
    key_positions: Int[Array, "*batch key"],
    kernel: Float[Array, "width positions"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch query key"]:
    """Return the location-based scores, `e_ti = (q_t W)_i` (Luong et al. 2015).

    They depend on each key's position, and not on its content.
    """
    by_position = linear(queries, kernel, precision=precision)
    return jnp.take_along_axis(by_position, key_positions[..., None, :], axis=-1)
