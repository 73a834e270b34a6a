"""Boxes of words and of mathematics."""

import functools

from matplotlib.font_manager import FontProperties
from matplotlib.patheffects import Normal
from matplotlib.textpath import text_to_path

from nlm_jax.figures.boxes import CENTRE, START, Box, Page, column, row
from nlm_jax.figures.roles import FAINT
from nlm_jax.report.style import INK, families, legible

SIZE = 18  # points, the least that can be read from the back of a room
LEADING = 1.22
BASELINE = 0.95  # below the top of a line, in sizes


@functools.lru_cache(4096)
def width_of(line: str, size: float = SIZE, bold: bool = False) -> float:
    font = FontProperties(family=families(), size=size, weight="bold" if bold else "normal")
    return float(text_to_path.get_text_width_height_descent(legible(line), font, False)[0])


def label(words: str, colour: str = INK, bold: bool = False, size: float = SIZE) -> Box:
    if "\n" in words:
        return column(*(label(line, colour, bold, size) for line in words.split("\n")), gap=0)
    weight = "bold" if bold else "normal"

    def paint(page: Page, x: float, y: float) -> None:
        page.text(x, y + BASELINE * size, legible(words), size=size, color=colour, weight=weight)

    return Box(width_of(words, size, bold), LEADING * size, paint)


def aside(words: str) -> Box:
    return label(words, FAINT)


def formula(tex: str, colour: str = INK, size: float = 20) -> Box:
    """Draw TeX, never a user's text, as outlines, since few readers have its fonts."""
    tex = f"${tex}$"
    font = FontProperties(size=size)
    width, height, descent = text_to_path.get_text_width_height_descent(tex, font, True)
    # As much room above the letters as below, so that it lines up with the words beside it.
    half = max(LEADING * size / 2, height - descent - 0.34 * size, descent + 0.34 * size)

    def paint(page: Page, x: float, y: float) -> None:
        text = page.text(x, y + half + 0.34 * size, tex, size=size, color=colour, parse_math=True)
        text.set_path_effects([Normal()])

    return Box(width, 2 * half, paint)


def named(words: str, tex: str, colour: str = INK) -> Box:
    """Draw a name beside its symbol."""
    return row(label(words, colour), formula(tex, colour), gap=7)


def paragraph(
    words: str, width: float, colour: str = INK, bold: bool = False, size: float = SIZE
) -> Box:
    lines = [""]
    for word in words.split():
        if lines[-1] and width_of(f"{lines[-1]} {word}", size, bold) > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip()
    return column(*(label(line, colour, bold, size) for line in lines), gap=0, align=START)


def titled(title: str | Box, box: Box, align: float = CENTRE) -> Box:
    heading = label(title, bold=True) if isinstance(title, str) else title
    return column(heading, box, gap=6, align=align)


def shown(number: float, digits: int = 2) -> str:
    written = f"{round(float(number), digits) + 0.0:.{digits}f}"
    return written.replace("-inf", "-∞").replace("-", "\N{MINUS SIGN}")
