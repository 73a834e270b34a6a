"""The layers of the networks before Transformers: recurrent, convolutional, and their tokens."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import Cell, NetworkConfig, Precision
from nlm_jax.layers.basic import Dense, random_matrix
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Vectors, Weights
from nlm_jax.ops.losses import vocabulary_loss
from nlm_jax.ops.positions import segment_edges

GATES = {"plain": 1, "gru": 3, "lstm": 4}
CellState = tuple[Hidden, ...]  # h, and for an LSTM also c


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
        self, x: Float[Array, "batch length inputs"], segments: Ids | None = None
    ) -> Vectors:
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


class Convolution(nnx.Module):
    """A one-dimensional convolution over `size` tokens, `dilation` apart, followed by a ReLU."""

    def __init__(self, width: int, size: int = 3, *, dilation: int = 1, rngs: nnx.Rngs) -> None:
        self.dilation = dilation
        deviation = (2 / (size * width)) ** 0.5
        self.kernel = nnx.Param(deviation * jax.random.normal(rngs.params(), (size, width, width)))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(
        self,
        x: Float[Array, "*batch length width"],
        segments: Int[Array, "*batch length"] | None = None,
    ) -> Float[Array, "*batch length width"]:
        """Return a new vector for each token, computed from its neighbours in the same segment."""
        y = ops.convolution(x, self.kernel[...], segments, dilation=self.dilation)
        return jax.nn.relu(y + self.bias[...])


class Vocabulary(nnx.Module):
    """A table of tokens that is read in both directions: as embeddings, and for logits."""

    def __init__(self, config: NetworkConfig, width: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        axes = ("vocabulary", "width")
        self.tokens = random_matrix(config.vocab_size, width, 0.5 / math.sqrt(width), rngs, axes)

    def __call__(self, ids: Int[Array, "*batch"], *, key: DropoutKey = None) -> Hidden:
        x = ops.embed(self.tokens[...], ids).astype(float)
        return ops.dropout(x * math.sqrt(x.shape[-1]), self.config.dropout, key)

    def loss(
        self, x: Vectors, labels: Ids, weights: Weights, smoothing: float = 0.0
    ) -> Float[Array, ""]:
        """Return the weighted sum of the logits' cross-entropies, computed in chunks."""
        table = self.tokens[...]
        precision = self.config.precision
        return vocabulary_loss(x, table, labels, weights, smoothing=smoothing, precision=precision)
