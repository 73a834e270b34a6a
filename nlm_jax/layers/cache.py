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
    """They are stored head by head, as attention reads them, so that no step rearranges them."""

    keys: Float[Array, "batch key_heads slots head_width"]
    values: Float[Array, "batch key_heads slots head_width"]

    def joined(self) -> KeysValues:
        return KeysValues(*map(ops.join_heads, self))

    def with_token(self, new: KeysValues, slot: Int[Array, ""]) -> "LayerCache":
        def write(old: Array, new: Array) -> Array:
            return dynamic_update_slice_in_dim(old, ops.split_heads(new, old.shape[1]), slot, 2)

        return LayerCache(*map(write, self, new))


def by_layer(stacked: KeysValues, heads: int) -> tuple[LayerCache, ...]:
    """From keys and values with a leading axis of layers."""
    return tuple(map(LayerCache, *(ops.split_heads(part, heads) for part in stacked)))


class Sources(NamedTuple):
    """What each layer's cross-attention reads."""

    layers: tuple[LayerCache, ...]
    segments: Int[Array, "batch source"]


class KVCache(NamedTuple):
    """Token number t is in slot t mod slots, so a model with a window needs only that many."""

    layers: tuple[LayerCache, ...]
    positions: Positions  # each (batch, slots); an empty slot is in segment 0, which nothing sees
    tokens: Int[Array, ""]  # how many each row has been given, padding included

    @classmethod
    def empty(cls, config: TransformerConfig, rows: int, tokens: int) -> Self:
        slots = min(tokens, config.widest_window or tokens)
        shape = rows, config.key_heads, slots, config.key_width // config.key_heads
        layers = tuple(
            LayerCache(jnp.zeros(shape, config.precision), jnp.zeros(shape, config.precision))
            for _ in range(config.layers)
        )
        return cls(layers, Positions(*jnp.zeros((2, rows, slots), int)), jnp.int32(0))

    @property
    def slots(self) -> int:
        return self.positions.segments.shape[1]

    @property
    def slot(self) -> Int[Array, ""]:
        """The next token's."""
        return self.tokens % self.slots

    def with_prompt(self, stacked: KeysValues, positions: Positions) -> "KVCache":
        """An empty cache after a prompt, or as much of the prompt's end as it holds."""
        length = positions.segments.shape[1]

        def in_slots(x: Array, axis: int) -> Array:
            if length <= self.slots:
                return jnp.pad(x, [(0, (self.slots - length) * (a == axis)) for a in range(x.ndim)])
            return jnp.roll(jax.lax.slice_in_dim(x, -self.slots, None, axis=axis), length, axis)

        kept = KeysValues(*(in_slots(part, 2) for part in stacked))
        layers = by_layer(kept, heads=self.layers[0].keys.shape[1])
        return KVCache(
            layers, Positions(*(in_slots(part, 1) for part in positions)), jnp.int32(length)
        )

    def next_positions(self) -> Positions:
        """Where the next token of each row stands: one after the last that is not padding."""
        segments, ids = self.positions
        after = jnp.where(segments != 0, ids + 1, 0).max(axis=1, keepdims=True)
        return Positions(jnp.ones_like(after), after)

    def positions_with(self, new_token: Positions) -> Positions:
        both = zip(self.positions, new_token, strict=True)
        return Positions(
            *(dynamic_update_slice_in_dim(old, new, self.slot, 1) for old, new in both)
        )
