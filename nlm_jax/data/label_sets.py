"""Several labels for one text: a list in a cell, or labels with a stated separator between."""

import re
from collections.abc import Sequence

from nlm_jax.data.text import tidy
from nlm_jax.data.values import label_key, parse_list


def holds_lists(cells: Sequence[str]) -> bool:
    return sum(parse_list(cell) is not None for cell in cells) > len(cells) / 2


def label_set(cell: str, separator: str | None) -> tuple[str, ...] | None:
    """None for a cell that is no list of names. Only beside a separator may a cell be empty."""
    items = parse_list(cell)
    if items is None:
        if not separator and cell[:1] in ("", "["):
            return None
        items = cell.split(separator) if separator else [cell]
    if not all(isinstance(item, str | bool) for item in items):
        return None
    return tuple(filter(None, (tidy(str(item)) for item in items)))


def are_flags(sets: Sequence[tuple[str, ...]]) -> bool:
    """Whether the lists are rows such as [0, 1, 0], with a place for each class."""
    values = {label_key(item) for labels in sets for item in labels}
    binary = values <= {"0", "1"} or values <= {"false", "true"}
    return binary and len(set(map(len, sets))) == 1 and len(sets[0]) > 1


def flagged(flags: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(str(at) for at, flag in enumerate(flags) if label_key(flag) in ("1", "true"))


def likely_separator(labels: set[str]) -> str | None:
    """A mark that joins other labels of the file into one, if there is such a mark."""
    joined = (re.split(r" *([|;,]) *", label) for label in sorted(labels))
    return next((parts[1] for parts in joined if parts[1:] and {*parts[::2]} <= labels), None)
