"""One vector for each text of some packed rows, from the vectors of its tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nlm_jax import ops
from nlm_jax.errors import NlmError, suggestion
from nlm_jax.layers.positions import tokens_at
from nlm_jax.ops.linear import matmul

POOLINGS = ("mean", "max", "first", "last")
LOWEST = -1e9  # The maximum of no tokens is finite, so that an empty slot gives no NaN.


def pool(
    x: Float[Array, "batch length width"],
    segments: Int[Array, "batch length"],
    starts: Int[Array, "batch slots"],
    pooling: str = "mean",
) -> Float[Array, "batch slots width"]:
    """Return one vector for each of the texts that begin at the indices `starts`.

    `pooling` takes the "mean" or the "max" of a text's vectors, or its "first" or "last" one.
    """
    if pooling not in POOLINGS:
        raise NlmError(f"The pooling is {pooling!r}. {suggestion(pooling, POOLINGS)}")
    if pooling == "first":
        return tokens_at(x, starts)
    if pooling == "last":
        return tokens_at(x, last_tokens(segments, starts))
    in_text = ops.segment_mask(tokens_at(segments, starts), segments)
    if pooling == "max":
        return jnp.where(in_text[..., None], x[:, None], LOWEST).max(2)
    return matmul(in_text / jnp.maximum(in_text.sum(-1, keepdims=True), 1), x, "float32")


def last_tokens(
    segments: Int[Array, "batch length"],
    starts: Int[Array, "batch slots"],
    counts: Bool[Array, "batch length"] | bool = True,
) -> Int[Array, "batch slots"]:
    """Return the index of each text's last token that `counts`, or of its first if none does."""
    in_text = ops.segment_mask(tokens_at(segments, starts), segments * counts)
    indices = jax.lax.iota(jnp.int32, segments.shape[1])  # An export leaves the length open.
    return jnp.maximum(starts, (in_text * indices).max(-1))
