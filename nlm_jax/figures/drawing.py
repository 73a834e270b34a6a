"""A figure on a slide or a handout, and the files that it is saved as."""

import functools
import io
import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.patheffects import Normal
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from nlm_jax import console
from nlm_jax.figures.boxes import START, Box, Page, column, overlay
from nlm_jax.figures.roles import FAINT
from nlm_jax.figures.text import SIZE, label, paragraph
from nlm_jax.files import atomically, read_json, to_json, write_json
from nlm_jax.report import style

UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
# Verdana has nearly the widths of DejaVu Sans, and comes with Windows and macOS.
READERS_FONTS = b"font-family: 'DejaVu Sans', Verdana, sans-serif"
WIDTH, HEIGHT = 960, 540  # points, as PowerPoint's and Keynote's 16:9
MARGIN = 24
TITLE_SIZE = 26
NOTE_SIZE = 16
ORIGIN_SIZE = 14  # of the line at a slide's foot, which stands in the margin
LARGEST_SCALE = 4 / 3  # Labels stay smaller than the title.
ROOM = WIDTH - 2 * MARGIN


@dataclass(frozen=True)
class Drawing:
    """A drawing is one of the lectures' figures. A notebook displays it.

    `numbers` are those drawn, `note` gives the method, and `figure` is Matplotlib's. `frames` are
    the steps in which it builds up, if it has any. `origin` says whose numbers they are.
    """

    name: str
    title: str
    note: str = field(repr=False)
    numbers: dict[str, Any] = field(repr=False)
    figure: Figure = field(repr=False)
    frames: tuple["Drawing", ...] = field(default=(), repr=False)
    origin: str = field(default="", repr=False)

    def save(self, folder: str | Path) -> None:
        """Write NAME.svg, NAME.png, NAME.pdf and NAME.json, and frames as NAME-1.svg and so on."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        self._remove_later_frames(folder)
        for drawing in (self, *self.frames):
            for kind in UNDATED:
                with atomically(folder / f"{drawing.name}.{kind}") as draft:
                    draft.write_bytes(drawing.as_bytes(kind))
        about = {"title": self.title, "note": self.note, "frames": [f.title for f in self.frames]}
        write_json(folder / f"{self.name}.json", about | {"numbers": self.numbers})

    def _remove_later_frames(self, folder: Path) -> None:
        """Remove the surplus frames of an earlier, longer drawing, which would pass for ours."""
        if not (folder / f"{self.name}-{len(self.frames) + 1}.svg").exists():
            return
        earlier = read_json(path) if (path := folder / f"{self.name}.json").exists() else {}
        for number in range(len(self.frames), len(earlier.get("frames", ()))):
            for kind in UNDATED:
                (folder / f"{self.name}-{number + 1}.{kind}").unlink(missing_ok=True)

    def as_bytes(self, kind: str, dpi: int = 144) -> bytes:
        """Return the contents of a "png", "svg" or "pdf" file."""
        buffer = io.BytesIO()
        for text in self.figure.findobj(Text):
            if not all(map(_is_in_dejavu, text.get_text())):  # Its reader may have no font for it.
                text.set_path_effects([Normal()])
        with styled():
            self.figure.savefig(buffer, format=kind, dpi=dpi, metadata=UNDATED[kind])
        if kind != "svg":
            return buffer.getvalue()
        return re.sub(
            rb"font-family: 'DejaVu Sans', 'nlm_jax[^;\"]*", READERS_FONTS, buffer.getvalue()
        )

    def _repr_png_(self) -> bytes:
        return self.as_bytes("png", dpi=72)


@functools.cache
def _is_in_dejavu(character: str) -> bool:
    return character.isspace() or bool(
        get_font(findfont("DejaVu Sans")).get_char_index(ord(character))
    )


def styled() -> AbstractContextManager[None]:
    """Return a context with the figures' style, which leaves the user's own settings alone."""
    settings: dict[Any, Any] = {
        "font.family": style.families(),
        "font.size": SIZE,
        "text.color": style.INK,
        "text.parse_math": False,  # a $ in a text is a $
        "text.hinting": "no_hinting",  # which would make the PNG's text wider than was measured
        "axes.prop_cycle": cycler(color=style.COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": SIZE,
        "axes.labelpad": 8,
        "legend.frameon": False,
        "lines.linewidth": 3,
        "lines.markersize": 9,
        "mathtext.fontset": "stixsans",
        "svg.fonttype": "none",  # Words stay text, which can be edited.
        "svg.hashsalt": "nlm",
    }
    return matplotlib.style.context(["default", settings])


class Sheet(NamedTuple):
    """A sheet is what a figure's function returns."""

    title: str  # its point
    body: Box
    numbers: dict[str, Any]
    note: str  # how to read it, and where the numbers are from
    steps: Sequence[str] = ()  # the title of each frame; the figure itself is the frame after them
    origin: str = ""  # whether its numbers are made up, a toy's or a real model's, for the audience


