"""A model with a head on one vector for each example, for classification and regression."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import HeadConfig, NetworkConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Dense, Norm
from nlm_jax.models.encoder import Encoder, encoder_for
from nlm_jax.models.pooling import last_tokens, pool
from nlm_jax.ops.feed_forward import ACTIVATIONS

MEAN_WEIGHT = 32.0  # enough to drown the first token, and too little to overflow float16


def mean_pooled(
    x: Float[Array, "batch length width"],
    segments: Int[Array, "batch length"],
    starts: Int[Array, "batch slots"],
    epsilon: float,
) -> Float[Array, "batch slots width"]:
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

    def __call__(
        self, x: Float[Array, "*batch width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch outputs"]:
        input_key, hidden_key = split_key(key, 2)
        x = self.transform(ops.dropout(x, self.config.input_dropout, input_key))
        return self.output(ops.dropout(x, self.config.dropout, hidden_key))

    def transform(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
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
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        types: Int[Array, "batch length"] | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        starts: Int[Array, "batch slots"] | None = None,
        key: PRNGKeyArray | None = None,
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
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None,
        types: Int[Array, "batch length"] | None,
        starts: Int[Array, "batch slots"],
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch slots width"]:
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
