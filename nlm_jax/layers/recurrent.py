"""A recurrent layer."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import Cell, Precision
from nlm_jax.layers.basic import Dense, random_matrix
from nlm_jax.ops.positions import segment_edges

GATES = {"plain": 1, "gru": 3, "lstm": 4}
CellState = tuple[Float[Array, "*batch width"], ...]  # h, and for an LSTM also c


class Recurrent(nnx.Module):
    """A recurrent layer with a "plain", "gru" or "lstm" cell.

    It reads each text from the start or, with `backward`, from the end.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        cell: Cell = "lstm",
        *,
        backward: bool = False,
        precision: Precision = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.cell = cell
        self.width = width
        self.backward = backward
        self.precision = precision
        self.parts = 2 if cell == "lstm" else 1
        outputs = GATES[cell] * width
        self.drive = Dense(inputs, outputs, deviation=inputs**-0.5, precision=precision, rngs=rngs)
        self.kernel = random_matrix(width, outputs, width**-0.5, rngs, ("width", None))
        if cell == "lstm":  # It starts out remembering (Jozefowicz et al. 2015).
            self.drive.bias = nnx.Param(jnp.zeros(outputs).at[width : 2 * width].set(1))

    def __call__(
        self,
        x: Float[Array, "batch length inputs"],
        segments: Int[Array, "batch length"] | None = None,
    ) -> Float[Array, "batch length width"]:
        """Return the hidden state at each token. Each segment starts from a state of zeros."""

        def step(drive: Array, state: CellState) -> tuple[Array, CellState]:
            state = self.step(drive, state)
            return state[0], state

        begins, ends = segment_edges(jnp.ones(x.shape[:2]) if segments is None else segments)
        first = (jnp.zeros((*x.shape[:2], self.width)),) * self.parts
        edges = ends if self.backward else begins
        return ops.recur(step, self.drive(x), first, edges, backward=self.backward)

    def step(self, drive: Float[Array, "*batch gates"], state: CellState) -> CellState:
        """Return the cell's state after one more token, whose projected input is `drive`."""
        kernel = self.kernel[...]
        precision = self.precision
        drive = drive.astype(jnp.float32)  # The state adds up every step, and so stays float32.
        if self.cell == "lstm":
            return ops.lstm_cell(drive, state[0], state[1], kernel, precision=precision)
        cell = ops.gru_cell if self.cell == "gru" else ops.rnn_cell
        return (cell(drive, state[0], kernel, precision=precision),)
