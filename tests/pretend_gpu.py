"""A CPU that passes for an H100, with a stand-in for cuDNN that takes the same arguments."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library

from nlm_jax.layers import kernel_trials
from nlm_jax.runtime import hardware

XLAS_ATTENTION = jax.nn.dot_product_attention


@jax.custom_vjp
def _with_unwritten_gradient(x, is_written):
    return x


_with_unwritten_gradient.defvjp(
    lambda x, is_written: (x, is_written),
    lambda is_written, gradient: (jnp.where(is_written, gradient, jnp.nan), None),
)


def _texts_of(x, lengths, offsets):
    """Number each token's text, or give -1. cuDNN counts offsets in elements of the whole batch."""
    rows, length, heads, width = x.shape
    starts = offsets.ravel()[: lengths.size] // (heads * width)
    tokens = jnp.arange(rows * length).reshape(rows, length, 1)
    is_in = (starts <= tokens) & (tokens < starts + lengths.ravel())
    return jnp.where(is_in.any(-1), is_in.argmax(-1), -1)


def _by_offsets(q, k, v, *, scale, mask_type, sliding_window_length, **spans):
    """Attend as cuDNN does, with NaN wherever it writes nothing."""
    assert spans["q_offsets"].shape[1] > 2, "JAX would ignore these offsets"
    names = "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets"
    layout = library.AttentionLayout.BTNH
    library.check_layout(q, k, v, None, *map(spans.get, names), None, None, layout)
    q_lengths, k_lengths, q_offsets, k_offsets = library._fix_seqlen_offsets(
        *map(spans.get, names), q, k
    )
    of_q, of_k = _texts_of(q, q_lengths, q_offsets), _texts_of(k, k_lengths, k_offsets)
    is_q, is_k = ((texts >= 0)[..., None, None] for texts in (of_q, of_k))
    mixed = XLAS_ATTENTION(
        _with_unwritten_gradient(q, is_q),
        *(_with_unwritten_gradient(x, is_k) for x in (k, v)),
        mask=(of_q[:, :, None] == of_k[:, None, :])[:, None],
        scale=scale,
        is_causal=mask_type == library.MaskType.CAUSAL,
        local_window_size=sliding_window_length and (sliding_window_length - 1, 0),
    )
    return jnp.where(is_q, mixed, jnp.nan)


@contextmanager
def stand_in_cudnn():
    """Yield the list of the ways in which it is called."""
    calls = []

    def public(*arrays, implementation, **options):
        calls.append("mask" if "mask" in options else "lengths")
        return XLAS_ATTENTION(*arrays, **options)

    def private(*arrays, **options):
        calls.append("offsets")
        return _by_offsets(*arrays, **options)

    with (
        mock.patch.object(jax.nn, "dot_product_attention", public),
        mock.patch.object(library, "dot_product_attention", private),
    ):
        yield calls


@contextmanager
def as_h100s():
    """Yield the list of the ways in which cuDNN is called."""
    h100s = dataclasses.replace(hardware.named_devices("1xh100"), count=jax.device_count())
    caches = hardware.present_devices, kernel_trials._passes
    try:
        for cache in caches:
            cache.cache_clear()
        with mock.patch.object(hardware, "Devices", return_value=h100s):
            hardware.present_devices()
        with stand_in_cudnn() as calls:
            yield calls
    finally:
        for cache in caches:
            cache.cache_clear()
