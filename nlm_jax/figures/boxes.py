"""Layout by measuring: boxes in rows and columns, so that any text fits and nothing overlaps.

Sizes are in points, and y runs down the page.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch

from nlm_jax.report.style import tint

START, CENTRE, END = 0.0, 0.5, 1.0


class Page(Axes):
    frame = 1  # of a figure that builds up, counted from 1


@dataclass(eq=False)
class Box:
    width: float = 0
    height: float = 0
    paint: Callable[[Page, float, float], object] = lambda page, x, y: None
    page: Page | None = None  # where it was last placed
    corner: tuple[float, float] = (0, 0)

    def place(self, page: Page, x: float, y: float) -> None:
        self.page = page
        self.corner = (x, y)
        self.paint(page, x, y)

    def port(self, side: str) -> tuple[float, float]:
        """Return the middle of its left, right, top or bottom, by that word's first letter."""
        across, down = {"l": (0, 0.5), "r": (1, 0.5), "t": (0.5, 0), "b": (0.5, 1)}[side]
        return self.corner[0] + across * self.width, self.corner[1] + down * self.height


def grid(
    cells: Sequence[Sequence[Box]],
    gaps: tuple[float, float] = (16, 10),
    across: float | Sequence[float] = CENTRE,
    down: float = CENTRE,
) -> Box:
    """Lay boxes out in cells, placed by `down` and `across`, which may differ for each column."""
    count = max(map(len, cells), default=0)
    widths = [max(row[n].width for row in cells if n < len(row)) for n in range(count)]
    heights = [max((box.height for box in row), default=0) for row in cells]
    shares = across if isinstance(across, Sequence) else [across] * count

    def paint(page: Page, left: float, y: float) -> None:
        for row, height in zip(cells, heights, strict=True):
            x = left
            for box, width, share in zip(row, widths, shares, strict=False):
                box.place(page, x + share * (width - box.width), y + down * (height - box.height))
                x += width + gaps[0]
            y += height + gaps[1]

    return Box(
        sum(widths) + gaps[0] * (count - 1), sum(heights) + gaps[1] * (len(cells) - 1), paint
    )


def row(*boxes: Box, gap: float = 16, align: float = CENTRE) -> Box:
    return grid([boxes], (gap, 0), down=align)


def column(*boxes: Box, gap: float = 10, align: float = CENTRE) -> Box:
    return grid([[box] for box in boxes], (0, gap), across=align)


def spaced(boxes: Iterable[Box], pitch: float, align: float = END) -> Box:
    """Stack one box every `pitch` points, to stand beside the rows of a matrix."""
    kept = list(boxes)
    width = max(box.width for box in kept)

    def paint(page: Page, x: float, y: float) -> None:
        for n, box in enumerate(kept):
            box.place(page, x + align * (width - box.width), y + (n + 0.5) * pitch - box.height / 2)

    return Box(width, pitch * len(kept), paint)


def flow(boxes: Iterable[Box], width: float, gap: float = 3) -> Box:
    """Lay boxes out from left to right, and go on to a new line at `width`."""
    lines: list[list[Box]] = [[]]
    for box in boxes:
        if lines[-1] and sum(each.width + gap for each in lines[-1]) + box.width > width:
            lines.append([])
        lines[-1].append(box)
    return column(*(row(*line, gap=gap) for line in lines), gap=gap, align=START)


def overlay(*boxes: Box) -> Box:
    """Centre the boxes on top of each other."""
    width, height = max(box.width for box in boxes), max(box.height for box in boxes)

    def paint(page: Page, x: float, y: float) -> None:
        for box in boxes:
            box.place(page, x + (width - box.width) / 2, y + (height - box.height) / 2)

    return Box(width, height, paint)


def narrowed(box: Box, width: float) -> Box:
    """Centre a box in this width, over which it may reach."""
    return Box(
        width, box.height, lambda page, x, y: box.place(page, x + (width - box.width) / 2, y)
    )


def framed(inner: Box, colour: str, width: float = 0, pad: float = 8, fill: float = 0.2) -> Box:
    width, height = max(width, inner.width + 2 * pad), inner.height + pad

    def paint(page: Page, x: float, y: float) -> None:
        patch = FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=5")
        patch.set(facecolor=tint(colour, fill), edgecolor=colour, linewidth=1.1)
        page.add_artist(patch)
        inner.place(page, x + (width - inner.width) / 2, y + pad / 2)

    return Box(width, height, paint)
