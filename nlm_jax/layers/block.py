"""The one Transformer block."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers.attention import Attention, KeysValues, check_stands_alone
from nlm_jax.layers.basic import FeedForward, norm_for
from nlm_jax.layers.experts import MixtureOfExperts
from nlm_jax.layers.hooks import NO_HOOK, Hook
from nlm_jax.layers.positions import Bias, Positions, bias_at, tokens_at


class Source(NamedTuple):
    """What cross-attention reads. A target sees the source that has its segment's number."""

    context: Float[Array, "batch source width"] | KeysValues
    segments: Int[Array, "batch source"]


class Past(NamedTuple):
    """What self-attention reads in a decoding step: a layer's KV cache, with the new token."""

    keys_values: KeysValues
    positions: Positions


class Block(nnx.Module):
    """A Transformer block: self-attention, optional cross-attention, and a feed-forward network.

    Each of these sublayers has a residual connection and a norm.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        attention = config.attention_class or Attention
        self.attention: Attention = attention(config, rngs=rngs)
        self.attention_norm = norm_for(config)
        if config.cross_attention:
            self.cross_attention: Attention = attention(config, rngs=rngs)
            self.cross_attention_norm = norm_for(config)
        usual = MixtureOfExperts if config.experts else FeedForward
        self.feed_forward: FeedForward = (config.feed_forward_class or usual)(config, rngs=rngs)
        self.feed_forward_norm = norm_for(config)
        self.attention_output_norm = norm_for(config) if config.output_norms else None
        self.feed_forward_output_norm = norm_for(config) if config.output_norms else None

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        *,
        positions: Int[Array, "#batch length"] | None = None,
        source: Source | None = None,
        past: Past | None = None,
        bias: Bias | None = None,
        read: Int[Array, "batch out"] | None = None,
        hook: Hook = NO_HOOK,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """Return the new vector of each token, or only of the tokens at the indices `read`.

        `source` is what cross-attention attends to. `past` is the KV cache in a decoding step.
        """
        check_stands_alone(self.config, bias)
        tokens, keys = Positions.of(segments, positions), split_key(key, 5)
        attend = partial(self._attend_to_self, tokens, past, bias, read, hook, keys[0])
        attend_across = partial(self._attend_to_source, tokens, past, source, read, hook, keys[3])
        feed_forward = partial(self._feed_forward, tokens.at(read), hook)

        x = self.residual(x, self._attention_norm, attend, keys[1], read)
        if source is not None:
            x = self.residual(x, self.cross_attention_norm, attend_across, keys[4])
        return self.residual(hook("residual_mid", x), self.feed_forward_norm, feed_forward, keys[2])

    def residual(
        self,
        x: Float[Array, "batch length width"],
        norm: Callable[[Array], Array],
        sublayer: Callable[[Array], Array],
        key: PRNGKeyArray | None,
        read: Int[Array, "batch out"] | None = None,
    ) -> Float[Array, "batch out width"]:
        """Return `x + Sublayer(Norm(x))` if pre-norm, or `Norm(x + Sublayer(x))` if post-norm."""
        dropout = partial(ops.dropout, rate=self.config.dropout, key=key)
        stream = tokens_at(x, read).astype(jnp.float32)
        if self.config.norm_first:
            return stream + dropout(sublayer(norm(x).astype(self.config.precision)))
        return norm(stream + dropout(sublayer(x))).astype(self.config.precision)

    def keys_values(
        self, x: Float[Array, "batch length width"], positions: Int[Array, "batch length"]
    ) -> KeysValues:
        """Return self-attention's keys and values for these tokens, to store in a KV cache."""
        context = self._attention_norm(x) if self.config.norm_first else x
        return self.attention.keys_values(context, positions)

    def _attention_norm(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return self.attention_norm(x) if self.config.first_attention_norm else x

    def _feed_forward(
        self, tokens: Positions, hook: Hook, x: Float[Array, "batch out width"]
    ) -> Float[Array, "batch out width"]:
        layer, norm = self.feed_forward, self.feed_forward_output_norm
        if hook.wants("feed_forward"):
            y = layer.from_hidden(hook("feed_forward", layer.hidden(x)))
        else:
            y = layer(x, positions=tokens)
        return hook("feed_forward_output", y if norm is None else norm(y))

    def _attend_to_self(
        self,
        tokens: Positions,
        past: Past | None,
        bias: Bias | None,
        read: Int[Array, "batch out"] | None,
        hook: Hook,
        key: PRNGKeyArray | None,
        x: Float[Array, "batch length width"],
    ) -> Float[Array, "batch out width"]:
        queries, (context, keys) = tokens.at(read), past or (x, tokens)
        # A cache's slots are in no order, so there the distances come from the positions.
        indices = (queries.ids, keys.ids) if past else (read, None)
        mask = MaskSpec(
            queries.segments, keys.segments, self.config.causal, self.config.window, *indices
        )
        y = self.attention(
            tokens_at(x, read),
            context,
            mask,
            positions=queries.ids,
            key_positions=keys.ids,
            bias=bias_at(bias, read),
            hook=hook.over(queries.ids, keys.ids),
            key=key,
        )
        norm = self.attention_output_norm
        return hook("attention_output", y if norm is None else norm(y))

    def _attend_to_source(
        self,
        tokens: Positions,
        past: Past | None,
        source: Source | None,
        read: Int[Array, "batch out"] | None,
        hook: Hook,
        key: PRNGKeyArray | None,
        x: Float[Array, "batch out width"],
    ) -> Float[Array, "batch out width"]:
        """The beams of one prompt are adjacent rows, and attend to its source as one row."""
        assert source is not None
        sources = len(source.segments)
        spec = MaskSpec(tokens.at(read).segments.reshape(sources, -1), source.segments)
        mask = spec if past is None and read is None else spec.dense()
        queries = x.reshape(sources, -1, x.shape[-1])
        where = tokens.at(read).ids.reshape(sources, -1), Positions.of(source.segments).ids
        hook = hook.over(*where, "cross_")
        mixed = self.cross_attention(queries, source.context, mask, hook=hook, key=key)
        return hook("attention_output", mixed).reshape(x.shape)
