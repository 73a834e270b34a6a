"""Seeing what attention does, without its having to say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.layers.attention import Attention


class Look(NamedTuple):
    queries: Float[Array, "*batch heads query head_width"]
    keys: Float[Array, "*batch key_heads key head_width"]
    weights: Float[Array, "*batch heads query key"]


def watch(attention: Attention, report: Callable[[Look], None]) -> None:
    """From now on, this instance reports each call of its `attend`."""
    attend, heads = attention.attend, attention.config.heads
    key_heads = attention.config.key_heads

    def watched(queries: Array, keys: Array, values: Array, *rest: Any, **options: Any) -> Array:
        # A mix of one-hot values is the weights themselves, however a variant arrives at them.
        one_hot = jnp.tile(jnp.eye(keys.shape[-2]), (*keys.shape[:-2], 1, key_heads))
        weights = attend(queries, keys, one_hot, *rest, **options)
        report(Look(*map(ops.split_heads, (queries, keys, weights), (heads, key_heads, heads))))
        return attend(queries, keys, values, *rest, **options)

    vars(attention)["attend"] = watched
