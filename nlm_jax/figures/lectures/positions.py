"""Telling a Transformer where each token stands."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.axes import Axes

from nlm_jax import layers, ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import Box, column, grid, row
from nlm_jax.figures.charts import chart
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import (
    COMPUTED,
    MADE_UP,
    RANDOM,
    UNTRAINED,
    embedded,
    words_of,
)
from nlm_jax.figures.roles import ATTENTION, POSITION, TOKEN
from nlm_jax.figures.shapes import LINE, matrix, sign
from nlm_jax.figures.text import formula, label, paragraph
from nlm_jax.report.style import BLUE, INK, SHADES

SMALL = 4  # a width at which the numbers can be shown
SINE = r"PE_{(p,\,2i)} = \sin(p\, /\, 10000^{2i/d})"
COSINE = r"PE_{(p,\,2i+1)} = \cos(p\, /\, 10000^{2i/d})"


def sinusoids(length: int = 100, width: int = 128) -> Sheet:
    """The sinusoidal encodings as a heat map."""
    encodings = ops.sinusoidal_positions(jnp.arange(length), width)

    def plot(axes: Axes) -> None:
        image = axes.imshow(encodings, SHADES, clim=(-1, 1), aspect="auto", interpolation="none")
        axes.set(xlabel="dimension", ylabel="position p")
        axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.025, 1)), ticks=[-1, 0, 1])

    formulas = row(formula(SINE, size=22), formula(COSINE, size=22), gap=50)
    return Sheet(
        "Each position gets its own pattern of sines and cosines",
        column(formulas, chart(plot, 720, 300)),
        {"encodings": encodings},
        f"The width d is {width}. Position 0 is [0, 1, 0, 1, …], though a slide draws it as all "
        "zeros.",
        origin=COMPUTED,
    )


def waves(length: int = 100, width: int = 512) -> Sheet:
    """Single dimensions, from fast to slow."""
    _check_even(width)
    places = jnp.linspace(0, length, max(500, 5 * length) + 1)
    encodings = ops.sinusoidal_positions(places, width)
    pairs = width // 2
    wavelengths = {
        2 * i: 10_000 ** (2 * i / width) for i in (0, pairs // 8, pairs // 4, pairs // 2, pairs - 1)
    }

    def plot(axes: Axes) -> None:
        for level, dimension in enumerate(wavelengths):
            sine, cosine = (encodings[:, dimension + n] - 3 * level for n in (0, 1))
            axes.plot(places, sine, color=BLUE, label="" if level else "sine")
            axes.plot(places, cosine, color=INK, lw=1.3, label="" if level else "cosine")
        names = [
            f"dimensions {d}, {d + 1}\nwavelength {n:,.0f} · 2π" for d, n in wavelengths.items()
        ]
        axes.set_yticks(-3 * np.arange(len(names)), names)
        axes.set(xlabel="position", xlim=(0, length))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=2)

    return Sheet(
        "Each pair of dimensions is a slower wave than the last",
        chart(plot, 620, 320),
        {
            "positions": places,
            "wavelengths_over_2_pi": wavelengths,
            "waves": {d: encodings[:, d] for d in wavelengths},
        },
        f"Each wave runs from −1 to 1. At d = {width} the longest is "
        f"{max(wavelengths.values()):,.0f} · 2π, short of the slide's 10,000 · 2π.",
        origin=COMPUTED,
    )


def position_similarity(length: int = 64, width: int = 128) -> Sheet:
    """How alike two positions' encodings are."""
    _check_even(width)
    encodings = ops.sinusoidal_positions(jnp.arange(length), width)
    similarity = ops.cosine_scores(encodings, encodings)
    middle = length // 2

    def everything(axes: Axes) -> None:
        image = axes.imshow(similarity, cmap="Blues", interpolation="none")
        axes.set(xlabel="position", ylabel="position", title="cosine of two encodings")
        axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))

    def one_row(axes: Axes) -> None:
        axes.plot(similarity[middle])
        axes.set(xlabel="position", title=f"cosine with position {middle}")

    return Sheet(
        "Near positions have similar encodings"
        if length > 1 and np.argmax(similarity[0, 1:]) == 0
        else "How alike the encodings of two positions are",
        row(chart(everything, 310, 310), chart(one_row, 330, 310), gap=40),
        {"similarity": similarity},
        f"The width d is {width}. The cosine of two encodings depends only on their distance.",
        origin=COMPUTED,
    )


def embedding_plus_position(text: str = "Where is the library ?") -> Sheet:
    """A token's vector and its position's, added."""
    words = words_of(text)
    x = embedded(words, SMALL)
    places = ops.sinusoidal_positions(jnp.arange(len(words)), SMALL)
    cells = partial(matrix, digits=1, cell=(50, float(np.clip(300 / len(words), LINE, 44))))
    parts = (
        cells(x, TOKEN, "embeddings", words),
        sign("+"),
        cells(places, POSITION, "positions", [str(n) for n in range(len(words))]),
        sign("="),
        cells(x + places, ATTENTION, "inputs"),
    )
    return Sheet(
        "The input is a token's vector plus its position's",
        row(*parts, gap=12),
        {"embeddings": x, "positions": places, "inputs": x + places},
        "Position 0 adds [0, 1, 0, 1, …], and not the zeros of the slide. The embeddings are "
        f"random. The original Transformer first multiplies them by √d, here {math.sqrt(SMALL):g}.",
        origin=MADE_UP,
    )


def word_order(text: str = "dog bites man") -> Sheet:
    """Dog bites man and man bites dog, with positions and without."""
    words = words_of(text)
    config = TransformerConfig(layers=1, width=SMALL, heads=2, feed_forward_width=4 * SMALL)
    layer = layers.Block(config, rngs=nnx.Rngs(0))
    orders = (words, words[::-1])
    x = jnp.array([embedded(own, SMALL) for own in orders])
    whole = jnp.ones((2, len(words)), int)
    places = ops.sinusoidal_positions(jnp.arange(len(words)), SMALL)
    run = nnx.jit(lambda layer, x: layer(x, whole))
    outputs = {"without positions": run(layer, x), "with positions": run(layer, x + places)}
    cells = []
    numbers = {}
    for (name, both), colour in zip(outputs.items(), (TOKEN, POSITION), strict=True):
        change = float(abs(both[0] - both[1, ::-1]).max())
        numbers[name] = {"outputs": both, "largest_change": change}
        pair = (
            matrix(own, colour, "", order, cell=(62, 34), marked=[(at, n) for n in range(SMALL)])
            for own, order, at in zip(both, orders, (0, len(words) - 1), strict=True)
        )
        cells.append([label(name.replace(" ", "\n"), colour, bold=True), *pair])
    header = [Box(), *(paragraph(" ".join(order), 320, bold=True) for order in orders)]
    return Sheet(
        "Without positions, a word's vector ignores the order",
        grid([header, *cells], (36, 30)),
        numbers,
        "These are the outputs of one Transformer block. The slide calls self-attention "
        f"permutation-invariant. It is equivariant: the outputs move with the words. {UNTRAINED}",
        origin=RANDOM,
    )


def _check_even(width: int) -> None:
    if width % 2:
        raise NlmError(f"width is {width}.\nGive an even one: the dimensions come in pairs.")
