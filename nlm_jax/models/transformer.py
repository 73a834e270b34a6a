"""The three Transformers: BERT's encoder, GPT's decoder, and both (Vaswani et al. 2017)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import BiLMConfig, NetworkConfig, TransformerConfig, Word2VecConfig
from nlm_jax.errors import NlmError
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Embeddings, KVCache, Source, Sources, Stack
from nlm_jax.layers.embeddings import Logits
from nlm_jax.layers.positions import Positions, tokens_at
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Indices, SourceIds, Vectors, Weights
from nlm_jax.models.protocols import Inputs, SummedLoss
from nlm_jax.models.word_vectors import Elmo, WordVectors


class Body(nnx.Module):
    """The embeddings and the one stack that an encoder and a decoder both have."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embeddings = Embeddings(config, rngs=rngs)
        self.stack = Stack(config, rngs=rngs)

    def _run(
        self, ids: Ids, segments: Any, types: Any, positions: Any, read: Any, key: DropoutKey
    ) -> Vectors:
        tokens = Positions.of(jnp.ones_like(ids) if segments is None else segments, positions)
        embedding_key, stack_key = split_key(key, 2)
        x = self.embeddings(ids, tokens.ids, types, key=embedding_key)
        return self.stack(x, segments, positions=positions, read=read, key=stack_key)

    def hidden_states(
        self, ids: Ids, segments: Ids, types: Ids | None = None, *, layer: int
    ) -> Vectors:
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""
        x = self.embeddings(ids, ops.segment_positions(segments), types)
        return self.stack.up_to(layer, x, segments)


class WithLogits(nnx.Module):
    """The logits and the loss of a Transformer that has `vectors`, `logits` and `embeddings`."""

    def to_logits(self: Any, x: Hidden) -> Float[Array, "*batch vocabulary"]:
        """Return the next-token logits for some of the final hidden states."""
        return self.logits(x, self.embeddings)

    def summed_loss(
        self: Any, inputs: Inputs, targets: Ids, weights: Weights, smoothing: float, key: DropoutKey
    ) -> SummedLoss:
        """Return the weighted sum of the cross-entropies, computed in chunks, and its weight."""
        x, table = self.logits.factors(self.vectors(**inputs, key=key), self.embeddings)
        bias = None if self.logits.bias is None else self.logits.bias[...]
        options = {"bias": bias, "smoothing": smoothing, "precision": self.config.precision}
        options |= {"cap": self.config.logit_cap, "z_weight": self.config.z_loss}
        return ops.vocabulary_loss(x, table, targets, weights, **options), weights.sum()


class Encoder(Body):
    """A Transformer encoder such as BERT, in which each token attends to its whole text."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        if config.causal and not isinstance(self, DecoderBody):
            raise NlmError(
                "The config is causal, but an encoder's tokens see their whole text.\n"
                "Use Decoder, or dataclasses.replace(config, causal=False)."
            )
        super().__init__(config, rngs=rngs)

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        read: Indices | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch out width"]:
        """Return a contextual vector for each token, or only for those at the indices `read`.

        - `segments` numbers the examples in a row from 1, with 0 for padding. An attention mask of
          ones and zeros is therefore valid.
        - `types` is 1 in the second text of a pair, and otherwise 0.
        - `positions` count from 0 in each example by default.
        - `key` is a random key. Dropout is on only when it is given.
        """
        return self._run(ids, segments, types, positions, read, key)


class Decoder(Body, WithLogits):
    """A decoder-only Transformer such as GPT-2 or Llama, which predicts the next token."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(dataclasses.replace(config, causal=True), rngs=rngs)
        self.logits = Logits(self.config, rngs=rngs)

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """Return next-token logits at each position. The arguments are as in `Encoder`."""
        return self.to_logits(self.vectors(ids, segments, positions=positions, key=key))

    def vectors(
        self,
        ids: Ids,
        segments: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: DropoutKey = None,
    ) -> Vectors:
        """Return the final hidden states, from which the logits are computed."""
        return self._run(ids, segments, types=None, positions=positions, read=None, key=key)

    def start(
        self, ids: Ids, segments: Ids, room: int
    ) -> tuple[Int[Array, " batch"], KVCache, None]:
        """Prefill a KV cache from left-padded prompts, and return the first `step`'s arguments.

        Those are the last token of each prompt, the cache and `None`. The cache has space for
        `room` new tokens.
        """
        cache = KVCache.empty(self.config, len(ids), ids.shape[1] - 1 + room)
        if ids.shape[1] > 1:
            positions = Positions.of(segments[:, :-1])
            x = self.embeddings(ids[:, :-1], positions.ids)
            cache = self.stack.prefill(x, positions, cache)
        return ids[:, -1], cache, None

    def step(
        self, tokens: Int[Array, " batch"], cache: KVCache, source: None = None
    ) -> tuple[Float[Array, "batch vocabulary"], KVCache]:
        """Read one more token in each row, and return next-token logits and the updated cache."""
        x = self.embeddings(tokens[:, None], cache.next_positions().ids)
        x, cache = self.stack.step(x, cache)
        return self.to_logits(x[:, 0]), cache


