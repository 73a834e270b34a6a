"""word2vec (Mikolov et al. 2013): a vector for each word, whatever its context."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.layers.basic import random_matrix
from nlm_jax.models.pooling import pool
from nlm_jax.tokenizers.words import FIRST_WORD

Ids = Int[Array, "batch length"]
AXES = ("vocabulary", None)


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
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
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
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        layer: int,
    ) -> Float[Array, "batch length width"]:
        """Return each word's vector. The table is the only layer."""
        return self(ids)


class Word2Vec(nnx.Module):
    """The vectors, and a second table in which each word is the one that is predicted."""

    def __init__(self, config: Word2VecConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.encoder = WordVectors(config, rngs=rngs)
        self.predicted = nnx.Param(jnp.zeros((config.vocab_size, config.width)), axes=AXES)
