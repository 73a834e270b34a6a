"""The decoder-only Transformer: GPT-2, Llama and their relatives."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers import Embeddings, Stack
from nlm_jax.layers.block import Places
from nlm_jax.layers.cache import Cache
from nlm_jax.layers.logits import Logits
from nlm_jax.ops.noise import split_key


class Decoder(nnx.Module):
    """Embeddings, blocks in which each token sees only the past, and logits for the next token."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config = dataclasses.replace(config, causal=True)
        self.embeddings = Embeddings(config, rngs=rngs)
        self.stack = Stack(config, rngs=rngs)
        self.logits = Logits(config, rngs=rngs)

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """For each token, logits for the one after it. `segments` and `key` are as in Encoder."""
        return self.logits(self.vectors(ids, segments, key=key), self.embeddings)

    def vectors(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length width"]:
        """What the logits are read from."""
        segments = jnp.ones_like(ids) if segments is None else segments
        embedding_key, stack_key = split_key(key, 2)
        x = self.embeddings(ids, ops.segment_positions(segments), key=embedding_key)
        return self.stack(x, segments, key=stack_key)

    def start(
        self, ids: Int[Array, "batch length"], segments: Int[Array, "batch length"], room: int
    ) -> tuple[Int[Array, " batch"], Cache, None]:
        """The arguments of the first `step` after prompts that are padded on the left.

        The cache has `room` for that many steps.
        """
        cache = Cache.empty(self.config, len(ids), ids.shape[1] - 1 + room)
        if ids.shape[1] > 1:
            places = Places(segments[:, :-1], ops.segment_positions(segments[:, :-1]))
            x = self.embeddings(ids[:, :-1], places.positions)
            cache = self.stack.read_prompt(x, places, cache)
        return ids[:, -1], cache, None

    def step(
        self, tokens: Int[Array, " batch"], cache: Cache, source: None = None
    ) -> tuple[Float[Array, "batch vocabulary"], Cache]:
        """Read one more token in each row, and give logits for the next."""
        x = self.embeddings(tokens[:, None], cache.next_place().positions)
        x, cache = self.stack.step(x, cache)
        return self.logits(x[:, 0], self.embeddings), cache
