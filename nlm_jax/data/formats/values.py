"""Labels and numbers as people type them."""

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from typing import Any

# Thousands come in groups of three. The patterns are tried after spaces are removed.
NUMBER = {
    "point": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    "comma": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
SHORT_WORDS = {"no", "ok", "na", "n/a", "y", "n", "ja", "si", "sí"}
LIST_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?|True|False"""


class Literal(str):
    """This text is a number or a boolean, as JSON writes it."""

    __slots__ = ()


class Nested(str):
    """This cell holds a list as JSON, and keeps the list for `with_types`."""

    __slots__ = ("value",)
    value: Any


def with_types(value: Any) -> Any:
    """Return a cell as its file or table had it, with numbers and booleans that are not text."""
    if isinstance(value, Nested):
        return with_types(value.value)
    if isinstance(value, dict):
        return {key: with_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_types, value))
    return json.loads(value) if isinstance(value, Literal) else value


def parse_number(cell: str, decimal: str = "point") -> float | None:
    """Return the finite number that a cell holds under this decimal mark, if any."""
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


def loose_key(label: str) -> str:
    """Return a label without its letter case, spacing, final full stop and zero decimals."""
    return _plain(unicodedata.normalize("NFKC", label)).casefold()


def label_key(label: str) -> str:
    """Return what plain respellings share: `Good.` is `good`, and `1.0` is `1`.

    In a unit or a symbol, such as mW or Mb, the letter case is part of the meaning.
    """
    plain = _plain(label)
    letters = sum(map(str.isalpha, plain))
    folded = plain.casefold()
    usual_cases = plain.lower(), plain.upper(), plain.capitalize(), plain.title()
    is_word = letters > 2 and plain in usual_cases
    return folded if letters > 4 or is_word or folded in SHORT_WORDS else plain


def _plain(label: str) -> str:
    plain = _without_zero_decimals(label.translate(FULL_WIDTH).strip())
    return " ".join((plain.rstrip(".") or plain).split())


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
    """Sort the distinct labels: numbers by size, then words by alphabet."""

    def order(label: str) -> tuple[float, str, str]:
        number = parse_number(label)
        return math.inf if number is None else number, loose_key(label), label

    return sorted(set(labels), key=order)


def parse_list(cell: str) -> list[Any] | None:
    """Parse a list as JSON, Python or NumPy writes one. Numbers in it become text."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        return list(json.loads(cell, parse_int=str, parse_float=str, strict=False))
    except (ValueError, RecursionError):
        pass
    # Python's own parser would join the items of NumPy's lists, which have no commas.
    if not re.fullmatch(rf"\[(?:\s*(?>{LIST_ITEM})\s*+,?)*+\]", cell):
        return None
    try:
        return [str(ast.literal_eval(item)) for item in re.findall(LIST_ITEM, cell)]
    except (ValueError, SyntaxError):
        return None


def as_written(value: Any) -> Any:
    """Return a typed value as a text file would hold it, also within lists and dicts."""
    if isinstance(value, dict):
        return {str(key): as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [as_written(item) for item in value]
    if getattr(value, "shape", None) == () and not isinstance(value, str | bytes):
        value = value[()]
    # pandas stores an empty cell as NaN, or as an NA that cannot be compared.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    if isinstance(value, bytes):
        try:
            return value.decode("utf-8")
        except UnicodeDecodeError:  # such as an image, which must not spoil the row's other cells
            return None
    if isinstance(value, bool):
        return Literal(str(value).lower())
    is_number = isinstance(value, int | float) and abs(value) != math.inf
    return Literal(value) if is_number and not isinstance(value, Enum) else str(value)
