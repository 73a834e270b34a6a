"""Boxes that show numbers and tokens."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Circle, Rectangle

from nlm_jax.figures.boxes import END, START, Box, Page, column, flow, framed, grid, row
from nlm_jax.figures.roles import ATTENTION, FAINT, MARK, PLAIN, TOKEN
from nlm_jax.figures.text import SIZE, aside, formula, label, shown, width_of
from nlm_jax.report.style import INK, legible, tint

CELL = 28  # high, with a number in it
LINE = 22  # high, with only a name beside it
Line = Sequence[str | Box]  # of a table


def matrix(
    values: Any,
    colour: str = TOKEN,
    title: str | Box = "",
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    *,
    digits: int | None = 2,
    span: tuple[float, float] | None = None,
    cell: tuple[float, float] = (CELL, CELL),
    marked: Collection[tuple[int, int]] = (),
    below_zero: str | None = None,
) -> Box:
    """Draw cells in a role's colour, which deepens over `span`. With no `digits`, only shade.

    Numbers with no `span` all get one pale shade. With a colour for `below_zero`, the middle of the
    span is white.
    """
    values = np.atleast_2d(np.asarray(values, float))
    numbers = {} if digits is None else {at: shown(v, digits) for at, v in np.ndenumerate(values)}
    depths = np.full(values.shape, 0.2) if numbers and not span else _depths(values, span)
    across, down = max([cell[0], *(width_of(n) + 10 for n in numbers.values())]), cell[1]
    longest = max(map(width_of, columns), default=0)
    upright = longest + 4 <= across
    left = max((width_of(name) + 8 for name in rows), default=0)
    top = (LINE + 3 if upright else longest + 8) if columns else 0
    width, height = values.shape[1] * across, len(values) * down
    depths = np.where(values == -np.inf, 0, depths)
    ends = [below_zero, "white", colour] if below_zero else ["white", colour]
    shades = LinearSegmentedColormap.from_list("role", ends, N=64)

    def paint(page: Page, x: float, y: float) -> None:
        x, y = x + left, y + top
        xs = [x + across * j for j in range(values.shape[1] + 1)]
        ys = [y + down * i for i in range(len(values) + 1)]
        lines = {"edgecolors": "white", "linewidth": 1} if min(across, down) > 10 else {}
        page.pcolormesh(xs, ys, depths, cmap=shades, vmin=0, vmax=1, **lines)  # type: ignore[arg-type]
        page.add_artist(Rectangle((x, y), width, height, fill=False, ec=colour, lw=1.1, zorder=2))
        for (i, j), number in numbers.items():
            ink = "white" if depths[i, j] > 0.7 else INK
            page.text(xs[j] + across / 2, ys[i] + down / 2 + 6.4, number, ha="center", color=ink)
        for i, j in marked:
            corner = xs[j], ys[i]
            page.add_artist(Rectangle(corner, across, down, fill=False, ec=INK, lw=2.4, zorder=2))
        for i, name in enumerate(rows):
            page.text(x - 8, ys[i] + down / 2 + 6.4, legible(name), ha="right")
        turned: dict[str, Any] = {} if upright else {"rotation": 90, "va": "bottom"}
        for j, name in enumerate(columns):
            page.text(xs[j] + across / 2, y - 7, legible(name), ha="center", **turned)

    body = Box(left + width, top + height, paint)
    if not title:
        return body
    heading = label(title) if isinstance(title, str) else title
    indent = left if heading.width <= width else 0
    return column(row(Box(indent), heading, gap=0), body, gap=5)


def _depths(values: np.ndarray, span: tuple[float, float] | None) -> np.ndarray:
    low, high = span or span_of(values)
    return np.clip((values - low) / ((high - low) or 1), 0, 1)


def span_of(values: Any) -> tuple[float, float]:
    """Return the range of all but the outliers, which would leave the other cells one shade."""
    low, high = np.quantile(values, [0.02, 0.98])
    return float(low), float(high)


def vector(values: Any, *arguments: Any, **options: Any) -> Box:
    return matrix(np.asarray(values)[:, None], *arguments, **options)


def strip(values: Any, colour: str, width: float = 120, height: float = 20, **options: Any) -> Box:
    """Draw a long vector as shades, from its lowest number in white to its highest."""
    return matrix(values, colour, digits=None, cell=(width / len(values), height), **options)


def signed(values: Any, colour: str, cell: tuple[float, float], most: float | None = None) -> Box:
    """Draw numbers as shades: 0 in white, those above it in the colour, and those below in grey."""
    most = most or float(np.quantile(np.abs(values), 0.95)) or 1
    return matrix(values, colour, digits=None, span=(-most, most), cell=cell, below_zero=FAINT)


def block(rows: int, columns: int, colour: str, title: str | Box = "", side: float = 22) -> Box:
    """Draw a matrix of which only the shape matters."""
    values = np.full((rows, columns), 0.35)
    return matrix(values, colour, title, digits=None, span=(0, 1), cell=(side, side))


def sign(tex: str) -> Box:
    return formula(tex, size=26)


def arrow(meaning: str) -> Box:
    above = aside(meaning)
    return column(above, formula(r"\longrightarrow", FAINT, 24), Box(0, above.height), gap=0)


def chip(token: str, colour: str = TOKEN, width: float = 0) -> Box:
    return framed(label(token), colour, width, pad=6)


def chips(tokens: Sequence[str], width: float = 700, new: str | None = None) -> Box:
    """Draw tokens in lines, with the `new` one standing out."""
    boxes = []
    for token in tokens:
        colour, fill = (MARK, 0.25) if token == new else (TOKEN, 0.2)
        boxes.append(framed(label(token), colour, pad=3, fill=fill))
    return flow(boxes, width, gap=2)


def part(name: str | Box, colour: str, detail: str = "", width: float = 0) -> Box:
    """Draw a layer in a diagram."""
    lines = [label(name) if isinstance(name, str) else name]
    if detail:
        lines.append(aside(detail))
    return framed(column(*lines, gap=0), colour, width, pad=7)


def bar(share: float, colour: str = ATTENTION, length: float = 120, height: float = SIZE) -> Box:
    def paint(page: Page, x: float, y: float) -> None:
        page.add_artist(Rectangle((x, y), length, height, fc=tint(PLAIN, 0.12), lw=0))
        page.add_artist(Rectangle((x, y), share * length, height, fc=colour, lw=0))

    return Box(length, height, paint)


def upright_bar(
    share: float, colour: str = ATTENTION, height: float = 60, width: float = 36
) -> Box:
    def paint(page: Page, x: float, y: float) -> None:
        page.add_artist(Rectangle((x, y), width, height, fc=tint(PLAIN, 0.12), lw=0))
        page.add_artist(Rectangle((x, y + height), width, -share * height, fc=colour, lw=0))

    return Box(width, height, paint)


def plus(side: float = 26) -> Box:
    """Draw the circled plus at which an update joins a residual stream."""

    def paint(page: Page, x: float, y: float) -> None:
        middle = x + side / 2, y + side / 2
        page.add_artist(Circle(middle, side / 2, fc="white", ec=INK, lw=1.8, zorder=2))
        page.plot([x + 5, x + side - 5], [middle[1]] * 2, color=INK, lw=1.8)
        page.plot([middle[0]] * 2, [y + 5, y + side - 5], color=INK, lw=1.8)

    return Box(side, side, paint)


def table(
    header: Sequence[str],
    lines: Sequence[Line],
    align: float = END,
    gaps: tuple[float, float] = (22, 8),
) -> Box:
    """Draw a table whose first column holds names. `align` places the others."""
    cells = [[label(name, bold=True) for name in header]]
    cells += [[label(own) if isinstance(own, str) else own for own in line] for line in lines]
    body = grid(cells, gaps, across=[START] + [align] * len(header))
    rule = max(box.height for box in cells[0]) + gaps[1] / 2

    def paint(page: Page, x: float, y: float) -> None:
        body.place(page, x, y)
        page.plot([x, x + body.width], [y + rule] * 2, color=PLAIN, lw=1)

    return Box(body.width, body.height, paint)
