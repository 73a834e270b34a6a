"""A loss over a vocabulary, a few positions at a time: its logits may be a step's largest array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

LOGITS_AT_ONCE = 2**23
MOST_CHUNKS = 16  # Each adds to the whole table's gradient.


def in_chunks(
    loss: Callable[..., Float[Array, ""]],
    x: Float[Array, "batch length width"],
    table: Float[Array, "vocabulary width"],
    labels: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
) -> Float[Array, ""]:
    """Compute loss(x, table, labels, weights), which is a weighted sum over the positions."""
    chunks = min(labels.size * len(table) // LOGITS_AT_ONCE, MOST_CHUNKS, x.shape[1])
    if chunks < 2:
        return loss(x, table, labels, weights)

    def cut(a: Array) -> Array:
        padding = [(0, 0), (0, -a.shape[1] % chunks), *[(0, 0)] * (a.ndim - 2)]
        return jnp.pad(a, padding).reshape(len(a), chunks, -1, *a.shape[2:]).swapaxes(0, 1)

    return _summed(loss, cut(x), table, cut(labels), cut(weights))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(loss: Callable[..., Array], xs: Array, table: Array, *rest: Array) -> Array:
    return jax.lax.map(lambda chunk: loss(chunk[0], table, *chunk[1:]), (xs, *rest)).sum()


def _forward(loss: Callable[..., Array], xs: Array, table: Array, *rest: Array) -> Any:
    """Each chunk's gradients are taken while its logits are at hand, so none is computed twice."""

    def add(total: Array, chunk: Any) -> tuple[Array, Any]:
        value, (of_x, of_table) = jax.value_and_grad(loss, (0, 1))(chunk[0], table, *chunk[1:])
        return total + of_table, (value, of_x)

    of_table, each = jax.lax.scan(add, jnp.zeros_like(table), (xs, *rest))
    return each[0].sum(), (each[1], of_table)


def _backward(loss: Callable[..., Array], gradients: tuple[Array, Array], scale: Array) -> Any:
    return scale * gradients[0], scale * gradients[1], None, None


_summed.defvjp(_forward, _backward)