class EncoderDecoder(WithLogits):
    """An encoder-decoder Transformer, such as the original Transformer, T5 or BART."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embeddings = Embeddings(config, rngs=rngs)  # for both languages
        self.encoder = Stack(config, rngs=rngs)
        self.decoder = Stack(config.of_decoder(), rngs=rngs)
        self.logits = Logits(config, rngs=rngs)

    def __call__(
        self,
        source_ids: SourceIds,
        ids: Ids,
        source_segments: SourceIds | None = None,
        segments: Ids | None = None,
        *,
        key: DropoutKey = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """Return next-token logits at each target position, with teacher forcing.

        `ids` is the start token followed by the true target. In packed rows, a source and its
        target have the same segment number.
        """
        return self.to_logits(self.vectors(source_ids, ids, source_segments, segments, key=key))

    def vectors(
        self,
        source_ids: SourceIds,
        ids: Ids,
        source_segments: SourceIds | None = None,
        segments: Ids | None = None,
        *,
        key: DropoutKey = None,
    ) -> Vectors:
        """Return the decoder's final hidden states, from which the logits are computed."""
        segments = jnp.ones_like(ids) if segments is None else segments
        source_key, embedding_key, stack_key = split_key(key, 3)
        source = self.encode(source_ids, source_segments, key=source_key)
        x = self.embeddings(ids, ops.segment_positions(segments), is_target=True, key=embedding_key)
        return self.decoder(x, segments, source=source, key=stack_key)

    def hidden_states(
        self, ids: Ids, segments: Ids, types: Ids | None = None, *, layer: int
    ) -> Vectors:
        """Return each source token's vector after `layer` of the encoder's layers."""
        x = self.embeddings(ids, ops.segment_positions(segments), types)
        return self.encoder.up_to(layer, x, segments)

    def encode(
        self, ids: SourceIds, segments: SourceIds | None = None, *, key: DropoutKey = None
    ) -> Source:
        """Return the encoder's vector for each source token, together with the segments."""
        segments = jnp.ones_like(ids) if segments is None else segments
        embedding_key, stack_key = split_key(key, 2)
        x = self.embeddings(ids, ops.segment_positions(segments), key=embedding_key)
        return Source(self.encoder(x, segments, key=stack_key), segments)

    def start(
        self, ids: SourceIds, segments: SourceIds, room: int
    ) -> tuple[Int[Array, " batch"], KVCache, Sources]:
        """Encode the sources, and return the arguments of the first `step`.

        Those are the start tokens, an empty KV cache with space for `room` tokens, and the
        cross-attention keys and values.
        """
        first = jnp.full(len(ids), self.config.start_id, jnp.int32)
        cache = KVCache.empty(self.decoder.config, len(ids), room)
        return first, cache, self.decoder.read_source(self.encode(ids, segments))

    def step(
        self, tokens: Int[Array, " batch"], cache: KVCache, source: Sources
    ) -> tuple[Float[Array, "batch vocabulary"], KVCache]:
        """Read one more token of each target, and return next-token logits and the new cache."""
        x = self.embeddings(tokens[:, None], cache.next_positions().ids, is_target=True)
        x, cache = self.decoder.step(x, cache, source)
        return self.to_logits(x[:, 0]), cache


class DecoderBody(Encoder):
    """A decoder under a head, which has no logits over the vocabulary."""


class EncoderThenDecoder(EncoderDecoder):
    """BART or T5 under a head: the decoder reads the same text, behind its start token."""

    def __call__(  # type: ignore[override]
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        read: Indices | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch out width"]:
        """Return the decoder's vectors. The arguments are as in `Encoder`."""
        if positions is not None:
            raise NlmError("An encoder-decoder counts its own positions.\nLeave out positions.")
        segments = jnp.ones_like(ids) if segments is None else segments
        is_first = Positions.of(segments).ids == 0
        shifted = jnp.where(is_first, self.config.start_id, jnp.roll(ids, 1, axis=1))
        return tokens_at(self.vectors(ids, shifted, segments, segments, key=key), read)


AnyEncoder = Encoder | EncoderThenDecoder | Elmo | WordVectors


def encoder_for(config: NetworkConfig, *, rngs: nnx.Rngs) -> AnyEncoder:
    """Build the backbone that a config describes."""
    if isinstance(config, BiLMConfig):
        return Elmo(config, rngs=rngs)
    if isinstance(config, Word2VecConfig):
        return WordVectors(config, rngs=rngs)
    assert isinstance(config, TransformerConfig)
    if config.through_decoder:
        return EncoderThenDecoder(config, rngs=rngs)
    return DecoderBody(config, rngs=rngs) if config.causal else Encoder(config, rngs=rngs)
