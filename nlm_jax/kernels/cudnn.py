"""cuDNN's flash attention, in the three ways of telling it which keys a query sees."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nlm_jax.kernels.masks import MaskSpec

Heads = Float[Array, "batch _length _heads head_width"]
# With offsets, the backward pass sets aside a float32 row for each text that a row may hold.
MOST_TEXTS = 16


def by_lengths(queries: Heads, keys: Heads, values: Heads, mask: MaskSpec) -> Heads:
    """Attend within rows that are each one text, with any padding after it."""
    options: dict[str, Any] = {"is_causal": mask.causal}
    if mask.window:
        options["local_window_size"] = mask.window - 1, 0
    if not mask.causal:  # A causal query never looks as far as the padding.
        lengths = (mask.key_segments != 0).sum(1, dtype=jnp.int32)
        options["key_value_seq_lengths"] = jnp.maximum(lengths, 1)
        keys, values = (_zeroed(x, mask.key_segments != 0) for x in (keys, values))
    return jax.nn.dot_product_attention(queries, keys, values, implementation="cudnn", **options)


def by_mask(queries: Heads, keys: Heads, values: Heads, mask: MaskSpec) -> Heads:
    """Attend under a dense mask, which serves any rows and takes quadratic memory."""
    # Padding is shown every key, since a query that sees none would give NaN.
    visible = mask.dense() | (mask.query_segments == 0)[..., None]
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=visible[:, None], is_causal=mask.causal, implementation="cudnn"
    )


def by_offsets(queries: Heads, keys: Heads, values: Heads, mask: MaskSpec, texts: int) -> Heads:
    """Attend within each text, by where it begins and how long it is. This needs Hopper or later.

    Each text must be in one piece, and have a segment number of at most `texts`.
    """
    from jax._src.cudnn import fused_attention_stablehlo as library  # JAX has no public entry.

    texts = max(2, texts)  # With room for only one, the offsets would be ignored.
    query_starts, query_lengths = _spans(mask.query_segments, texts)
    key_starts, key_lengths = _spans(mask.key_segments, texts)
    is_present = (query_lengths > 0) & (key_lengths > 0)
    or_padding = jnp.pad(is_present, ((0, 0), (1, 0)))
    is_query, is_key = (jnp.take_along_axis(or_padding, some, 1, mode="clip") for some in mask[:2])

    def listed(numbers: Array, spare: int = 0) -> Array:
        return jnp.pad(jnp.where(is_present, numbers, -1), ((0, 0), (0, spare)), constant_values=-1)

    # JAX 0.10 scales the keys' offsets by the number of query heads, so the two must be equal.
    group = queries.shape[2] // keys.shape[2]
    keys, values = (_zeroed(x, is_key).repeat(group, axis=2) for x in (keys, values))
    mixed = library.dot_product_attention(
        _zeroed(queries, is_query),
        keys,
        values,
        q_seqlen=listed(query_lengths),
        kv_seqlen=listed(key_lengths),
        q_offsets=listed(query_starts, spare=1),
        kv_offsets=listed(key_starts, spare=1),
        scale=1 / math.sqrt(queries.shape[-1]),
        mask_type=library.MaskType.CAUSAL if mask.causal else library.MaskType.NO_MASK,
        sliding_window_length=mask.window,
    )
    # A text for which there was no room must not pass for one that saw nothing.
    return jnp.where(
        (mask.query_segments > texts)[..., None, None], jnp.nan, _zeroed(mixed, is_query)
    )


def _spans(
    segments: Int[Array, "batch length"], texts: int
) -> tuple[Int[Array, "batch texts"], Int[Array, "batch texts"]]:
    """Return the first index and the length of each text."""
    is_in = segments[:, None] == jnp.arange(1, texts + 1)[:, None]
    return is_in.argmax(-1).astype(jnp.int32), is_in.sum(-1, dtype=jnp.int32)


def _zeroed(x: Heads, is_text: Array) -> Heads:
    """Zero the padding, where cuDNN leaves results and gradients unwritten."""
    return jnp.where(is_text[..., None, None], x, 0)
