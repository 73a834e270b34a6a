"""The one Transformer block."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.attention import Attention, KeysValues
from nlm_jax.layers.basic import FeedForward, Norm
from nlm_jax.ops.kernels import Sight
from nlm_jax.ops.noise import split_key
from nlm_jax.ops.windows import chunks, neighbourhoods


class Places(NamedTuple):
    """Which text of its row each token is in, and where in that text."""

    segments: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]


class Source(NamedTuple):
    """What cross-attention reads. A target sees the source that has its segment's number."""

    context: Float[Array, "batch source width"] | KeysValues
    segments: Int[Array, "batch source"]


class Block(nnx.Module):
    """Self-attention, cross-attention if the config has it, and a feed-forward network.

    Each has a residual connection and a norm.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        kind = config.attention_class or Attention
        self.attention: Attention = kind(config, rngs=rngs)
        self.attention_norm = Norm(config)
        if config.cross_attention:
            self.cross_attention: Attention = kind(config, rngs=rngs)
            self.cross_attention_norm = Norm(config)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_norm = Norm(config)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        *,
        source: Source | None = None,
        bias: Float[Array, "heads length length"] | None = None,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """The new vector of each token, or only of those at the indices `read`."""
        places, own = Places(segments, ops.segment_positions(segments)), None
        seen = self.keys_values(x, places)
        if read is not None:
            x = jnp.take_along_axis(x, read[..., None], axis=1)
            own = Places(*(jnp.take_along_axis(part, read, axis=1) for part in places))
            bias = None if bias is None else bias[:, read].swapaxes(0, 1)
        return self.update(x, seen, places, own=own, source=source, bias=bias, key=key)

    def keys_values(self, x: Float[Array, "batch length width"], places: Places) -> KeysValues:
        """What these tokens offer to self-attention."""
        context = self.attention_norm(x) if self.config.norm_first else x
        return self.attention.keys_values(context, places.positions)

    def update(
        self,
        x: Float[Array, "batch out width"],
        seen: KeysValues,
        places: Places,
        *,
        own: Places | None = None,
        source: Source | None = None,
        bias: Float[Array, "*#batch heads out key"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """New vectors for `x`: the `seen` tokens themselves, or others at their `own` places."""
        keys, window = split_key(key, 5), self.config.window
        whole, own, fused = own is None, own or places, self.config.attention_kernel != "blockwise"
        if whole and window and x.shape[1] > 3 * window and not fused:
            attend = partial(
                self._attend_by_chunks, size=window, seen=seen, places=places, key=keys[0]
            )
        elif whole and bias is None:
            sight = Sight(own.segments, places.segments, self.config.causal, window)
            attend = partial(
                self.attention, context=seen, visible=sight, positions=own.positions, key=keys[0]
            )
        else:
            attend = partial(
                self._attend, own=own, seen=seen, places=places, bias=bias, key=keys[0]
            )
        x = self._residual(attend, self.attention_norm, x, keys[1])
        if source is not None:
            look = partial(self._attend_across, own=own, source=source, whole=whole, key=keys[3])
            x = self._residual(look, self.cross_attention_norm, x, keys[4])
        return self._residual(self.feed_forward, self.feed_forward_norm, x, keys[2])

    def _attend(
        self,
        x: Float[Array, "*batch out width"],
        own: Places,
        seen: KeysValues,
        places: Places,
        bias: Float[Array, "*#batch heads out key"] | None,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "*batch out width"]:
        visible = ops.segment_mask(own.segments, places.segments) & ops.distance_mask(
            own.positions, places.positions, causal=self.config.causal, window=self.config.window
        )
        return self.attention(x, seen, visible, positions=own.positions, bias=bias, key=key)

    def _attend_across(
        self,
        x: Float[Array, "batch out width"],
        own: Places,
        source: Source,
        whole: bool,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "batch out width"]:
        """Rows that share a source, as beams do, look at it as one row."""
        sources = len(source.segments)
        sight = Sight(own.segments.reshape(sources, -1), source.segments)
        queries, visible = x.reshape(sources, -1, x.shape[-1]), sight if whole else sight.mask()
        return self.cross_attention(queries, source.context, visible, key=key).reshape(x.shape)

    def _attend_by_chunks(
        self,
        x: Float[Array, "batch length width"],
        size: int,
        seen: KeysValues,
        places: Places,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "batch length width"]:
        cut = partial(chunks, size=size)
        near = partial(neighbourhoods, size=size, causal=self.config.causal)
        queries, own = jax.tree.map(cut, (x, places))
        seen, places = jax.tree.map(near, (seen, places))
        mixed = self._attend(queries, own, seen, places, None, key)
        return mixed.reshape(len(x), -1, x.shape[-1])[:, : x.shape[1]]

    def _residual(
        self,
        sublayer: Callable[[Array], Array],
        norm: Norm,
        x: Float[Array, "batch out width"],
        key: PRNGKeyArray | None,
    ) -> Float[Array, "batch out width"]:
        if self.config.norm_first:
            return x + ops.dropout(sublayer(norm(x)), self.config.dropout, key)
        return norm(x + ops.dropout(sublayer(x), self.config.dropout, key))
