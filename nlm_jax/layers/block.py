"""The one Transformer block."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.attention import Attention
from nlm_jax.layers.basic import FeedForward, Norm
from nlm_jax.ops.noise import split_key


class Block(nnx.Module):
    """Self-attention, then a feed-forward network, each with a residual connection and a norm."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention = Attention(config, rngs=rngs)
        self.attention_norm = Norm(config)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_norm = Norm(config)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        *,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """The new vector of each token, or only of those at the indices `read`."""
        keys = split_key(key, 3)
        context = self.attention_norm(x) if self.config.norm_first else x
        own_segments = segments
        if read is not None:
            x = jnp.take_along_axis(x, read[..., None], axis=1)
            own_segments = jnp.take_along_axis(segments, read, axis=1)
        visible = ops.segment_mask(own_segments, segments)

        def attend(x: Array) -> Array:
            return self.attention(x, context, visible, key=keys[0])

        x = self._residual(attend, self.attention_norm, x, keys[1])
        return self._residual(self.feed_forward, self.feed_forward_norm, x, keys[2])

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
