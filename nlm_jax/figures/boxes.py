"""Layout by measuring: boxes in rows and columns, so that any text fits and nothing overlaps.

Sizes are in points, and y runs down the page.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from nlm_jax.report.style import GREY, INK, families, legible, tint

START, CENTRE, END = 0.0, 0.5, 1.0
LEADING = 1.35


@dataclass(eq=False)
class Box:
    width: float
    height: float
    paint: Callable[[Axes, float, float], object] = lambda page, x, y: None
    corner: tuple[float, float] = (0, 0)  # where it was last placed

    def place(self, page: Axes, x: float, y: float) -> None:
        self.corner = x, y
        self.paint(page, x, y)

    def port(self, side: str) -> tuple[float, float]:
        """The middle of its left, right, top or bottom, by that word's first letter."""
        across, down = {"l": (0, 0.5), "r": (1, 0.5), "t": (0.5, 0), "b": (0.5, 1)}[side]
        return self.corner[0] + across * self.width, self.corner[1] + down * self.height


@functools.lru_cache(4096)
def width_of(line: str, size: float = 12, bold: bool = False) -> float:
    font = FontProperties(family=families(), size=size, weight="bold" if bold else "normal")
    return float(text_to_path.get_text_width_height_descent(legible(line), font, False)[0])


def label(words: str, size: float = 12, colour: str = INK, bold: bool = False) -> Box:
    if "\n" in words:
        return column(*(label(line, size, colour, bold) for line in words.split("\n")), gap=0)
    weight = "bold" if bold else "normal"

    def paint(page: Axes, x: float, y: float) -> None:
        page.text(x, y + size, legible(words), size=size, color=colour, weight=weight)

    return Box(width_of(words, size, bold), LEADING * size, paint)


def aside(words: str) -> Box:
    return label(words, 11, GREY)


def paragraph(words: str, width: float, size: float, colour: str = INK, bold: bool = False) -> Box:
    lines = [""]
    for word in words.split():
        if lines[-1] and width_of(f"{lines[-1]} {word}", size, bold) > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip()
    return column(*(label(line, size, colour, bold) for line in lines), gap=0, align=START)


def grid(
    cells: Sequence[Sequence[Box]],
    gaps: tuple[float, float] = (14, 10),
    across: float | Sequence[float] = CENTRE,
    down: float = CENTRE,
) -> Box:
    """`across` and `down` place a box in its cell. The first may differ for each column."""
    count = max(map(len, cells), default=0)
    widths = [max(row[n].width for row in cells if n < len(row)) for n in range(count)]
    heights = [max((box.height for box in row), default=0) for row in cells]
    shares = across if isinstance(across, Sequence) else [across] * count

    def paint(page: Axes, left: float, y: float) -> None:
        for row, height in zip(cells, heights, strict=True):
            x = left
            for box, width, share in zip(row, widths, shares, strict=False):
                box.place(page, x + share * (width - box.width), y + down * (height - box.height))
                x += width + gaps[0]
            y += height + gaps[1]

    return Box(
        sum(widths) + gaps[0] * (count - 1), sum(heights) + gaps[1] * (len(cells) - 1), paint
    )


def row(*boxes: Box, gap: float = 14, align: float = CENTRE) -> Box:
    return grid([boxes], (gap, 0), down=align)


def column(*boxes: Box, gap: float = 10, align: float = CENTRE) -> Box:
    return grid([[box] for box in boxes], (0, gap), across=align)


def flow(boxes: Iterable[Box], width: float, gap: float = 3) -> Box:
    """Left to right, and on to a new line at that width."""
    lines: list[list[Box]] = [[]]
    for box in boxes:
        if lines[-1] and sum(each.width + gap for each in lines[-1]) + box.width > width:
            lines.append([])
        lines[-1].append(box)
    return column(*(row(*line, gap=gap) for line in lines), gap=gap, align=START)


def titled(title: str, box: Box) -> Box:
    return column(label(title, bold=True), box, gap=5)


def framed(inner: Box, colour: str, width: float = 0, pad: float = 6, fill: float = 0.2) -> Box:
    width, height = max(width, inner.width + 2 * pad), inner.height + 1.4 * pad

    def paint(page: Axes, x: float, y: float) -> None:
        patch = FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=4")
        patch.set(facecolor=tint(colour, fill), edgecolor=colour, linewidth=0.8)
        page.add_artist(patch)
        inner.place(page, x + (width - inner.width) / 2, y + 0.7 * pad)

    return Box(width, height, paint)


@dataclass(frozen=True)
class Wire:
    """An arrow between two boxes of one figure. `sides` are where it leaves and arrives."""

    start: Box
    end: Box
    sides: str = "tb"
    colour: str = GREY
    weight: float = 1.2
    turn: float | None = None  # with right angles, this far to the right of where it leaves

    def paint(self, page: Axes) -> None:
        points = [self.start.port(self.sides[0]), self.end.port(self.sides[1])]
        if self.turn is not None:
            points[1:1] = [(points[0][0] + self.turn, y) for _, y in points]
        patch = FancyArrowPatch(path=Path(points), arrowstyle="->", mutation_scale=10)
        patch.set(color=self.colour, linewidth=self.weight, zorder=1.5)
        page.add_artist(patch)


def wired(inner: Box, wires: Iterable[Wire]) -> Box:
    kept = list(wires)

    def paint(page: Axes, x: float, y: float) -> None:
        inner.place(page, x, y)
        for wire in kept:
            wire.paint(page)

    return Box(inner.width, inner.height, paint)


def chart(plot: Callable[[Axes], object], width: float = 380, height: float = 240) -> Box:
    """Ordinary axes of that size, with the room that their labels turn out to need."""
    trial = Figure((width / 72, height / 72), dpi=72).add_axes((0, 0, 1, 1))
    plot(trial)
    used = trial.get_tightbbox()
    assert used is not None

    def paint(page: Axes, x: float, y: float) -> None:
        figure = page.figure.figure
        across, down = figure.get_size_inches() * 72
        left, bottom = (x - used.x0) / across, 1 - (y + used.y1) / down
        plot(figure.add_axes((left, bottom, width / across, height / down)))

    return Box(used.width, used.height, paint)
