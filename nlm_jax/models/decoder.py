"""The decoder-only Transformer: GPT-2, Llama and their relatives."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Embeddings, Stack
from nlm_jax.layers.cache import KVCache
from nlm_jax.layers.logits import Logits
from nlm_jax.layers.positions import Positions


class Decoder(nnx.Module):
    """A decoder-only Transformer such as GPT-2 or Llama, which predicts the next token."""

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
        positions: Int[Array, "#batch length"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """Return next-token logits at each position. The arguments are as in `Encoder`."""
        return self.logits(
            self.vectors(ids, segments, positions=positions, key=key), self.embeddings
        )

    def vectors(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length width"]:
        """Return the final hidden states, from which the logits are computed."""
        tokens = Positions.of(jnp.ones_like(ids) if segments is None else segments, positions)
        embedding_key, stack_key = split_key(key, 2)
        x = self.embeddings(ids, tokens.ids, key=embedding_key)
        return self.stack(x, segments, positions=positions, key=stack_key)

    def start(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"],
        room: int,
    ) -> tuple[Int[Array, " batch"], KVCache, None]:
        """Prefill a KV cache from left-padded prompts, and return the first `step`'s arguments.

        Those are the last token of each prompt, the cache and `None`. The cache has space for
        `room` new tokens.
        """
        cache = KVCache.empty(self.config, len(ids), ids.shape[1] - 1 + room)
        if ids.shape[1] > 1:
            positions = Positions.of(segments[:, :-1])
            cache = self.stack.prefill(
                self.embeddings(ids[:, :-1], positions.ids), positions, cache
            )
        return ids[:, -1], cache, None

    def step(
        self, tokens: Int[Array, " batch"], cache: KVCache, source: None = None
    ) -> tuple[Float[Array, "batch vocabulary"], KVCache]:
        """Read one more token in each row, and return next-token logits and the updated cache."""
        x = self.embeddings(tokens[:, None], cache.next_positions().ids)
        x, cache = self.stack.step(x, cache)
        return self.logits(x[:, 0], self.embeddings), cache
