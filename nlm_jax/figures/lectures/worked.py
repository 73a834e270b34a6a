"""The refresher, with the numbers of Kasner's slides."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from nlm_jax import ops
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, aside, chart, column, label, row, titled
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.shapes import bars, matrix, shown, sign, vector

A, B = np.array([[1, 2, 0], [3, -1, 4]]), np.array([[2, 1], [0, 3], [1, -2]])
W = np.array([[-0.38, 1.35], [0.70, 0.30], [-1.03, -1.03]])
X, BIAS = np.array([-0.88, 0.73]), np.array([0.10, 0.21, -0.48])
Z = np.array([2.0, 1.0, 0.1])
TOKENS = np.array([[2, 4, 6, 8], [20, 40, 60, 80], [1, -3, 0.5, 0]])


def matrix_product(a: np.ndarray = A, b: np.ndarray = B) -> Sheet:
    """Rows times columns."""
    if a.shape[1] != len(b):
        raise NlmError(f"a has {a.shape[1]} columns and b has {len(b)} rows.\nMake them equal.")
    if (np.abs(a) @ np.abs(b)).max() >= 2**24:
        raise NlmError("The product has more digits than float32 holds.\nGive smaller numbers.")
    c, inner = np.asarray(ops.linear(jnp.array(a, float), jnp.array(b, float))), range(len(b))
    digits = next((n for n in (0, 2, 3) if all((m.round(n) == m).all() for m in (a, b))), 4)
    marks = {
        "A": (a, [(0, k) for k in inner]),
        "B": (b, [(k, 0) for k in inner]),
        "C": (c, [(0, 0)]),
    }
    left, right, product = (
        matrix(values, f"{name} ({len(values)} × {values.shape[1]})", digits=digits, marked=marked)
        for name, (values, marked) in marks.items()
    )
    terms = " + ".join(f"{shown(a[0, k], digits)} · {shown(b[k, 0], digits)}" for k in inner)
    return Sheet(
        "Each entry of a product is a row times a column",
        column(
            row(left, sign("·"), right, sign("="), product),
            label(f"{terms} = {shown(c[0, 0], digits)}", 14),
        ),
        {"a": a, "b": b, "c": c},
        "C[i, j] is the sum over k of A[i, k] B[k, j]. The frames show the first entry.",
    )


def feed_forward(w: np.ndarray = W, x: np.ndarray = X, b: np.ndarray = BIAS) -> Sheet:
    """One layer, from x to ReLU(W x + b)."""
    if w.shape != (len(b), len(x)):
        raise NlmError(f"w has the shape {w.shape}.\nFor this x and b, give {len(b), len(x)}.")
    z = ops.linear(jnp.array(x), jnp.array(w.T), jnp.array(b))
    y = jax.nn.relu(z)
    steps = matrix(w, "W"), sign("·"), vector(x, "x"), sign("+"), vector(b, "b"), sign("=")
    return Sheet(
        "A feed-forward layer is a matmul, a bias and an activation",
        row(*steps, vector(z, "z"), sign("→", "ReLU"), vector(y, "y")),
        {"w": w, "x": x, "b": b, "z": z, "y": y},
        "ReLU keeps what is above zero. For W x, W has a row for each output. The slide on the "
        "Transformer's two such layers gives their shapes the other way round.",
    )


def activations() -> Sheet:
    """ReLU and GELU."""
    x = jnp.arange(-60, 61) / 20
    curves = {"ReLU": jax.nn.relu(x), "GELU": ops.gelu(x)}

    def plot(axes: Axes) -> None:
        for (name, y), style in zip(curves.items(), ("-", "--"), strict=True):
            axes.plot(x, y, style, label=name)
        axes.set(xlabel="input", ylabel="output")
        axes.grid(color="#EEEEEE")
        axes.legend()

    return Sheet(
        "GELU is a ReLU with its corner smoothed",
        chart(plot, 440),
        {"x": x} | curves,
        "ReLU(x) = max(0, x). GELU(x) = x Φ(x), where Φ is the normal distribution function. The "
        "original Transformer has the first, and BERT the second.",
    )


def softmax(z: np.ndarray = Z) -> Sheet:
    """Softmax, beside l1 and min-sum normalisation."""

    def shares(parts: np.ndarray) -> np.ndarray | None:
        return parts / parts.sum() if parts.any() else None

    found = {
        "softmax": ops.attention_weights(jnp.array(z)),
        "l1": shares(np.abs(z)),
        "min-sum": shares(z - z.min()),
    }
    faults = "is never quite zero", "ignores the sign", "gives the smallest nothing"
    names = [f"z = {shown(value, 1 if (z.round(1) == z).all() else 2)}" for value in z]
    panels = (
        titled(name, column(label("0 / 0") if p is None else bars(names, p, 80), aside(fault)))
        for (name, p), fault in zip(found.items(), faults, strict=True)
    )
    slip = " The slide has 0.243 for the second value, which rounds to 0.242."
    return Sheet(
        "Three ways to make numbers sum to one",
        row(*panels, gap=32, align=START),
        {"z": z} | found,
        "Softmax divides exp(z) by its sum, l1 divides |z|, and min-sum divides z − min z. The "
        "last two can divide by zero. Softmax subtracts max z first, or exp would overflow."
        + slip
        * np.array_equal(z, Z),
    )


def layer_norm(x: np.ndarray = TOKENS) -> Sheet:
    """Each token's vector, to mean 0 and deviation 1."""
    y = np.asarray(ops.layer_norm(jnp.array(x), jnp.ones(x.shape[1]), jnp.zeros(x.shape[1])))
    names = [f"token {number}" for number in range(1, len(x) + 1)]
    before, after = (
        row(
            matrix(values, title, names),
            vector(values.mean(1), "mean", full=1e9),
            vector(values.std(1), "deviation", full=1e9),
            align=END,
        )
        for title, values in (("x", x), ("LayerNorm(x)", y))
    )
    return Sheet(
        "Layer norm brings each token's vector to the same scale",
        column(before, sign("↓"), after),
        {"x": x, "y": y},
        "Each row loses its own mean, and is divided by its own deviation. A learned scale and "
        "bias follow, which here are 1 and 0.",
    )


FIGURES = matrix_product, feed_forward, activations, softmax, layer_norm
