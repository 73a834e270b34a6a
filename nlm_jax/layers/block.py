"""The one Transformer block."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers.attention import Attention, KeysValues, check_stands_alone
from nlm_jax.layers.basic import FeedForward, MixtureOfExperts, norm_for
from nlm_jax.layers.hooks import NO_HOOK, Hook
from nlm_jax.layers.positions import Bias, Positions, bias_at, tokens_at
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Indices, SourceIds, Vectors

ReadVectors = Float[Array, "batch out width"]  # the vectors of the tokens at the indices `read`


class Source(NamedTuple):
    """What cross-attention reads: the encoder's vectors, or their keys and values.

    A target sees the source that has its segment's number.
    """

    context: Float[Array, "batch source width"] | KeysValues
    segments: SourceIds


class Past(NamedTuple):
    """What self-attention reads in a decoding step: a layer's KV cache, with the new token."""

    keys_values: KeysValues
    positions: Positions


class _DropoutKeys(NamedTuple):
    """A key for each dropout in a block. Stored runs resume only with this order."""

    attention_weights: DropoutKey
    attention_output: DropoutKey
    feed_forward_output: DropoutKey
    cross_attention_weights: DropoutKey
    cross_attention_output: DropoutKey


class _Call(NamedTuple):
    """All that the sublayers need of one call to a block, besides their input."""

    tokens: Positions
    source: Source | None
    past: Past | None
    bias: Bias | None
    read: Indices | None
    hook: Hook
    dropout: _DropoutKeys

    @property
    def queries(self) -> Positions:
        """Return the positions of the tokens whose new vectors are wanted."""
        return self.tokens.at(self.read)


class Block(nnx.Module):
    """A Transformer block: self-attention, optional cross-attention, and a feed-forward network.

    Each of these sublayers has a residual connection and a norm.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        attention = config.attention_class or Attention
        self.attention: Attention = attention(config, rngs=rngs)
        has_input_norms = config.output_norms != "only"
        self.attention_norm = norm_for(config) if has_input_norms else None
        if config.cross_attention:
            self.cross_attention: Attention = attention(config, rngs=rngs)
            self.cross_attention_norm = norm_for(config)
        usual = MixtureOfExperts if config.experts else FeedForward
        self.feed_forward: FeedForward = (config.feed_forward_class or usual)(config, rngs=rngs)
        self.feed_forward_norm = norm_for(config) if has_input_norms else None
        self.attention_output_norm = norm_for(config) if config.output_norms else None
        self.feed_forward_output_norm = norm_for(config) if config.output_norms else None

    def __call__(
        self,
        x: Vectors,
        segments: Ids,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        source: Source | None = None,
        past: Past | None = None,
        bias: Bias | None = None,
        read: Indices | None = None,
        hook: Hook = NO_HOOK,
        key: DropoutKey = None,
    ) -> ReadVectors:
        """Return the new vector of each token, or only of the tokens at the indices `read`.

        `source` is what cross-attention attends to. `past` is the KV cache in a decoding step.
        """
        check_stands_alone(self.config, bias)
        dropout = _DropoutKeys(*split_key(key, len(_DropoutKeys._fields)))
        call = _Call(Positions.of(segments, positions), source, past, bias, read, hook, dropout)

        before = x
        x = self.residual(x, self._attention_norm, lambda h: self._self_attend(h, call), read)
        if source is not None:
            x = self.residual(x, self.cross_attention_norm, lambda h: self._cross_attend(h, call))
        x = hook("residual_mid", x)
        if self.config.parallel_residual:
            h = self._feed_forward_norm(tokens_at(before, read))
            return x + self._feed_forward(h.astype(self.config.precision), call)
        return self.residual(x, self._feed_forward_norm, lambda h: self._feed_forward(h, call))

    def residual(
        self,
        x: Vectors,
        norm: Callable[[Array], Array],
        sublayer: Callable[[Array], Array],
        read: Indices | None = None,
    ) -> ReadVectors:
        """Return `x + Sublayer(Norm(x))` if pre-norm, or `Norm(x + Sublayer(x))` if post-norm."""
        stream = tokens_at(x, read).astype(jnp.float32)
        if self.config.norm_first:
            return stream + sublayer(norm(x).astype(self.config.precision))
        return norm(stream + sublayer(x)).astype(self.config.precision)

    def keys_values(self, x: Vectors, positions: Ids) -> KeysValues:
        """Return self-attention's keys and values for these tokens, to store in a KV cache."""
        context = self._attention_norm(x) if self.config.norm_first else x
        return self.attention.keys_values(context, positions)

    def _attention_norm(self, x: Hidden) -> Hidden:
        norm = self.attention_norm if self.config.first_attention_norm else None
        return x if norm is None else norm(x)

    def _feed_forward_norm(self, x: Hidden) -> Hidden:
        return x if self.feed_forward_norm is None else self.feed_forward_norm(x)

    @jax.named_scope("attention")
    def _self_attend(self, x: Vectors, call: _Call) -> ReadVectors:
        """Return what self-attention adds to the residual stream."""
        queries = call.queries
        context, keys = call.past or (x, call.tokens)
        mask = MaskSpec(queries.segments, keys.segments, self.config.causal, self.config.window)
        if call.past:  # A cache's slots are in no order, so distances come from the positions.
            mask = mask._replace(query_indices=queries.ids, key_indices=keys.ids)
        else:
            mask = mask._replace(query_indices=call.read)
        y = self.attention(
            tokens_at(x, call.read),
            context,
            mask,
            positions=queries.ids,
            key_positions=keys.ids,
            bias=bias_at(call.bias, call.read),
            hook=call.hook.over(queries.ids, keys.ids),
            key=call.dropout.attention_weights,
        )
        norm = self.attention_output_norm
        y = call.hook("attention_output", y if norm is None else norm(y))
        return ops.dropout(y, self.config.dropout, call.dropout.attention_output)

    @jax.named_scope("cross_attention")
    def _cross_attend(self, x: ReadVectors, call: _Call) -> ReadVectors:
        """Return what cross-attention adds to the residual stream."""
        source = call.source
        assert source is not None
        # The beams of one prompt are adjacent rows, and attend to its source as one row.
        rows = len(source.segments)
        queries = Positions(*(part.reshape(rows, -1) for part in call.queries))
        mask = MaskSpec(queries.segments, source.segments)
        hook = call.hook.over(queries.ids, Positions.of(source.segments).ids, "cross_")
        y = self.cross_attention(
            x.reshape(rows, -1, x.shape[-1]),
            source.context,
            mask if call.past is None and call.read is None else mask.dense(),
            hook=hook,
            key=call.dropout.cross_attention_weights,
        )
        y = hook("attention_output", y).reshape(x.shape)
        return ops.dropout(y, self.config.dropout, call.dropout.cross_attention_output)

    @jax.named_scope("feed_forward")
    def _feed_forward(self, x: ReadVectors, call: _Call) -> ReadVectors:
        """Return what the feed-forward network adds to the residual stream."""
        layer = self.feed_forward
        if call.hook.wants("feed_forward"):
            y = layer.from_hidden(call.hook("feed_forward", layer.hidden(x)))
        else:
            y = layer(x, positions=call.queries)
        norm = self.feed_forward_output_norm
        y = call.hook("feed_forward_output", y if norm is None else norm(y))
        return ops.dropout(y, self.config.dropout, call.dropout.feed_forward_output)
