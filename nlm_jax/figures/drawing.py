"""A figure, and the files that it is saved as."""

import functools
import io
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.patheffects import Normal
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from nlm_jax.figures.text import SIZE
from nlm_jax.files import atomically, read_json, write_json
from nlm_jax.report import style

UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
# Verdana has nearly the widths of DejaVu Sans, and comes with Windows and macOS.
READERS_FONTS = b"font-family: 'DejaVu Sans', Verdana, sans-serif"


@dataclass(frozen=True)
class Drawing:
    """A drawing is one of the lectures' figures. A notebook displays it.

    `numbers` are those drawn, `note` gives the method, and `figure` is Matplotlib's. `frames` are
    the steps in which it builds up, if it has any.
    """

    name: str
    title: str
    note: str = field(repr=False)
    numbers: dict[str, Any] = field(repr=False)
    figure: Figure = field(repr=False)
    frames: tuple["Drawing", ...] = field(default=(), repr=False)

    def save(self, folder: str | Path) -> None:
        """Write NAME.svg, NAME.png, NAME.pdf and NAME.json, and frames as NAME-1.svg and so on."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        self._remove_later_frames(folder)
        for drawing in (self, *self.frames):
            for kind in UNDATED:
                with atomically(folder / f"{drawing.name}.{kind}") as draft:
                    draft.write_bytes(drawing._as(kind))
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

    def _as(self, kind: str, dpi: int = 144) -> bytes:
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
        return self._as("png", dpi=72)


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
