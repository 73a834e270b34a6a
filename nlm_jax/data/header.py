"""Whether a table has a header, and on which row."""

from collections import Counter
from collections.abc import Sequence

from nlm_jax.config.run import DataConfig
from nlm_jax.data.names import KNOWN, name_key
from nlm_jax.data.table import Row
from nlm_jax.data.values import is_number, label_key

MOST_TITLE_ROWS = 20


def expected_names(config: DataConfig) -> set[str]:
    """The names that mark a header: the usual ones, and those that the user gave."""
    given = {name_key(name) for name in (*config.text, config.label or "", *config.label_columns)}
    return KNOWN | {name for name in given if name and not name.isdigit()}


def known_names(row: Row, names: set[str]) -> int:
    return sum(name_key(cell) in names for cell in row.cells)


def find_header(rows: Sequence[Row], names: set[str], stated: bool | None) -> int | None:
    """The index of the header row. Rows above it, with fewer cells filled, are titles."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    usual = Counter(filled).most_common(1)[0][0] if rows else 0
    for at, row in enumerate(rows[:MOST_TITLE_ROWS]):
        full = filled[at] >= min(usual, 2)
        below = [other for other in rows[at + 1 :] if other.cells != row.cells]
        if (full or known_names(row, names)) and _is_header(row, below, names):
            # A title may be shaped like a header, as "Author, me" is. The real one has usual names.
            later = range(at + 1, min(MOST_TITLE_ROWS, len(rows)))
            better = (index for index in later if known_names(rows[index], names) > 1)
            return at if known_names(row, names) > 1 else next(better, at)
        if full and not any(known_names(other, names) > 1 for other in rows[at + 1 : at + 5]):
            return at if stated else None
    return 0 if stated and rows else None


def _is_header(row: Row, below: Sequence[Row], names: set[str]) -> bool:
    """Whether a row stands out from the rows below it as a header does."""
    numbered_by_pandas = len(row.cells) > 1 and row.cells == tuple(map(str, range(len(row.cells))))
    if known_names(row, names) > 1 or numbered_by_pandas:
        return True
    short = all(len(cell.split()) <= 5 for cell in row.cells)
    stands_out = blends_in = False
    for column, cell in enumerate(row.cells):
        values = [other.cells[column] for other in below if column < len(other.cells)]
        distinct = {label_key(value) for value in set(values) if value}
        recurs = label_key(cell) in distinct
        if name_key(cell) in names and not recurs:
            return True
        if cell and distinct and len(row.cells) > 1:
            numbers = all(map(is_number, distinct))
            blends_in |= recurs or (numbers and is_number(cell))
            stands_out |= numbers or (short and len(distinct) <= len(values) / 2)
    return stands_out and not blends_in
