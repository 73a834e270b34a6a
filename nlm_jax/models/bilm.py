"""ELMo (Peters et al. 2018): two language models, one each way, whose layers are mixed."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.networks import BiLMConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Dense, Recurrent
from nlm_jax.layers.vocabulary import Vocabulary
from nlm_jax.models.pooling import pool

Ids = Int[Array, "batch length"]
WAYS = ("forward", "backward")


class LayerMix(nnx.Module):
    """A learned mix of layers, `gamma sum_j softmax(s)_j h_j`. Each task learns its own."""

    def __init__(self, layers: int) -> None:
        self.bias = nnx.Param(jnp.zeros(layers))  # s
        self.scale = nnx.Param(jnp.ones(1))  # gamma

    def weights(self) -> Float[Array, " layers"]:
        """Return each layer's share of the mix."""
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
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """Return a vector for each token or, with `read`, the mean of the text at each index."""
        assert positions is None, "Only a Transformer takes positions."
        segments = jnp.ones_like(ids) if segments is None else segments
        x = self.mix(jnp.stack(self.layers(ids, segments, key), axis=-1))
        return x if read is None else pool(x, segments, read)

    def hidden_states(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        layer: int,
    ) -> Float[Array, "batch length width"]:
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""
        return self.layers(ids, segments)[layer]

    def layers(
        self, ids: Ids, segments: Ids, key: PRNGKeyArray | None = None
    ) -> list[Float[Array, "batch length width"]]:
        """Return the embeddings and each layer's states, with the two directions concatenated."""
        keys = split_key(key, 2)
        both = (
            self.one_way(way, ids, segments, subkey) for way, subkey in zip(WAYS, keys, strict=True)
        )
        return [jnp.concatenate(halves, axis=-1) for halves in zip(*both, strict=True)]

    def one_way(
        self, way: str, ids: Ids, segments: Ids, key: PRNGKeyArray | None
    ) -> list[Float[Array, "batch length half"]]:
        """Return the embeddings and each layer's states in one direction, as `way` names it."""
        embedding_key, *keys = split_key(key, self.config.layers + 1)
        layers = [self.embeddings(ids, key=embedding_key)]
        for layer, subkey in enumerate(keys):
            x = ops.dropout(
                self.cells[f"{way}{layer}"](layers[-1], segments), self.config.dropout, subkey
            )
            layers.append(x + layers[-1] if layer else x)
        return layers


class BiLM(nnx.Module):
    """ELMo as it is pre-trained: two language models that share only embeddings and logits."""

    def __init__(self, config: BiLMConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        half = config.width // 2
        self.encoder = Elmo(config, rngs=rngs)
        self.output = Dense(half, half, deviation=half**-0.5, precision=config.precision, rngs=rngs)

    def vectors(
        self, way: str, ids: Ids, segments: Ids, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch length half"]:
        """Return the vectors that predict each next token or, backward, each previous one."""
        return self.output(self.encoder.one_way(way, ids, segments, key)[-1])

    def summed_loss(
        self,
        inputs: dict[str, Array],
        targets: Int[Array, "batch length"],
        weights: Float[Array, "batch length"],
        *,
        smoothing: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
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
