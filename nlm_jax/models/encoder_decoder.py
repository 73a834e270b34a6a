"""The encoder-decoder Transformer: the original (Vaswani et al. 2017), T5 and BART."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Embeddings, Stack
from nlm_jax.layers.block import Source
from nlm_jax.layers.cache import KVCache, Sources
from nlm_jax.layers.logits import Logits


class EncoderDecoder(nnx.Module):
    """An encoder-decoder Transformer, such as the original Transformer, T5 or BART."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embeddings = Embeddings(config, rngs=rngs)  # for both languages
        self.encoder = Stack(config, rngs=rngs)
        self.decoder = Stack(config.of_decoder(), rngs=rngs)
        self.logits = Logits(config, rngs=rngs)

    def __call__(
        self,
        source_ids: Int[Array, "batch source"],
        ids: Int[Array, "batch length"],
        source_segments: Int[Array, "batch source"] | None = None,
        segments: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """Return next-token logits at each target position, with teacher forcing.

        `ids` is the start token followed by the true target. In packed rows, a source and its
        target have the same segment number.
        """
        return self.to_logits(self.vectors(source_ids, ids, source_segments, segments, key=key))

    def vectors(
        self,
        source_ids: Int[Array, "batch source"],
        ids: Int[Array, "batch length"],
        source_segments: Int[Array, "batch source"] | None = None,
        segments: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length width"]:
        """Return the decoder's final hidden states, from which the logits are computed."""
        segments = jnp.ones_like(ids) if segments is None else segments
        source_key, embedding_key, stack_key = split_key(key, 3)
        source = self.encode(source_ids, source_segments, key=source_key)
        x = self.embeddings(ids, ops.segment_positions(segments), is_target=True, key=embedding_key)
        return self.decoder(x, segments, source=source, key=stack_key)

    def to_logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        """Return the next-token logits for some of the final hidden states."""
        return self.logits(x, self.embeddings)

    def summed_loss(
        self,
        inputs: dict[str, Array],
        targets: Int[Array, "batch length"],
        weights: Float[Array, "batch length"],
        *,
        smoothing: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return the weighted sum of the cross-entropies, computed in chunks, and its weight."""
        x = self.vectors(**inputs, key=key)
        return self.logits.loss(x, self.embeddings, targets, weights, smoothing), weights.sum()

    def hidden_states(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        layer: int,
    ) -> Float[Array, "batch length width"]:
        """Return each source token's vector after `layer` of the encoder's layers."""
        x = self.embeddings(ids, ops.segment_positions(segments), types)
        return self.encoder.up_to(layer, x, segments)

    def encode(
        self,
        ids: Int[Array, "batch source"],
        segments: Int[Array, "batch source"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Source:
        """Return the encoder's vector for each source token, together with the segments."""
        segments = jnp.ones_like(ids) if segments is None else segments
        embedding_key, stack_key = split_key(key, 2)
        x = self.embeddings(ids, ops.segment_positions(segments), key=embedding_key)
        return Source(self.encoder(x, segments, key=stack_key), segments)

    def start(
        self,
        ids: Int[Array, "batch source"],
        segments: Int[Array, "batch source"],
        room: int,
    ) -> tuple[Int[Array, " batch"], KVCache, Sources]:
        """Encode the sources, and return the arguments of the first `step`.

        Those are the start tokens, an empty KV cache with space for `room` tokens, and the
        cross-attention keys and values.
        """
        return (
            jnp.full(len(ids), self.config.start_id, jnp.int32),
            KVCache.empty(self.decoder.config, len(ids), room),
            self.decoder.read_source(self.encode(ids, segments)),
        )

    def step(
        self, tokens: Int[Array, " batch"], cache: KVCache, source: Sources
    ) -> tuple[Float[Array, "batch vocabulary"], KVCache]:
        """Read one more token of each target, and return next-token logits and the new cache."""
        x = self.embeddings(tokens[:, None], cache.next_positions().ids, is_target=True)
        x, cache = self.decoder.step(x, cache, source)
        return self.to_logits(x[:, 0]), cache
