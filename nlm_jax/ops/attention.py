"""Attention(Q, K, V) = softmax(Q K^T / sqrt(d_k)) V, in several heads (Vaswani et al. 2017).

The five older ways to score a key against a query follow the Transformer's.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax.config.architecture import Precision
from nlm_jax.ops.linear import linear, matmul
from nlm_jax.ops.norms import dropout


def scaled_dot_scores(
    queries: Float[Array, "*batch query width"],
    keys: Float[Array, "*batch key width"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch query key"]:
    """Return the scaled dot-product scores, `e_ti = q_t . k_i / sqrt(d_k)`."""
    return matmul(queries, keys.mT, precision) / math.sqrt(queries.shape[-1])


def disentangled_scores(
    queries: Float[Array, "*batch heads query width"],
    keys: Float[Array, "*batch heads key width"],
    distance_queries: Float[Array, "heads buckets width"],
    distance_keys: Float[Array, "heads buckets width"],
    buckets: Int[Array, "*#batch query key"],
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch heads query key"]:
    """Return DeBERTa's position scores, `(q_t . K_d + k_i . Q_d) / sqrt(d_k)` (He et al. 2021).

    Here `d` is the bucket of the distance `t - i`. These content-to-position and
    position-to-content terms are added to the usual scores.
    """

    def against(tokens: Array, distances: Array, buckets: Array) -> Array:
        scores = scaled_dot_scores(tokens, distances, precision=precision)
        buckets = jnp.broadcast_to(
            buckets[..., None, :, :], (*scores.shape[:-1], buckets.shape[-1])
        )
        return jnp.take_along_axis(scores, buckets, axis=-1)

    return against(queries, distance_keys, buckets) + against(keys, distance_queries, buckets.mT).mT


def attention_weights(
    scores: Float[Array, "*batch query key"],
    visible: Bool[Array, "*#batch #query key"] | None = None,
) -> Float[Array, "*batch query key"]:
    """Return the attention weights, `alpha_t = softmax(e_t)` over the visible keys."""
    # `where` gives a query that sees no key all-zero weights, where adding -inf would give NaN.
    return jax.nn.softmax(scores.astype(jnp.float32), where=visible)


def split_heads(
    x: Float[Array, "*batch length width"], heads: int
) -> Float[Array, "*batch heads length head_width"]:
    """Split the width into `heads` equal slices, and return them along an axis of heads."""
    return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3)


def join_heads(
    x: Float[Array, "*batch heads length head_width"],
) -> Float[Array, "*batch length width"]:
    """Concatenate the heads along the width, `Concat(head_1, ..., head_h)`."""
    x = x.swapaxes(-2, -3)
    return x.reshape(*x.shape[:-2], -1)


def multi_head_attention(
    queries: Float[Array, "*batch query width"],
    keys: Float[Array, "*batch key key_width"],
    values: Float[Array, "*batch key key_width"],
    visible: Bool[Array, "*#batch #query key"] | None = None,
    *,
    heads: int,
    bias: Float[Array, "*#batch heads query key"] | None = None,
    dropout_rate: float = 0.0,
    key: PRNGKeyArray | None = None,
    precision: Precision = "float32",
) -> Float[Array, "*batch query width"]:
    """Compute `c_t = sum_i alpha_ti v_i` in each head, and return the heads concatenated.

    If the keys are narrower than the queries, each key-value head is shared by a group of query
    heads (Ainslie et al. 2023). `bias` is added to the scores.
    """
    group = queries.shape[-1] // keys.shape[-1]
    keys, values = (split_heads(x, heads // group) for x in (keys, values))
    if group > 1:
        keys, values = (x.repeat(group, axis=-3) for x in (keys, values))
    scores = scaled_dot_scores(split_heads(queries, heads), keys, precision=precision)
    scores = scores if bias is None else scores + bias
    weights = attention_weights(scores, None if visible is None else visible[..., None, :, :])
    weights = dropout(weights, dropout_rate, key).astype(precision)
    return join_heads(matmul(weights, values, precision, precision))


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
