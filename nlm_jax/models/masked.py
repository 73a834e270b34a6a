"""BERT as it is pre-trained: it guesses hidden tokens, and whether one text follows another."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax.config.architecture import HeadConfig, TransformerConfig
from nlm_jax.layers import Dense, Embeddings
from nlm_jax.layers.basic import norm_for
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.models.encoder import Encoder
from nlm_jax.ops.feed_forward import ACTIVATIONS
from nlm_jax.ops.linear import unembed

NEXT_SENTENCE = HeadConfig(outputs=2, dropout=0.0)  # class 0: the second text does follow


class WordHead(nnx.Module):
    """The head that guesses tokens, `norm(f(x W + b)) E^T + c`. `E` is the token embeddings."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width = config.embedding_width or config.width
        self.transform = Dense(
            config.width, width, bias=config.word_head_bias, precision=config.precision, rngs=rngs
        )
        self.norm = norm_for(config, width)
        self.bias = nnx.Param(jnp.zeros(config.vocab_size), axes=("vocabulary",))

    def __call__(
        self, x: Float[Array, "*batch width"], embeddings: Embeddings
    ) -> Float[Array, "*batch vocabulary"]:
        activation = ACTIVATIONS[self.config.word_head_activation or self.config.activation]
        x = self.norm(activation(self.transform(x)))
        return unembed(x, embeddings.tokens[...], self.config.precision) + self.bias[...]


class MaskedLanguageModel(nnx.Module):
    """An encoder with BERT's pre-training heads, for masked tokens and the next sentence.

    The next-sentence head is an ordinary classifier head, so fine-tuning can reuse its hidden
    layer.
    """

    def __init__(
        self, config: TransformerConfig, *, next_sentence: bool = True, rngs: nnx.Rngs
    ) -> None:
        self.encoder = Encoder(config, rngs=rngs)
        self.word_head = WordHead(config, rngs=rngs)
        self.head = SequenceHead(config.width, NEXT_SENTENCE, rngs=rngs) if next_sentence else None

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        types: Int[Array, "batch length"] | None = None,
        *,
        masked: Int[Array, "batch masks"],
        positions: Int[Array, "#batch length"] | None = None,
        starts: Int[Array, "batch slots"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch masks vocabulary"], Float[Array, "batch *slots 2"] | None]:
        """Return vocabulary logits at the indices `masked`, and next-sentence logits.

        The next-sentence logits are for each row or, in packed rows, for the examples that begin at
        `starts`. They are `None` if the model has no such head.
        """
        first = jnp.zeros((len(ids), 1), jnp.int32) if starts is None else starts
        read = jnp.concatenate([masked, first], axis=1)
        x = self.encoder(ids, segments, types, positions=positions, read=read, key=key)
        x_masked, x_first = jnp.split(x, [masked.shape[1]], axis=1)
        words = self.word_head(x_masked, self.encoder.embeddings)
        if self.head is None:
            return words, None
        return words, self.head(x_first[:, 0] if starts is None else x_first)
