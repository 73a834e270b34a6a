"""Word vectors before Transformers: word2vec's are static, and ELMo's depend on the context.

word2vec is from Mikolov et al. (2013), and ELMo from Peters et al. (2018).
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import BiLMConfig, Word2VecConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Dense
from nlm_jax.layers.basic import random_matrix
from nlm_jax.layers.recurrent import Recurrent, Vocabulary
from nlm_jax.layers.shapes import DropoutKey, Ids, Indices, Vectors, Weights
from nlm_jax.models.protocols import Inputs, SummedLoss, pool
from nlm_jax.tokenizers.training import FIRST_WORD

AXES = ("vocabulary", None)
Half = Float[Array, "batch length half"]  # what one direction gives
WAYS = ("forward", "backward")


class WordVectors(nnx.Module):
    """A table of static word vectors, such as word2vec learns.

    It is called like an `Encoder`, but represents a whole text by the mean of its known words.
    """

    def __init__(self, config: Word2VecConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.words = random_matrix(config.vocab_size, config.width, 0.5 / config.width, rngs, AXES)

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Ids | None = None,
        read: Indices | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch out width"]:
        """Return a vector for each word or, with `read`, the mean of the text at each index."""
        assert positions is None, "Only a Transformer takes positions."
        segments = jnp.ones_like(ids) if segments is None else segments
        x = ops.dropout(ops.embed(self.words[...], ids), self.config.dropout, key)
        if read is None:
            return x
        known = (ids >= FIRST_WORD)[..., None].astype(x.dtype)
        share = pool(known, segments, read)
        return pool(x * known, segments, read) / jnp.where(share > 0, share, 1)

    def hidden_states(
        self, ids: Ids, segments: Ids, types: Ids | None = None, *, layer: int
    ) -> Vectors:
        """Return each word's vector. The table is the only layer."""
        return self(ids)


class Word2Vec(nnx.Module):
    """The vectors, and a second table in which each word is the one that is predicted."""

    def __init__(self, config: Word2VecConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.encoder = WordVectors(config, rngs=rngs)
        self.predicted = nnx.Param(jnp.zeros((config.vocab_size, config.width)), axes=AXES)


class LayerMix(nnx.Module):
    """A learned mix of layers, `gamma sum_j softmax(s)_j h_j`. Each task learns its own."""

    def __init__(self, layers: int) -> None:
        self.bias = nnx.Param(jnp.zeros(layers))  # s
        self.scale = nnx.Param(jnp.ones(1))  # gamma

    def weights(self) -> Float[Array, " layers"]:
        return jax.nn.softmax(self.bias[...])

    def __call__(self, layers: Float[Array, "*batch layers"]) -> Float[Array, "*batch"]:
        return self.scale[...] * (layers * self.weights()).sum(-1)


class Elmo(nnx.Module):
    """ELMo: a learned mix of the layers of a forward and a backward recurrent language model.

    It is called like an `Encoder`, but represents a whole text by the mean of its tokens.
    """

    def __init__(self, config: BiLMConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        half = config.width // 2
        make = partial(Recurrent, half, half, config.cell, precision=config.precision, rngs=rngs)
        names = [(way, layer) for layer in range(config.layers) for way in WAYS]
        self.embeddings = Vocabulary(config, half, rngs=rngs)
        self.cells = nnx.Dict({f"{way}{n}": make(backward=way == "backward") for way, n in names})
        self.mix = LayerMix(config.layers + 1)

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Ids | None = None,
        read: Indices | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch out width"]:
        """Return a vector for each token or, with `read`, the mean of the text at each index."""
        assert positions is None, "Only a Transformer takes positions."
        segments = jnp.ones_like(ids) if segments is None else segments
        x = self.mix(jnp.stack(self.layers(ids, segments, key), axis=-1))
        return x if read is None else pool(x, segments, read)

    def hidden_states(
        self, ids: Ids, segments: Ids, types: Ids | None = None, *, layer: int
    ) -> Vectors:
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""
        return self.layers(ids, segments)[layer]

    def layers(self, ids: Ids, segments: Ids, key: DropoutKey = None) -> list[Vectors]:
        """Return the embeddings and each layer's states, with the two directions concatenated."""
        forward_key, backward_key = split_key(key, 2)
        ahead = self.one_way("forward", ids, segments, forward_key)
        behind = self.one_way("backward", ids, segments, backward_key)
        return [jnp.concatenate(halves, axis=-1) for halves in zip(ahead, behind, strict=True)]

    def one_way(self, way: str, ids: Ids, segments: Ids, key: DropoutKey) -> list[Half]:
        """Return the embeddings and each layer's states in one direction, as `way` names it."""
        embedding_key, *keys = split_key(key, self.config.layers + 1)
        layers = [self.embeddings(ids, key=embedding_key)]
        for layer, subkey in enumerate(keys):
            x = self.cells[f"{way}{layer}"](layers[-1], segments)
            x = ops.dropout(x, self.config.dropout, subkey)
            layers.append(x + layers[-1] if layer else x)
        return layers


class BiLM(nnx.Module):
    """ELMo as it is pre-trained: two language models that share only embeddings and logits."""

    def __init__(self, config: BiLMConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        half = config.width // 2
        self.encoder = Elmo(config, rngs=rngs)
        self.output = Dense(half, half, deviation=half**-0.5, precision=config.precision, rngs=rngs)

    def vectors(self, way: str, ids: Ids, segments: Ids, *, key: DropoutKey = None) -> Half:
        """Return the vectors that predict each next token or, backward, each previous one."""
        return self.output(self.encoder.one_way(way, ids, segments, key)[-1])

    def summed_loss(
        self, inputs: Inputs, targets: Ids, weights: Weights, smoothing: float, key: DropoutKey
    ) -> SummedLoss:
        """Return the weighted sum of both directions' cross-entropies, and its weight."""
        ids = inputs["ids"]
        segments = inputs["segments"]
        forward_key, backward_key = split_key(key, 2)
        ahead = self.vectors("forward", ids, segments, key=forward_key)
        # Going backward, the targets are read and the inputs are predicted.
        behind = self.vectors("backward", targets, segments, key=backward_key)
        x = jnp.concatenate([ahead, behind], 1)
        labels = jnp.concatenate([targets, ids], 1)
        loss = self.encoder.embeddings.loss(x, labels, jnp.tile(weights, 2), smoothing)
        return loss, 2 * weights.sum()
