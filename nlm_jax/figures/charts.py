"""Boxes that hold Matplotlib's axes."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterMathtext

from nlm_jax.figures.boxes import Box, Page
from nlm_jax.figures.roles import PLAIN, POSITION
from nlm_jax.report.style import BLUE, INK, SKY, legible

# Series differ in their markers too, and avoid the colours of queries, keys, values and outputs.
SERIES = ((BLUE, "o-"), (INK, "s-"), (SKY, "^-"), (PLAIN, "D--"), (POSITION, "v-"))
Curves = Mapping[str, tuple[Sequence[Any], Sequence[float]]]


def chart(plot: Callable[[Axes], object], width: float = 720, height: float = 330) -> Box:
    """Make ordinary axes of that size, with the room that their labels turn out to need."""
    trial = Figure((width / 72, height / 72), dpi=72).add_axes((0, 0, 1, 1))
    plot(trial)
    used = trial.get_tightbbox()
    assert used is not None

    def paint(page: Page, x: float, y: float) -> None:
        figure = page.figure.figure
        across, down = figure.get_size_inches() * 72
        left, bottom = (x - used.x0) / across, 1 - (y + used.y1) / down
        plot(figure.add_axes((left, bottom, width / across, height / down)))

    return Box(used.width, used.height, paint)


def lines(
    axes: Axes, curves: Curves, x: str, y: str, log_x: Sequence[float] = (), log_y: bool = False
) -> None:
    """Plot named curves. The x axis is logarithmic if `log_x` gives its ticks."""
    for number, (name, (xs, ys)) in enumerate(curves.items()):
        colour, style = SERIES[number % len(SERIES)]
        every = len(xs) // 8 if len(xs) > 16 else 1
        wrapped = "\n".join(map(legible, textwrap.wrap(name, 18)))
        axes.plot(xs, ys, style, color=colour, label=wrapped, markevery=(number % every, every))
    axes.set(xlabel=x, ylabel=y)
    axes.grid(axis="y", color="#EBEBEB")
    if log_x:
        axes.set_xscale("log")
        axes.set_xticks(log_x)
        axes.xaxis.set_major_formatter("{x:,g}")
    if log_y:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatterMathtext())
        axes.locator_params(axis="y", numticks=6)
        for tick in axes.get_yticklabels():
            tick.set_parse_math(True)
    axes.minorticks_off()


def legend(axes: Axes) -> None:
    """Put the legend beside the axes, where it can hide no line."""
    axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), handlelength=1.6, labelspacing=0.9)
