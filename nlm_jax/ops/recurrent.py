"""Recurrent cells, and the loop that runs one along a row.

A cell's `drive` is x W + b. It does not depend on the state, so all tokens get it at once.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float

from nlm_jax.config.architecture import Precision
from nlm_jax.ops.linear import linear

State = TypeVar("State")
Hidden = Float[Array, "*batch width"]


def rnn_cell(
    drive: Float[Array, "*batch width"],
    h: Hidden,
    kernel: Float[Array, "width width"],
    *,
    precision: Precision = "float32",
) -> Hidden:
    """h' = tanh(x W + b + h U) (Elman 1990)."""
    return jnp.tanh(drive + linear(h, kernel, precision=precision))


def gru_cell(
    drive: Float[Array, "*batch 3*width"],
    h: Hidden,
    kernel: Float[Array, "width 3*width"],
    *,
    precision: Precision = "float32",
) -> Hidden:
    """h' = z h + (1 - z) tanh(x W + b + r (h U)), with gates to reset and update (Cho et al. 2014).

    As in PyTorch, r acts after U, so that a step is one product.
    """
    x_r, x_z, x_new = jnp.split(drive, 3, axis=-1)
    h_r, h_z, h_new = jnp.split(linear(h, kernel, precision=precision), 3, axis=-1)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    return z * h + (1 - z) * jnp.tanh(x_new + r * h_new)


def lstm_cell(
    drive: Float[Array, "*batch 4*width"],
    h: Hidden,
    c: Hidden,
    kernel: Float[Array, "width 4*width"],
    *,
    precision: Precision = "float32",
) -> tuple[Hidden, Hidden]:
    """h' = o tanh(c'), where c' = f c + i g (Hochreiter and Schmidhuber 1997; Gers et al. 2000)."""
    i, f, g, o = jnp.split(drive + linear(h, kernel, precision=precision), 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def recur(
    step: Callable[[Any, State], tuple[Any, State]],
    inputs: Any,
    first: State,
    begins: Bool[Array, "batch length"],
    *,
    backward: bool = False,
) -> Any:
    """output_t, state_t = step(input_t, state_(t-1)), along the second axis of every array.

    Where a text `begins`, the state before it is that token's `first`, so texts can share a row.
    Going `backward`, a text begins at its last token.
    """

    def advance(state: State, at: Any) -> tuple[State, Any]:
        x, fresh, begin = at
        state = jax.tree.map(lambda new, old: jnp.where(begin[:, None], new, old), fresh, state)
        output, state = step(x, state)
        return state, output

    by_time = jax.tree.map(lambda a: a.swapaxes(0, 1), (inputs, first, begins))
    zero = jax.tree.map(lambda a: jnp.zeros_like(a[:, 0]), first)
    outputs = jax.lax.scan(advance, zero, by_time, reverse=backward)[1]
    return jax.tree.map(lambda a: a.swapaxes(0, 1), outputs)
