"""Boxes that show numbers and tokens."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, NullFormatter

from nlm_jax.figures.boxes import (
    END,
    START,
    Box,
    aside,
    column,
    flow,
    framed,
    grid,
    label,
    width_of,
)
from nlm_jax.report.style import BLUE, GREEN, GREY, INK, PINK, SHADES, SKY, YELLOW, legible

CELL = 25  # high, with a number in it


def shown(number: float, digits: int = 2) -> str:
    return f"{round(float(number), digits) + 0.0:.{digits}f}".replace("-", "\N{MINUS SIGN}")


def matrix(
    values: Any,
    title: str = "",
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    *,
    digits: int | None = 2,
    full: float | None = None,
    cell: tuple[float, float] = (16, 16),
    marked: Collection[tuple[int, int]] = (),
) -> Box:
    """Blue above zero and orange below, deepest at `full`. With no `digits`, only the shades."""
    values = np.atleast_2d(np.asarray(values, float))
    full = full or 1.6 * np.nanmax(np.abs(values)) or 1  # pale enough for black numbers
    numbers = {} if digits is None else {at: shown(v, digits) for at, v in np.ndenumerate(values)}
    if numbers:
        cell = max(CELL, *(width_of(number) + 10 for number in numbers.values())), CELL
    (across, down), longest = cell, max((width_of(name, 11) for name in columns), default=0)
    upright = longest + 4 <= across
    left = max((width_of(name, 11) + 6 for name in rows), default=0)
    top = (18 if upright else longest + 6) if columns else 0
    width, height = values.shape[1] * across, len(values) * down

    def paint(page: Axes, x: float, y: float) -> None:
        x, y = x + left, y + top
        edges = x, x + width, y + height, y
        image = page.imshow(values, SHADES, extent=edges, aspect="auto", interpolation="none")
        image.set_clim(-full, full)
        if min(cell) > 20:
            page.vlines(np.arange(x, x + width, across), y, y + height, "white", lw=1)
            page.hlines(np.arange(y, y + height, down), x, x + width, "white", lw=1)
        page.add_artist(Rectangle((x, y), width, height, fill=False, ec=GREY, lw=0.6, zorder=2))
        for (i, j), number in numbers.items():
            colour = "white" if abs(values[i, j]) > 0.75 * full else INK
            at = x + (j + 0.5) * across, y + (i + 0.5) * down + 4.3
            page.text(*at, number, ha="center", color=colour)
        for i, j in marked:
            corner = x + j * across, y + i * down
            page.add_artist(Rectangle(corner, across, down, fill=False, ec=INK, lw=1.8, zorder=2))
        for i, name in enumerate(rows):
            page.text(x - 6, y + (i + 0.5) * down + 4, legible(name), size=11, ha="right")
        turned: dict[str, Any] = {} if upright else {"rotation": 90, "va": "bottom"}
        for j, name in enumerate(columns):
            page.text(x + (j + 0.5) * across, y - 5, legible(name), size=11, ha="center", **turned)

    body = Box(left + width, top + height, paint)
    if not title:
        return body
    heading = label(title, bold=True)
    indent = left if heading.width <= width else 0
    return column(grid([[Box(indent, 0), heading]], (0, 0)), body, gap=4)


def vector(values: Any, title: str = "", rows: Sequence[str] = (), **options: Any) -> Box:
    return matrix(np.asarray(values)[:, None], title, rows, **options)


def weight_map(weights: Any, title: str, rows: Sequence[str], columns: Sequence[str]) -> Box:
    """With its numbers, where there are few enough to read."""
    digits = 2 if max(len(rows), len(columns)) <= 9 else None
    return matrix(weights, title, rows, columns, digits=digits, full=1)


def sign(symbol: str, meaning: str = "") -> Box:
    return column(*[aside(meaning)] * bool(meaning), label(symbol, 18), gap=0)


def chip(token: str, colour: str = BLUE, width: float = 0) -> Box:
    return framed(label(token), colour, width, pad=4)


def chips(tokens: Sequence[str], width: float = 560) -> Box:
    colours = itertools.cycle((SKY, YELLOW, GREEN, PINK))
    return flow(map(chip, tokens, colours), width)


def bar(share: float, colour: str = BLUE, length: float = 120) -> Box:
    def paint(page: Axes, x: float, y: float) -> None:
        page.add_artist(Rectangle((x, y), length, 13, fc="#EEEEEE", lw=0))
        page.add_artist(Rectangle((x, y), share * length, 13, fc=colour, lw=0))

    return Box(length, 13, paint)


def bars(names: Sequence[str], shares: Any, length: float = 120, digits: int = 3) -> Box:
    lines = [
        [label(name), bar(share, length=length), label(shown(share, digits))]
        for name, share in zip(names, np.asarray(shares), strict=True)
    ]
    return grid(lines, (7, 3), across=END)


def table(header: Sequence[str], *parts: Sequence[Sequence[str]], words: int = 1) -> Box:
    """The first columns are `words`, and the rest numbers. Parts are blue and black in turn."""
    lines = [[label(name, bold=True) for name in header]]
    for part, colour in zip(parts, itertools.cycle((INK, BLUE))):
        lines += [[label(entry, colour=colour) for entry in line] for line in part]
    return grid(lines, (20, 7), across=[START] * words + [END] * len(header), down=END)


def logarithmic(axes: Axes, which: str, ticks: Sequence[float] = ()) -> None:
    """Matplotlib's own labels for these are TeX, which is off."""
    axis = getattr(axes, f"{which}axis")
    axes.set(**{f"{which}scale": "log"})
    if len(ticks):
        axis.set_ticks(ticks)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_formatter(NullFormatter())


def legend(axes: Axes) -> None:
    """Below the axes, where it can hide no line."""
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2, fontsize=11)
