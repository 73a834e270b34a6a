"""Colours, fonts and axes that look the same on every machine."""

import functools
import io
import unicodedata
from pathlib import Path

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text

# From Okabe and Ito's colour-blind palette.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
YELLOW, SKY, GREY, INK = "#E69F00", "#56B4E9", "#777777", "#1C1C1C"
COLOURS = (BLUE, ORANGE, GREEN, PINK, YELLOW, SKY, "#000000")
SHADES = LinearSegmentedColormap.from_list("signed", ["#595959", "white", BLUE], N=255)

# For a user's text in other scripts, where the machine has them.
WIDE_FONTS = ("Noto Sans CJK", "Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS")
WIDE_FONTS_OF_WINDOWS = ("Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "Segoe UI Symbol")
VARIATION_SELECTORS = "\ufe0e\ufe0f"  # which follow an emoji, and show nothing themselves


def tint(colour: str, strength: float = 0.2) -> str:
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(colour))
    return to_hex((red, green, blue))


@functools.cache
def families() -> list[str]:
    """Return Matplotlib's font, ours and the machine's. A character takes the first that has it."""
    installed = font_manager.fontManager.ttflist
    wanted = WIDE_FONTS + WIDE_FONTS_OF_WINDOWS
    paths = sorted(map(str, Path(__file__).with_name("fonts").glob("*.?tf")))
    paths += sorted({f.fname for f in installed if f.name.startswith(wanted) and f.weight == 400})
    # Under names of our own, a subset hides no whole font, and one file serves for bold as well.
    names = {f"nlm_jax {number}": path for number, path in enumerate(paths)}
    installed += [
        font_manager.FontEntry(fname=path, name=name, weight=weight, size="scalable")
        for name, path in names.items()
        for weight in (400, 700)
    ]
    return ["DejaVu Sans", *names]


@functools.cache
def _drawable() -> set[int]:
    fonts = (
        font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families()
    )
    codes = {code for font in fonts for code in font_manager.get_font(font).get_charmap()}
    return codes - {*map(ord, VARIATION_SELECTORS)}


def legible(text: str) -> str:
    """Write a character that no font has as its code point, and not as an empty box."""
    text = unicodedata.normalize("NFC", text)
    shown = "".join(c for c in text if c not in VARIATION_SELECTORS) or text
    return "".join(c if ord(c) in _drawable() else f"<U+{ord(c):04X}>" for c in shown)


def titled_axes(title: str, x: str, y: str, size: tuple[float, float] = (5.2, 3.4)) -> Axes:
    # A bare Figure needs no display, and leaves pyplot's state to the user.
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def literal(figure: Figure) -> Figure:
    """Turn off math in the figure's texts, so that a $ in a name stays a $."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def svg(figure: Figure) -> str:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with rc_context({"svg.fonttype": "none", "font.family": "sans-serif"}):
        literal(figure).savefig(buffer, format="svg", metadata=no_metadata)
    return "<svg" + buffer.getvalue().partition("<svg")[2]
