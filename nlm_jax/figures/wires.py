"""Arrows between boxes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

from nlm_jax.figures.boxes import Box, Page, column, row
from nlm_jax.figures.roles import FAINT


@dataclass(frozen=True)
class Wire:
    """A wire leaves and arrives at `sides`, and is drawn in the frames that show both its ends."""

    start: Box
    end: Box
    sides: str = "tb"
    colour: str = FAINT
    weight: float = 1.5
    turn: float | None = None  # It has right angles, this far right of or below its start.
    arch: float = 0  # It is a curve, which rises this far.
    head: bool = True
    behind: bool = False  # It passes behind the boxes in its way.
    elbow: bool = False  # It has one right angle, between sides that are not opposite.

    def paint(self, page: Page) -> None:
        if not self.start.page is self.end.page is page:
            return
        (x0, y0), (x1, y1) = self.start.port(self.sides[0]), self.end.port(self.sides[1])
        points, codes = [(x0, y0), (x1, y1)], None
        if self.arch:
            loop = self.arch if self.start is self.end else 0
            points[1:1] = [(x, y0 - self.arch * 4 / 3) for x in (x0 - loop, x1 + loop)]
            codes = [Path.MOVETO, *[Path.CURVE4] * 3]
        elif self.elbow:
            points.insert(1, (x1, y0) if self.sides[0] in "lr" else (x0, y1))
        elif self.turn is not None and self.sides[0] in "lr":
            points[1:1] = [(x0 + self.turn, y) for y in (y0, y1)]
        elif self.turn is not None:
            points[1:1] = [(x, y0 + self.turn) for x in (x0, x1)]
        distinct = points if codes else list(dict.fromkeys(points))  # A head needs a direction.
        style = "->" if self.head else "-"
        patch = FancyArrowPatch(path=Path(distinct, codes), arrowstyle=style, mutation_scale=14)
        patch.set(color=self.colour, linewidth=self.weight, zorder=0.5 if self.behind else 1.5)
        page.add_artist(patch)


def wired(inner: Box, wires: Iterable[Wire]) -> Box:
    kept = list(wires)

    def paint(page: Page, x: float, y: float) -> None:
        inner.place(page, x, y)
        for wire in kept:
            wire.paint(page)

    return Box(inner.width, inner.height, paint)


def upwards(*parts: Box, gap: float = 18) -> Box:
    """Stack the parts from the bottom of the page, each with a wire to the next."""
    return wired(column(*reversed(parts), gap=gap), (Wire(*ends) for ends in pairwise(parts)))


def rightwards(*parts: Box, gap: float = 26) -> Box:
    return wired(row(*parts, gap=gap), (Wire(*ends, "rl") for ends in pairwise(parts)))
