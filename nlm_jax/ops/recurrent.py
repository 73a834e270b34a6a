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
    """Return an Elman (1990) RNN's next state, `h' = tanh(drive + h U)`. `drive` is `x W + b`."""
    return jnp.tanh(drive + linear(h, kernel, precision=precision))


def gru_cell(
    drive: Float[Array, "*batch 3*width"],
    h: Hidden,
    kernel: Float[Array, "width 3*width"],
    *,
    precision: Precision = "float32",
) -> Hidden:
    """Return a GRU's next state, `h' = z h + (1 - z) tanh(x W + b + r (h U))` (Cho et al. 2014).

    `drive` is `x W + b`, `r` is the reset gate and `z` is the update gate. As in PyTorch, `r` is
    applied after `U`, so that a step takes one matmul.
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
    """Return an LSTM's next state `(h', c')`, where `c' = f c + i g` and `h' = o tanh(c')`.

    `drive` is `x W + b`. The cell is that of Hochreiter and Schmidhuber (1997), with the forget
    gate of Gers et al. (2000).
    """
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
    """Scan `output_t, state_t = step(input_t, state_(t-1))` along axis 1, and return the outputs.

    Where `begins` is true, the state is reset to that token's entry of `first`, so several texts
    can share a row. With `backward`, a text begins at its last token.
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
