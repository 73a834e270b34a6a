"""A backbone under a head: for each example, for each token, or for BERT's pre-training."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import HeadConfig, NetworkConfig, TransformerConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers.basic import Dense, Norm, norm_for
from nlm_jax.layers.embeddings import Embeddings
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Pooled, Starts, Vectors
from nlm_jax.models.protocols import last_tokens, pool
from nlm_jax.models.transformer import Encoder, encoder_for
from nlm_jax.ops.feed_forward import ACTIVATIONS
from nlm_jax.ops.linear import unembed

MEAN_WEIGHT = 32.0  # enough to drown the first token, and too little to overflow float16
NEXT_SENTENCE = HeadConfig(outputs=2, dropout=0.0)  # class 0: the second text does follow


def mean_pooled(x: Vectors, segments: Ids, starts: Starts, epsilon: float) -> Pooled:
    """Return `LayerNorm(x_first + 32 mean(x))`, which is all but a text's normalised mean.

    It has this form because a BERT block can compute it, and so Transformers can run the model.
    """
    pooled = pool(x, segments, starts, "first") + MEAN_WEIGHT * pool(x, segments, starts, "mean")
    return ops.layer_norm(pooled, jnp.ones(x.shape[-1]), jnp.zeros(x.shape[-1]), epsilon=epsilon)


class SequenceHead(nnx.Module):
    """A head of up to two layers, `f(x W1 + b1) W2 + b2`. BERT calls the first its pooler."""

    def __init__(self, width: int, config: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.hidden = (
            Dense(width, width, bias=config.hidden_bias, rngs=rngs) if config.hidden else None
        )
        self.norm = Norm(config.norm_like) if config.norm_like else None
        self.output = Dense(width, config.outputs, bias=config.output_bias, rngs=rngs)

    def __call__(self, x: Hidden, *, key: DropoutKey = None) -> Float[Array, "*batch outputs"]:
        input_key, hidden_key = split_key(key, 2)
        x = self.transform(ops.dropout(x, self.config.input_dropout, input_key))
        return self.output(ops.dropout(x, self.config.dropout, hidden_key))

    def transform(self, x: Hidden) -> Hidden:
        """Return what the output layer reads."""
        x = x if self.hidden is None else ACTIVATIONS[self.config.activation](self.hidden(x))
        return x if self.norm is None else self.norm(x)


class SequenceClassifier(nnx.Module):
    """An encoder with a head that classifies a text or a pair. With one output, it regresses."""

    def __init__(self, config: NetworkConfig, head: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.encoder = encoder_for(config, rngs=rngs)
        self.head = SequenceHead(config.width, head, rngs=rngs)

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        starts: Starts | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch *slots outputs"]:
        """Return logits for each row or, in packed rows, for the examples that begin at `starts`.

        The other arguments are as in `Encoder`.
        """
        encoder_key, head_key = split_key(key, 2)
        read = jnp.zeros((ids.shape[0], 1), jnp.int32) if starts is None else starts
        if starts is None and segments is not None:  # A decoder's rows may be padded on the left.
            read = (segments != 0).argmax(1, keepdims=True)
        x = self.features(ids, segments, types, read, positions=positions, key=encoder_key)
        logits = self.head(x, key=head_key)
        return logits[:, 0] if starts is None else logits

    def features(
        self,
        ids: Ids,
        segments: Ids | None,
        types: Ids | None,
        starts: Starts,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: DropoutKey = None,
    ) -> Pooled:
        """Return the pooled vector of each example, which is the input of the head."""
        head = self.head.config
        segments = jnp.ones_like(ids) if segments is None else segments
        encode = partial(self.encoder, ids, segments, types, positions=positions, key=key)
        if head.pooling == "first":
            return encode(read=starts)
        if head.pooling == "last":
            is_read = True if head.padding_id is None else ids != head.padding_id
            return encode(read=last_tokens(segments, starts, is_read))
        if head.pooling == "mean":
            return pool(encode(), segments, starts, "mean")
        assert isinstance(self.encoder, Encoder)
        return mean_pooled(encode(), segments, starts, self.encoder.config.norm_epsilon)


class TokenHead(nnx.Module):
    """A head of one layer, `x W + b`."""

    def __init__(self, width: int, config: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.output = Dense(width, config.outputs, rngs=rngs)

    def __call__(self, x: Hidden, *, key: DropoutKey = None) -> Float[Array, "*batch outputs"]:
        return self.output(ops.dropout(x, self.config.dropout, key))


def token_head(width: int, config: HeadConfig, *, rngs: nnx.Rngs) -> TokenHead | SequenceHead:
    """Build a head for tokens. It is one layer, except that ModernBERT's is a sequence's head."""
    return (SequenceHead if config.norm_like else TokenHead)(width, config, rngs=rngs)


class TokenClassifier(nnx.Module):
    """An encoder with a head on every token, for tagging or extractive question answering."""

    def __init__(self, config: NetworkConfig, head: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.encoder = encoder_for(config, rngs=rngs)
        self.head = token_head(config.width, head, rngs=rngs)

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch length outputs"]:
        """Return logits for each token. The arguments are as in `Encoder`."""
        encoder_key, head_key = split_key(key, 2)
        x = self.encoder(ids, segments, types, positions=positions, key=encoder_key)
        return self.head(x, key=head_key)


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

    def __call__(self, x: Hidden, embeddings: Embeddings) -> Float[Array, "*batch vocabulary"]:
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
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        masked: Int[Array, "batch masks"],
        positions: Int[Array, "#batch length"] | None = None,
        starts: Starts | None = None,
        key: DropoutKey = None,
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
