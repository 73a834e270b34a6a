"""An encoder with no kernels and no loop, in the calls for which ONNX has operators of its own.

Our kernels are chosen by the length, which an export leaves open.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from nlm_jax import ops
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.layers import Attention, FeedForward, Norm, Stack
from nlm_jax.layers.positions import Bias, Distances
from nlm_jax.ops.feed_forward import ACTIVATIONS
from nlm_jax.parameters import ModuleType

HIDDEN = -1e9  # Added to a score, it gives no weight, and no NaN where all are hidden.


class _Unrolled(nnx.Module):
    def __init__(self, stack: Stack, max_length: int) -> None:
        self.config, self.final_norm = stack.config, stack.final_norm
        self.blocks = nnx.List([stack.block(index) for index in range(stack.config.layers)])
        self.bias = nnx.data(stack._bias(max_length))

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        *,
        positions: Int[Array, "batch length"],
        **_: Any,
    ) -> Float[Array, "batch length width"]:
        bias = _cropped(self.bias, x.shape[1])
        for block in self.blocks:
            x = block(x, segments, positions=positions, bias=bias)
        return x if self.final_norm is None else self.final_norm(x)


def _cropped(bias: Bias | None, length: int) -> Bias | None:
    if bias is None:
        return None
    if isinstance(bias, Distances):
        return Distances(bias.vectors, _cropped(bias.buckets, length))  # type: ignore[arg-type]
    indices = jax.lax.iota(jnp.int32, length)
    return jnp.take(jnp.take(bias, indices, axis=-1), indices, axis=-2)


class _Attention(Attention):
    def _by_best_kernel(  # type: ignore[override]
        self,
        queries: Array,
        keys: Array,
        values: Array,
        mask: MaskSpec,
        bias: Array | None,
        *_: Any,
    ) -> Float[Array, "batch query width"]:
        heads, key_heads = self.config.heads, self.config.key_heads
        keys, values = (ops.split_heads(x, key_heads) for x in (keys, values))
        if heads != key_heads:
            keys, values = (x.repeat(heads // key_heads, axis=1) for x in (keys, values))
        scores = ops.scaled_dot_scores(ops.split_heads(queries, heads), keys)
        scores += jnp.where(_visible(mask)[:, None], 0.0, HIDDEN)
        return ops.join_heads(jax.nn.softmax(scores if bias is None else scores + bias) @ values)


def _visible(mask: MaskSpec) -> Bool[Array, "*#batch #query key"]:
    """A row holds one text, so every query sees the same keys, but for a window or causality."""
    is_token, indices = (
        mask.key_segments[:, None] != 0,
        jax.lax.iota(jnp.int32, mask.key_segments.shape[1]),
    )
    if not (mask.window or mask.causal):
        return is_token
    behind = indices[:, None] - indices[None]
    is_near = jnp.abs(behind) < (mask.window or 2**30)
    return is_token & (is_near & (behind >= 0) if mask.causal else is_near)[None]


class _FeedForward(FeedForward):
    def __call__(
        self, x: Float[Array, "*batch width"], positions: Any = None
    ) -> Float[Array, "*batch width"]:
        name = self.config.activation
        f = (lambda x: jax.nn.gelu(x, approximate=False)) if name == "gelu" else ACTIVATIONS[name]
        return self.down(f(self.up(x)) if self.gate is None else f(self.gate(x)) * self.up(x))


def _flax_norm(norm: Norm) -> nnx.Module:
    if not norm.centres:
        return norm
    width, has_bias = len(norm.scale[...]), norm.bias is not None
    other = nnx.LayerNorm(width, epsilon=norm.epsilon, use_bias=has_bias, rngs=nnx.Rngs(0))
    other.scale, other.bias = norm.scale, norm.bias
    return other


def plain(module: ModuleType, max_length: int) -> ModuleType:
    """A copy that computes the same, for one text in each row."""

    def replaced(_: Any, layer: Any) -> Any:
        if type(layer) in (Attention, FeedForward):
            layer.__class__ = _Attention if isinstance(layer, Attention) else _FeedForward
        return _flax_norm(layer) if type(layer) is Norm else layer

    def unrolled(_: Any, layer: Any) -> Any:
        return _Unrolled(layer, max_length) if isinstance(layer, Stack) else layer

    return nnx.recursive_map(replaced, nnx.recursive_map(unrolled, module))
