"""The KV cache: the keys and values of the tokens so far, so that each is computed once."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.lax import dynamic_update_slice_in_dim
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.attention import KeysValues
from nlm_jax.layers.positions import Positions


class LayerCache(NamedTuple):
    """One layer's keys and values, stored head by head so that no step rearranges them."""

    keys: Float[Array, "batch key_heads slots head_width"]
    values: Float[Array, "batch key_heads slots head_width"]

    def joined(self) -> KeysValues:
        """Return the keys and values with their heads concatenated."""
        return KeysValues(*map(ops.join_heads, self))

    def with_token(self, new: KeysValues, slot: Int[Array, ""]) -> "LayerCache":
        """Return the cache with one more token's keys and values, written to `slot`."""

        def write(old: Array, new: Array) -> Array:
            return dynamic_update_slice_in_dim(old, ops.split_heads(new, old.shape[1]), slot, 2)

        return LayerCache(*map(write, self, new))


def by_layer(stacked: KeysValues, heads: int) -> tuple[LayerCache, ...]:
    """Split keys and values with a leading axis of layers into a cache for each layer."""
    return tuple(map(LayerCache, *(ops.split_heads(part, heads) for part in stacked)))


class Sources(NamedTuple):
    """The keys and values that each layer's cross-attention reads, and the source's segments."""

    layers: tuple[LayerCache, ...]
    segments: Int[Array, "batch source"]


class KVCache(NamedTuple):
    """The keys and values of the tokens so far in each layer, and those tokens' positions.

    Token number `t` is in slot `t % slots`, so a model with a window needs only that many slots.
    """

    layers: tuple[LayerCache, ...]
    positions: Positions  # each (batch, slots); an empty slot is in segment 0, which nothing sees
    tokens: Int[Array, ""]  # how many each row has been given, padding included

    @classmethod
    def empty(cls, config: TransformerConfig, rows: int, tokens: int) -> Self:
        """Return a cache with space for so many `tokens` in each row, or for the window."""
        slots = min(tokens, config.widest_window or tokens)
        shape = rows, config.key_heads, slots, config.key_width // config.key_heads
        layers = tuple(
            LayerCache(jnp.zeros(shape, config.precision), jnp.zeros(shape, config.precision))
            for _ in range(config.layers)
        )
        return cls(layers, Positions(*jnp.zeros((2, rows, slots), int)), jnp.int32(0))

    @property
    def slots(self) -> int:
        """Return the number of tokens that each row can hold."""
        return self.positions.segments.shape[1]

    @property
    def slot(self) -> Int[Array, ""]:
        """Return the slot of the next token."""
        return self.tokens % self.slots

    def with_prompt(self, stacked: KeysValues, positions: Positions) -> "KVCache":
        """Return this empty cache filled with a prompt, or with as much of its end as fits."""
        length = positions.segments.shape[1]

        def in_slots(x: Array, axis: int) -> Array:
            if length <= self.slots:
                padding = [(0, 0)] * x.ndim
                padding[axis] = 0, self.slots - length
                return jnp.pad(x, padding)
            return jnp.roll(jax.lax.slice_in_dim(x, -self.slots, None, axis=axis), length, axis)

        kept = KeysValues(*(in_slots(part, 2) for part in stacked))
        layers = by_layer(kept, heads=self.layers[0].keys.shape[1])
        return KVCache(
            layers, Positions(*(in_slots(part, 1) for part in positions)), jnp.int32(length)
        )

    def next_positions(self) -> Positions:
        """Return where each row's next token stands: one after the last that is not padding."""
        segments, ids = self.positions
        after = jnp.where(segments != 0, ids + 1, 0).max(axis=1, keepdims=True)
        return Positions(jnp.ones_like(after), after)

    def positions_with(self, new_token: Positions) -> Positions:
        """Return the positions of all the slots, once the next token is in its own."""
        both = zip(self.positions, new_token, strict=True)
        return Positions(
            *(dynamic_update_slice_in_dim(old, new, self.slot, 1) for old, new in both)
        )
