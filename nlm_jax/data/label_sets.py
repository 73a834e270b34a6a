"""Several labels for one text: a list in a cell, or labels with a stated separator between."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Sequence

from nlm_jax.data.columns import stated_column
from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import tidy
from nlm_jax.data.values import label_key, parse_list

LISTED = "data.label_columns"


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


def flag_count(sets: Sequence[tuple[str, ...] | None]) -> int | None:
    """The number of classes, if most lists are rows such as [0, 1, 0], with a place for each."""
    counts = Counter(len(labels) for labels in sets if labels and are_flags(labels))
    classes, rows = max(counts.items(), key=lambda item: item[1], default=(0, 0))
    return classes if classes > 1 and rows > len(sets) / 2 else None


def are_flags(labels: tuple[str, ...]) -> bool:
    return {label_key(label) for label in labels} <= {"0", "1", "false", "true"}


def flagged(flags: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(str(at) for at, flag in enumerate(flags) if label_key(flag) in ("1", "true"))


def with_label_lists(table: Table, columns: Sequence[str]) -> Table:
    """The table with a last column, LISTED, in place of those that have a 0 or 1 for a class."""
    flags = [stated_column(table, name, "--set data.label_columns") for name in columns]
    kept = [index for index in range(len(table.columns)) if index not in flags]

    def listed(row: Row) -> Row:
        if row.problem or not are_flags(own := tuple(row.cells[index] for index in flags)):
            return row._replace(problem=row.problem or "a class's cell is not 0 or 1")
        labels = json.dumps([table.columns[flags[int(at)]] for at in flagged(own)])
        return row._replace(cells=(*(row.cells[index] for index in kept), labels))

    names = (*(table.columns[index] for index in kept), LISTED)
    return dataclasses.replace(table, columns=names, rows=list(map(listed, table.rows)))


def likely_separator(labels: set[str]) -> str | None:
    """A mark that joins other labels of the file into one, if there is such a mark."""
    joined = (re.split(r" *([|;,]) *", label) for label in sorted(labels))
    return next((parts[1] for parts in joined if parts[1:] and {*parts[::2]} <= labels), None)
