"""A figure on its page, and the files that it is saved as."""

import io
import json
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from nlm_jax.figures.boxes import START, Box, column, paragraph
from nlm_jax.files import atomically, to_json, write_json
from nlm_jax.report import style

MARGIN, NARROWEST = 16, 540  # points
UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


class Sheet(NamedTuple):
    """What a figure's function returns."""

    title: str  # its point
    body: Box
    numbers: dict[str, Any]
    note: str  # how to read it, and where the numbers are from


@dataclass(frozen=True)
class Drawing:
    """`numbers` are those drawn, and `figure` is Matplotlib's. A notebook displays it."""

    name: str
    title: str
    note: str = field(repr=False)
    numbers: dict[str, Any] = field(repr=False)
    figure: Figure = field(repr=False)

    def save(self, folder: str | Path) -> None:
        """As NAME.svg, NAME.png, NAME.pdf and NAME.json."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for kind in UNDATED:
            with atomically(Path(folder, f"{self.name}.{kind}")) as draft:
                draft.write_bytes(self._as(kind))
        about = {"title": self.title, "note": self.note, "numbers": self.numbers}
        write_json(Path(folder, f"{self.name}.json"), about)

    def _as(self, kind: str, dpi: int = 144) -> bytes:
        buffer = io.BytesIO()
        with styled():
            self.figure.savefig(buffer, format=kind, dpi=dpi, metadata=UNDATED[kind])
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self._as("png", dpi=96)


def styled() -> AbstractContextManager[None]:
    """Whatever the user's own Matplotlib settings are, and leaving them as they are."""
    return matplotlib.style.context(["default", style.settings()])


def on_a_page(name: str, sheet: Sheet) -> Drawing:
    width = max(sheet.body.width, NARROWEST)
    whole = column(
        paragraph(sheet.title, width, 17, bold=True),
        column(sheet.body, Box(width, 0), gap=0),
        paragraph(sheet.note, width, 11, "#555555"),
        gap=16,
        align=START,
    )
    across, down = whole.width + 2 * MARGIN, whole.height + 2 * MARGIN
    page = (figure := Figure((across / 72, down / 72))).add_axes((0, 0, 1, 1))
    page.set(xlim=(0, across), ylim=(down, 0))
    page.set_axis_off()
    whole.place(page, MARGIN, MARGIN)
    return Drawing(name, sheet.title, sheet.note, json.loads(to_json(sheet.numbers)), figure)
