"""Attention(Q, K, V) = softmax(Q K^T / sqrt(d_k)) V, in several heads (Vaswani et al. 2017)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax.config.architecture import Precision
from nlm_jax.ops.linear import matmul
from nlm_jax.ops.regularisation import dropout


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