def from_frame(first: int, box: Box, last: float = float("inf")) -> Box:
    """Show a box from frame `first` to `last`. It keeps its room in the rest, so nothing moves."""

    def paint(page: Page, x: float, y: float) -> None:
        if first <= page.frame <= last:
            box.place(page, x, y)

    return Box(box.width, box.height, paint)


def slide(name: str, sheet: Sheet, title: str | None, has_words: bool = True) -> Drawing:
    """Draw a slide whose body is as large as fits, and at the same place in every frame.

    Without `has_words`, the places of the title and the origin are left for a deck to fill.
    """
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
        if has_words:
            _heading(titles[number - 1], scale).place(page, MARGIN / scale, MARGIN / scale)
            origin = label(sheet.origin, FAINT, size=ORIGIN_SIZE / scale)
            origin.place(page, MARGIN / scale, (HEIGHT - MARGIN + 1) / scale)
        return _scaled(page, scale)

    numbers = json.loads(to_json(sheet.numbers))
    frames = tuple(
        Drawing(f"{name}-{number}", own, sheet.note, numbers, frame(number), (), sheet.origin)
        for number, own in enumerate(titles[:-1], start=1)
    )
    return Drawing(name, titles[-1], sheet.note, numbers, frame(len(titles)), frames, sheet.origin)


def handout(name: str, sheet: Sheet, title: str | None) -> Drawing:
    """Draw a page that is as large as the whole figure and its note."""
    title = sheet.title if title is None else title
    width = max(sheet.body.width, ROOM)
    parts = overlay(sheet.body, Box(width)), paragraph(sheet.note, width, FAINT, size=NOTE_SIZE)
    heading = [_heading(title)] if title else []
    whole = column(*heading, *parts, gap=22, align=START)
    page = _page(whole.width + 2 * MARGIN, whole.height + 2 * MARGIN, len(sheet.steps) + 1)
    whole.place(page, MARGIN, MARGIN)
    numbers = json.loads(to_json(sheet.numbers))
    return Drawing(name, title, sheet.note, numbers, page.figure.figure, (), sheet.origin)


def printed(
    name: str, title: str, body: Box, paper: tuple[float, float], margin: float, scale: float
) -> Drawing:
    """Draw a box at the top of a sheet of paper, at this scale or at a smaller one that fits."""
    scale = min(scale, (paper[0] - 2 * margin) / body.width, (paper[1] - 2 * margin) / body.height)
    page = _page(paper[0] / scale, paper[1] / scale, 1)
    body.place(page, margin / scale, margin / scale)
    return Drawing(name, title, "", {}, _scaled(page, scale))


def _scaled(page: Page, scale: float) -> Figure:
    figure = page.figure.figure
    figure.set_size_inches(*(scale * figure.get_size_inches()))
    for text in set(figure.findobj(Text)):
        text.set_fontsize(scale * float(text.get_fontsize()))
    return figure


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
