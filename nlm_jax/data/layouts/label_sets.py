"""Several labels for one text: a list in a cell, or labels with a stated separator between."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from nlm_jax.data.formats.table import Row, Table
from nlm_jax.data.formats.text import tidy
from nlm_jax.data.formats.values import label_key, parse_list, parse_number
from nlm_jax.data.layouts.columns import stated_column

Labels = tuple[str, ...]
LISTED = "data.label_columns"
OF_LABEL_STUDIO = re.compile(r'\{"choices": ?\[(.*)\]\}')
GRADES = (
    "look like a grade for each aspect, or like soft labels, and not like sets of classes.\n"
    "Give each aspect a column and a model of its own, or list the names of each text's classes."
)
OTHER_LIST = re.compile(r"\((.*,.*|)\)|\{('.*')\}|([01](?:[, ]+[01]){2,})")


def holds_lists(cells: Sequence[str]) -> bool:
    lists = sum(_listed(cell) is not None for cell in cells)
    return lists > len(cells) / 2 or any(map(OF_LABEL_STUDIO.fullmatch, cells))


def _listed(cell: str) -> list[Any] | None:
    """Parse a list of labels. A tuple or a set counts as one, and so does a bare run of flags."""
    found = OF_LABEL_STUDIO.fullmatch(cell) or OTHER_LIST.fullmatch(cell)
    return parse_list(f"[{''.join(found.groups(''))}]" if found else cell)


def _label_set(cell: str, separator: str | None) -> Labels | None:
    """Return a cell's labels, or None if it lists no names. Only a separator allows a blank."""
    items = _listed(cell)
    if items is None:
        if not separator and cell[:1] in ("", "["):
            return None
        items = cell.split(separator) if separator else [cell]
    if not all(isinstance(item, str | bool) for item in items):
        return None
    return tuple(filter(None, (tidy(str(item)) for item in items)))


def label_sets(cells: list[str], separator: str | None, notes: list[str]) -> list[Labels | None]:
    """Parse each cell's labels. Where most are like [0, 1, 0], a class is its place's number."""
    sets = [_label_set(cell, separator) for cell in cells]
    notes.append("a text may have several labels, or none")
    counts = Counter(len(labels) for labels in sets if labels and are_flags(labels))
    classes, rows = max(counts.items(), key=lambda item: item[1], default=(0, 0))
    if classes < 2 or rows <= len(sets) / 2:
        return sets
    notes.append("each list has a 0 or 1 for every class, and these are numbered from 0")
    return [flagged(s) if s and len(s) == classes and are_flags(s) else None for s in sets]


def are_grades(lists: Sequence[Sequence[str]]) -> bool:
    """Tell whether each place in a list means something, as with a grade for each aspect.

    Such lists are all as long, and hold fractions or repeats, which a set of classes does not.
    """
    if len({len(items) for items in lists}) != 1 or all(are_flags((*items,)) for items in lists):
        return False
    has_fractions = any(not (parse_number(item) or 0.0).is_integer() for item in chain(*lists))
    return has_fractions or sum(len({*items}) < len(items) for items in lists) > len(lists) / 10


def are_flags(labels: Labels) -> bool:
    return {label_key(label) for label in labels} <= {"0", "1", "false", "true"}


def flagged(flags: Labels) -> Labels:
    return tuple(str(at) for at, flag in enumerate(flags) if label_key(flag) in ("1", "true"))


def with_label_lists(table: Table, columns: Sequence[str]) -> Table:
    """Replace the columns that have a 0 or 1 for a class with one last column, LISTED."""
    flags = [stated_column(table, name, "--set data.label_columns") for name in columns]
    kept = [index for index in range(len(table.columns)) if index not in flags]

    def listed(row: Row) -> Row:
        if not are_flags(values := tuple(row.cells[index] for index in flags)):
            return row._replace(problem="a class's cell is not 0 or 1")
        labels = json.dumps([table.columns[flags[int(at)]] for at in flagged(values)])
        return row._replace(cells=(*(row.cells[index] for index in kept), labels))

    return table.mapped(listed, (*(table.columns[index] for index in kept), LISTED))


def separator_in(labels: set[str]) -> str | None:
    """Return a mark that joins other labels of the file into one, if there is such a mark."""
    joined = (re.split(r" *([|;,]) *", label) for label in sorted(labels))
    return next((parts[1] for parts in joined if parts[1:] and {*parts[::2]} <= labels), None)
