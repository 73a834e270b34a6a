"""Colours and fonts that look the same on every machine."""

import functools
import unicodedata
from pathlib import Path

from matplotlib import font_manager
from matplotlib.colors import LinearSegmentedColormap, to_hex, to_rgb

# From Okabe and Ito's colour-blind palette.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
YELLOW, SKY, GREY, INK = "#E69F00", "#56B4E9", "#777777", "#1C1C1C"
COLOURS = (BLUE, ORANGE, GREEN, PINK, YELLOW, SKY, "#000000")
SHADES = LinearSegmentedColormap.from_list("signed", [ORANGE, "white", BLUE], N=255)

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
