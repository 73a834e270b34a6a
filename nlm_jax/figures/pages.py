"""Putting a figure on a slide, or on a handout with its note."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.text import Text

from nlm_jax import console
from nlm_jax.figures.boxes import START, Box, Page, column, overlay
from nlm_jax.figures.drawing import Drawing
from nlm_jax.figures.roles import FAINT
from nlm_jax.figures.text import SIZE, paragraph
from nlm_jax.files import to_json

WIDTH, HEIGHT = 960, 540  # points, as PowerPoint's and Keynote's 16:9
MARGIN = 24
TITLE_SIZE = 26
NOTE_SIZE = 16
LARGEST_SCALE = 4 / 3  # Labels stay smaller than the title.
ROOM = WIDTH - 2 * MARGIN


class Sheet(NamedTuple):
    """A sheet is what a figure's function returns."""

    title: str  # its point
    body: Box
    numbers: dict[str, Any]
    note: str  # how to read it, and where the numbers are from
    steps: Sequence[str] = ()  # the title of each frame; the figure itself is the frame after them


def slide(name: str, sheet: Sheet, title: str | None) -> Drawing:
    """Draw a slide whose body is as large as fits, and at the same place in every frame."""
    titles = [own if title is None else title for own in (*sheet.steps, sheet.title)]
    top = MARGIN + (max(_heading(own).height for own in titles) + 18) if any(titles) else MARGIN
    body = sheet.body
    below = HEIGHT - MARGIN - top
    scale = min(ROOM / body.width, below / body.height, LARGEST_SCALE)
    if scale < 1:
        console.warn(
            f"To fit on a slide, the labels of {name} are {SIZE * scale:.1f} points, under the "
            f"usual {SIZE}.\nGive it less to show, or use --style handout."
        )

    def frame(number: int) -> Figure:
        page = _page(WIDTH / scale, HEIGHT / scale, number)
        x, y = (WIDTH / scale - body.width) / 2, ((2 * top + below) / scale - body.height) / 2
        body.place(page, x, y)
        _heading(titles[number - 1], scale).place(page, MARGIN / scale, MARGIN / scale)
        (figure := page.figure.figure).set_size_inches(WIDTH / 72, HEIGHT / 72)
        for text in set(figure.findobj(Text)):
            text.set_fontsize(scale * float(text.get_fontsize()))
        return figure

    numbers = json.loads(to_json(sheet.numbers))
    frames = tuple(
        Drawing(f"{name}-{number}", own, sheet.note, numbers, frame(number))
        for number, own in enumerate(titles[:-1], start=1)
    )
    return Drawing(name, titles[-1], sheet.note, numbers, frame(len(titles)), frames)


def handout(name: str, sheet: Sheet, title: str | None) -> Drawing:
    """Draw a page that is as large as the whole figure and its note."""
    title = sheet.title if title is None else title
    width = max(sheet.body.width, ROOM)
    parts = overlay(sheet.body, Box(width)), paragraph(sheet.note, width, FAINT, size=NOTE_SIZE)
    heading = [_heading(title)] if title else []
    whole = column(*heading, *parts, gap=22, align=START)
    page = _page(whole.width + 2 * MARGIN, whole.height + 2 * MARGIN, len(sheet.steps) + 1)
    whole.place(page, MARGIN, MARGIN)
    return Drawing(name, title, sheet.note, json.loads(to_json(sheet.numbers)), page.figure.figure)


def _heading(title: str, scale: float = 1) -> Box:
    return paragraph(title, ROOM / scale, bold=True, size=TITLE_SIZE / scale)


def _page(width: float, height: float, frame: int) -> Page:
    figure = Figure((width / 72, height / 72))
    figure.add_axes(page := Page(figure, (0, 0, 1, 1)))
    page.frame = frame
    page.set(xlim=(0, width), ylim=(height, 0))
    page.set_axis_off()
    return page


STYLES = {"slide": slide, "handout": handout}
