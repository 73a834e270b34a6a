"""What each layer did over a run that was watched."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nlm_jax.console import inert
from nlm_jax.report.style import GREY, INK, ORANGE, PINK, legible

TITLES = {
    "gradient_norm": "Norm of the gradients, before clipping",
    "update_norm": "Norm of the update",
    "activation_rms": "RMS of each block's output",
    "attention_entropy": "Attention entropy, in nats",
}
MOST_BLOCKS_NAMED = 8
OF_OTHERS = (GREY, ORANGE, PINK, INK)


def layers_figure(log: Sequence[dict[str, Any]], run: str = "") -> Figure:
    """Draw a panel for each measure, with a line for each layer. Deeper blocks are lighter."""
    measures = [name for name in TITLES if any(name in line for line in log)]
    names = dict.fromkeys(
        layer for line in log for name in measures for layer in line.get(name, {})
    )
    blocks = sorted((name for name in names if name.rpartition(".")[2].isdecimal()), key=_depth)
    shades = colormaps["viridis"](np.linspace(0, 0.85, len(blocks)))
    styles = {name: {"color": shade} for name, shade in zip(blocks, shades, strict=True)}
    others = [name for name in names if name not in styles]
    for number, name in enumerate(others):
        dashes = ("--", ":", "-.")[number // len(OF_OTHERS) % 3]
        styles[name] = {"color": OF_OTHERS[number % len(OF_OTHERS)], "linestyle": dashes}

    rows = -(-len(measures) // 2)
    figure = Figure(figsize=(10, 3.1 * rows + 0.4), layout="constrained")
    figure.suptitle(legible(f"Each layer of {run}" if run else "Each layer over the run"))
    lines = {}
    for axes, measure in zip(figure.subplots(rows, 2, sharex=True).flat, measures, strict=False):
        for name, style in styles.items():
            points = [(line["step"], line.get(measure, {}).get(name)) for line in log]
            # A frozen layer's norms are 0, which a logarithmic axis cannot show.
            if shown := [point for point in points if point[1]]:
                marker = "." if len(shown) < 3 else ""
                (lines[name],) = axes.plot(*zip(*shown, strict=True), marker=marker, **style)
        is_entropy = measure == "attention_entropy"
        axes.set(title=TITLES[measure], xlabel="step", yscale="linear" if is_entropy else "log")
        axes.set_ylim(bottom=0 if is_entropy else None)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    spread = (
        np.linspace(0, len(blocks) - 1, min(len(blocks), MOST_BLOCKS_NAMED)).round().astype(int)
    )
    named = [name for name in (*(blocks[at] for at in spread), *others[:12]) if name in lines]
    labels = [legible(inert(name)) for name in named]
    figure.legend(
        [lines[name] for name in named], labels, loc="outside right center", frameon=False
    )
    return figure


def _depth(block: str) -> tuple[bool, str, int]:
    stack, _, number = block.rpartition(".")
    return stack.endswith("decoder"), stack, int(number)
