"""The KV cache: the keys and values of the tokens so far, so that each is computed once."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.attention import KeysValues
from nlm_jax.layers.block import Places


class Cache(NamedTuple):
    """Token number t is in slot t mod slots, so a model with a window needs only that many."""

    seen: KeysValues  # each (batch, layers, slots, key_width)
    places: Places  # each (batch, slots); an empty slot is in segment 0, which nothing sees
    tokens: Int[Array, ""]  # how many each row has been given, padding included

    @classmethod
    def empty(cls, config: TransformerConfig, rows: int, room: int) -> Self:
        slots = min(room, config.window or room)
        vectors = jnp.zeros((2, rows, config.layers, slots, config.key_width))
        return cls(KeysValues(*vectors), Places(*jnp.zeros((2, rows, slots), int)), jnp.int32(0))

    @property
    def slots(self) -> int:
        return self.places.segments.shape[1]

    def with_prompt(self, seen: KeysValues, places: Places) -> "Cache":
        """An empty cache after a prompt, or as much of the prompt's end as it holds."""
        length = places.segments.shape[1]
        kept = jnp.arange(max(0, length - self.slots), length)
        at = kept % self.slots
        return Cache(
            jax.tree.map(lambda old, new: old.at[:, :, at].set(new[:, :, kept]), self.seen, seen),
            jax.tree.map(lambda old, new: old.at[:, at].set(new[:, kept]), self.places, places),
            jnp.int32(length),
        )

    def next_place(self) -> Places:
        """Where the next token of each row stands: one after the last that is not padding."""
        segments, positions = self.places
        after = jnp.where(segments != 0, positions + 1, 0).max(axis=1, keepdims=True)
        return Places(jnp.ones_like(after), after)
