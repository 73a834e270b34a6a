"""The refresher, with the numbers of Kasner's slides."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from nlm_jax import ops
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, Box, column, grid, row
from nlm_jax.figures.charts import chart
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import COMPUTED, MADE_UP
from nlm_jax.figures.roles import ATTENTION, FEED_FORWARD, PLAIN, TOKEN
from nlm_jax.figures.shapes import CELL, LINE, arrow, bar, matrix, sign, vector
from nlm_jax.figures.text import aside, formula, label, shown, titled
from nlm_jax.report.style import BLUE, INK

A, B = np.array([[1, 2, 3], [4, -1, 2]]), np.array([[2, 1], [4, 3], [1, -2]])
W = np.array([[-0.38, 1.35], [0.70, 0.30], [-1.03, -1.03]])
X = np.array([-0.88, 0.73])
BIAS = np.array([0.10, 0.21, -0.48])
Z = np.array([2.0, 1.0, 0.1])
TOKENS = np.array([[2, 4, 6, 8], [20, 40, 60, 80], [1, -3, 0.5, 0]])
ROOMY = 44, 44


def matrix_product(a: np.ndarray = A, b: np.ndarray = B) -> Sheet:
    """Rows times columns."""
    if a.shape[1] != len(b):
        raise NlmError(f"a has {a.shape[1]} columns and b has {len(b)} rows.\nMake them equal.")
    if (np.abs(a) @ np.abs(b)).max() >= 2**24:
        raise NlmError("The product has more digits than float32 holds.\nGive smaller numbers.")
    c = np.asarray(ops.linear(jnp.array(a, float), jnp.array(b, float)))
    inner = range(len(b))
    digits = next((n for n in (0, 2, 3) if all((m.round(n) == m).all() for m in (a, b))), 4)

    def titled_matrix(name: str, m: np.ndarray, colour: str, marked: list[tuple[int, int]]) -> Box:
        title = formula(rf"{name}\ \ ({len(m)} \times {m.shape[1]})")
        return matrix(m, colour, title, digits=digits, cell=ROOMY, marked=marked)

    left = titled_matrix("A", a, TOKEN, [(0, k) for k in inner])
    right = titled_matrix("B", b, TOKEN, [(k, 0) for k in inner])
    product = titled_matrix("C", c, ATTENTION, [(0, 0)])
    terms = " + ".join(f"{shown(a[0, k], digits)} · {shown(b[k, 0], digits)}" for k in inner)
    rule = formula(r"C_{1,1} = \Sigma_k\, A_{1,k}\, B_{k,1} =")
    entry = row(rule, label(f"{terms} = {shown(c[0, 0], digits)}"), gap=8)
    return Sheet(
        "Each entry of a product is a row times a column",
        column(row(left, sign(r"\cdot"), right, sign("="), product), entry, gap=28),
        {"a": a, "b": b, "c": c},
        "The black frames show the row and the column that give the first entry.",
        origin=MADE_UP,
    )


def feed_forward(w: np.ndarray = W, x: np.ndarray = X, b: np.ndarray = BIAS) -> Sheet:
    """One layer, from x to ReLU(W x + b)."""
    if w.shape != (len(b), len(x)):
        raise NlmError(f"w has the shape {w.shape}.\nFor this x and b, give {len(b), len(x)}.")
    z = ops.linear(jnp.array(x), jnp.array(w.T), jnp.array(b))
    y = jax.nn.relu(z)
    steps = row(
        matrix(w, FEED_FORWARD, formula("W"), cell=ROOMY),
        sign(r"\cdot"),
        vector(x, TOKEN, formula("x"), cell=ROOMY),
        sign("+"),
        vector(b, FEED_FORWARD, formula("b"), cell=ROOMY),
        sign("="),
        vector(z, TOKEN, formula("z"), cell=ROOMY),
        arrow("ReLU"),
        vector(y, FEED_FORWARD, formula("y"), cell=ROOMY),
    )
    return Sheet(
        "A layer is a matmul, a bias and an activation",
        column(formula(r"y = \mathrm{ReLU}(W x + b)", size=26), steps, gap=30),
        {"w": w, "x": x, "b": b, "z": z, "y": y},
        "ReLU keeps what is above zero. For W x, W has a row for each output. The slide on the "
        "Transformer's two such layers gives their shapes the other way round.",
        origin=MADE_UP,
    )


def activations() -> Sheet:
    """ReLU and GELU."""
    x = jnp.arange(-60, 61) / 20
    curves = {"ReLU": jax.nn.relu(x), "GELU": ops.gelu(x)}

    def plot(axes: Axes) -> None:
        for (name, y), style in zip(curves.items(), ("-", "--"), strict=True):
            axes.plot(x, y, style, label=name)
        axes.set(xlabel="input", ylabel="output", yticks=range(4))
        axes.grid(color="#EBEBEB")
        axes.legend()

    formulas = r"\mathrm{ReLU}(x) = \max(0, x)", r"\mathrm{GELU}(x) = x\,\Phi(x)"
    return Sheet(
        "GELU is a ReLU with its corner smoothed",
        row(chart(plot, 560), column(*map(formula, formulas, (BLUE, INK)), align=START), gap=30),
        {"x": x} | curves,
        "Φ is the distribution function of the standard normal. The original Transformer has ReLU, "
        "and BERT has GELU.",
        origin=COMPUTED,
    )


def softmax(z: np.ndarray = Z) -> Sheet:
    """Softmax, beside l1 and min-sum normalisation."""

    def normalised(z: np.ndarray) -> dict[str, Any]:
        parts = {"l1": np.abs(z), "min-sum": z - z.min()}
        shares = {name: own / own.sum() if own.any() else None for name, own in parts.items()}
        return {"softmax": ops.attention_weights(jnp.array(z))} | shares

    def bars(shares: Any) -> Box:
        cells = [[Box(), bar(share), label(shown(share, 3))] for share in np.asarray(shares)]
        return grid(cells, (8, 3), END)

    def example(z: np.ndarray) -> list[Box]:
        digits = 1 if (z.round(1) == z).all() else 2
        shares = normalised(z).values()
        panels = (label("0 / 0") if p is None else bars(p) for p in shares)
        return [vector(z, digits=digits, cell=(56, LINE + 3)), *panels]

    formulas = (
        r"\dfrac{e^{z_i}}{\Sigma_j\, e^{z_j}}",
        r"\dfrac{|z_i|}{\Sigma_j\, |z_j|}",
        r"\dfrac{z_i - \min z}{\Sigma_j\, (z_j - \min z)}",
    )
    found = normalised(z)
    negated = np.array([-z[0], *z[1:]])
    header = [formula("z"), *map(titled, found, map(formula, formulas))]
    remarks = "keeps the order", "ignores the sign", "zeroes the smallest"
    slip = " The slide has 0.243 for the second value, which rounds to 0.242."
    return Sheet(
        "Three ways to make numbers sum to one",
        grid([header, example(z), example(negated), [Box(), *map(aside, remarks)]], (36, 26)),
        {"z": z} | found,
        "The second example is the first with one sign changed. l1 and min-sum can divide by zero. "
        "Code for softmax subtracts max z first, or exp would overflow."
        + (slip if np.array_equal(z, Z) else ""),
        origin=MADE_UP,
    )


def layer_norm(x: np.ndarray = TOKENS) -> Sheet:
    """Each token's vector, to mean 0 and standard deviation 1."""
    y = np.asarray(ops.layer_norm(jnp.array(x), jnp.ones(x.shape[1]), jnp.zeros(x.shape[1])))
    names = [f"token {number}" for number in range(1, len(x) + 1)]
    cell = (68, CELL)

    def with_moments(title: str, values: np.ndarray, colour: str) -> Box:
        mean = vector(values.mean(1), PLAIN, formula(r"\mu"), cell=cell)
        std = vector(values.std(1), PLAIN, formula(r"\sigma"), cell=cell)
        return row(matrix(values, colour, formula(title), names, cell=cell), mean, std, align=END)

    after = with_moments(r"\mathrm{LayerNorm}(x) = (x - \mu)\, /\, \sigma", y, ATTENTION)
    return Sheet(
        "Layer norm brings each token's vector to one scale",
        column(with_moments("x", x, TOKEN), after, gap=34, align=END),
        {"x": x, "y": y},
        "Each row loses its own mean μ, and is divided by its own standard deviation σ. A learned "
        "scale and bias follow, which here are 1 and 0.",
        origin=MADE_UP,
    )
