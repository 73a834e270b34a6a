"""The decoder-only Transformer: GPT-2, Llama and their relatives."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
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
        return self.to_logits(self.vectors(ids, segments, positions=positions, key=key))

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
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""
        x = self.embeddings(ids, ops.segment_positions(segments), types)
        return self.stack.up_to(layer, x, segments)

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
        return self.to_logits(x[:, 0]), cache
