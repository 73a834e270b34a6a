"""Labels and numbers as people type them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

# Thousands come in groups of three. The patterns are tried after spaces are removed.
NUMBER = {
    "point": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    "comma": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}


def parse_number(cell: str, decimal: str = "point") -> float | None:
    """The finite number that a cell holds under this decimal mark, if any."""
    cell = re.sub(r"(?<=\d)[\s'](?=\d{3}\b)", "", cell).replace("\N{MINUS SIGN}", "-")
    if not NUMBER[decimal].fullmatch(cell):
        return None
    thousands, mark = (",", ".") if decimal == "point" else (".", ",")
    try:
        number = float(cell.replace(thousands, "").replace(mark, "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_number(cell: str) -> bool:
    return any(parse_number(cell, decimal) is not None for decimal in NUMBER)


def label_key(label: str) -> str:
    """What spellings of one label share: `Good.` is `good` and `1.0` is `1`; `007` is not `7`."""
    plain = _without_zero_decimals(unicodedata.normalize("NFKC", label).strip())
    return " ".join((plain.rstrip(".") or plain).casefold().split())


def _without_zero_decimals(label: str) -> str:
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", label)
    return whole[1] if whole else label


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each spelling to the commonest spelling of the same label."""
    usual: dict[str, str] = {}
    return {
        label: usual.setdefault(label_key(label), _without_zero_decimals(label))
        for label, _ in Counter(labels).most_common()
    }


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """The distinct labels: numbers by size, then words by alphabet."""

    def order(label: str) -> tuple[float, str]:
        number = parse_number(label)
        return math.inf if number is None else number, label_key(label)

    return sorted(set(labels), key=order)
