"""The Transformer encoder: BERT and its relatives."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.networks import BiLMConfig, Word2VecConfig
from nlm_jax.errors import NlmError
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Embeddings, Stack
from nlm_jax.layers.positions import Positions, tokens_at
from nlm_jax.models.bilm import Elmo
from nlm_jax.models.encoder_decoder import EncoderDecoder
from nlm_jax.models.word2vec import WordVectors


class Encoder(nnx.Module):
    """A Transformer encoder such as BERT, in which each token attends to its whole text."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        if config.causal:
            raise NlmError(
                "The config is causal, but an encoder's tokens see their whole text.\n"
                "Use Decoder, or dataclasses.replace(config, causal=False)."
            )
        self.config = config
        self.embeddings = Embeddings(config, rngs=rngs)
        self.stack = Stack(config, rngs=rngs)

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        types: Int[Array, "batch length"] | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """Return a contextual vector for each token, or only for those at the indices `read`.

        - `segments` numbers the examples in a row from 1, with 0 for padding. An attention mask of
          ones and zeros is therefore valid.
        - `types` is 1 in the second text of a pair, and otherwise 0.
        - `positions` count from 0 in each example by default.
        - `key` is a random key. Dropout is on only when it is given.
        """
        tokens = Positions.of(jnp.ones_like(ids) if segments is None else segments, positions)
        embedding_key, stack_key = split_key(key, 2)
        x = self.embeddings(ids, tokens.ids, types, key=embedding_key)
        return self.stack(x, segments, positions=positions, read=read, key=stack_key)

    def hidden_states(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        layer: int,
    ) -> Float[Array, "batch length width"]:
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""
        x = self.embeddings(ids, ops.segment_positions(segments), types)
        return self.stack.up_to(layer, x, segments)


class DecoderBody(Encoder):
    """A decoder under a head, which has no logits over the vocabulary."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embeddings = Embeddings(config, rngs=rngs)
        self.stack = Stack(config, rngs=rngs)


class EncoderThenDecoder(EncoderDecoder):
    """BART or T5 under a head: the decoder reads the same text, behind its start token."""

    def __call__(  # type: ignore[override]
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        types: Int[Array, "batch length"] | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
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
