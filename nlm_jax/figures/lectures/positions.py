"""Telling a Transformer where each token stands."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.axes import Axes

from nlm_jax import layers, ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import START, aside, chart, column, grid, label, row, titled
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import UNTRAINED, embedded, words_of
from nlm_jax.figures.shapes import matrix, shown, sign
from nlm_jax.report.style import BLUE, ORANGE, SHADES

SMALL = 6  # a width at which the numbers can be shown


def sinusoids(length: int = 100, width: int = 128) -> Sheet:
    """The sinusoidal encodings as a heat map."""
    table = ops.sinusoidal_positions(jnp.arange(length), width)

    def plot(axes: Axes) -> None:
        image = axes.imshow(
            table, cmap=SHADES, vmin=-1, vmax=1, aspect="auto", interpolation="none"
        )
        axes.set(xlabel="dimension", ylabel="position")
        axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.03, 1)), ticks=[-1, 0, 1])

    return Sheet(
        "Each position gets its own pattern of sines and cosines",
        chart(plot, 480, 280),
        {"encodings": table},
        f"PE(p, 2i) = sin(p / 10000^(2i/d)), and PE(p, 2i + 1) is the cosine, with d = {width}. "
        "Position 0 is [0, 1, 0, 1, …], though a slide draws it as all zeros.",
    )


def waves(length: int = 100, width: int = 512) -> Sheet:
    """Single dimensions, from fast to slow."""
    _check_even(width)
    places = jnp.linspace(0, length, max(500, 5 * length) + 1)
    table, pairs = ops.sinusoidal_positions(places, width), width // 2
    wavelengths = {
        2 * i: 10_000 ** (2 * i / width) for i in (0, pairs // 8, pairs // 4, pairs // 2, pairs - 1)
    }

    def plot(axes: Axes) -> None:
        for level, dimension in enumerate(wavelengths):
            sine, cosine = (table[:, dimension + n] - 3 * level for n in (0, 1))
            axes.plot(places, sine, color=BLUE, label="sine" * (level == 0))
            axes.plot(places, cosine, color=ORANGE, lw=1, label="cosine" * (level == 0))
        names = [
            f"dimensions {d}, {d + 1}\nwavelength {n:,.0f} · 2π" for d, n in wavelengths.items()
        ]
        axes.set_yticks(-3 * np.arange(len(names)), names)
        axes.set(xlabel="position", xlim=(0, length))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2)

    return Sheet(
        "Early dimensions tell neighbours apart, and late ones the far apart",
        chart(plot, 440, 280),
        {
            "positions": places,
            "wavelengths_over_2_pi": wavelengths,
            "waves": {d: table[:, d] for d in wavelengths},
        },
        f"Each wave runs from −1 to 1. At d = {width} the longest is "
        f"{max(wavelengths.values()):,.0f} · 2π, short of the slide's 10,000 · 2π.",
    )


def position_similarity(length: int = 64, width: int = 128) -> Sheet:
    """How alike two positions' encodings are."""
    _check_even(width)
    table = ops.sinusoidal_positions(jnp.arange(length), width)
    similarity, middle = ops.cosine_scores(table, table), length // 2

    def everything(axes: Axes) -> None:
        image = axes.imshow(similarity, cmap="Blues", interpolation="none")
        axes.set(xlabel="position", ylabel="position")
        axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))

    def one_row(axes: Axes) -> None:
        axes.plot(similarity[middle])
        axes.set(xlabel="position", ylabel=f"cosine with position {middle}")

    return Sheet(
        "Near positions have similar encodings",
        row(chart(everything, 240, 240), chart(one_row, 260, 240), gap=24),
        {"similarity": similarity},
        f"The cosine of two encodings, with d = {width}. It depends only on their distance.",
    )


def embedding_plus_position(text: str = "Where is the library ?") -> Sheet:
    """A token's vector and its position's, added."""
    words = words_of(text)
    x, places = embedded(words, SMALL), ops.sinusoidal_positions(jnp.arange(len(words)), SMALL)
    parts = (
        matrix(x, "embeddings", words, full=3),
        sign("+"),
        matrix(places, "positions", [str(n) for n in range(len(words))], full=3),
        sign("="),
        matrix(x + places, "inputs", full=3),
    )
    return Sheet(
        "The input is a token's vector plus its position's",
        row(*parts, gap=10),
        {"embeddings": x, "positions": places, "inputs": x + places},
        "Position 0 adds [0, 1, 0, 1, …], and not the zeros of the slide. The embeddings are "
        "random. The original Transformer first multiplies them by √d, here "
        f"{math.sqrt(SMALL):.2f}.",
    )


def word_order(text: str = "dog bites man") -> Sheet:
    """Dog bites man and man bites dog, with positions and without."""
    words = words_of(text)
    config = TransformerConfig(layers=1, width=SMALL, heads=2, feed_forward_width=4 * SMALL)
    block, orders = layers.Block(config, rngs=nnx.Rngs(0)), (words, words[::-1])
    x, whole = jnp.array([embedded(own, SMALL) for own in orders]), jnp.ones((2, len(words)), int)
    places = ops.sinusoidal_positions(jnp.arange(len(words)), SMALL)
    run = nnx.jit(lambda block, x: block(x, whole))
    outputs = {"without positions": run(block, x), "with positions": run(block, x + places)}
    panels, numbers = [], {}
    for name, both in outputs.items():
        moved = float(abs(both[0] - both[1, ::-1]).max())
        numbers[name] = {"outputs": both, "largest_change": moved}
        pair = [matrix(own, "", order, full=3) for own, order in zip(both, orders, strict=True)]
        change = aside(f"A word's numbers change by at most {shown(moved)}.")
        panels.append(titled(name.capitalize(), column(grid([pair], (30, 0), down=START), change)))
    return Sheet(
        "Without positions, a word gets the same vector wherever it stands",
        column(label(f"{' '.join(words)}   ↔   {' '.join(words[::-1])}", 14), *panels, gap=18),
        numbers,
        "The output of one Transformer block. The slide calls self-attention "
        f"permutation-invariant. It is equivariant: the outputs move with the words. {UNTRAINED}",
    )


def _check_even(width: int) -> None:
    if width % 2:
        raise NlmError(f"width is {width}.\nGive an even one: the dimensions come in pairs.")


FIGURES = sinusoids, waves, position_similarity, embedding_plus_position, word_order
