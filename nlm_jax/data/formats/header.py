"""Whether a table has a header, and on which row. A row is never dropped on a guess."""

import re
import statistics
from collections.abc import Sequence, Set

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats.names import KNOWN, NOT_OF_TEXT, name_key
from nlm_jax.data.formats.table import Row
from nlm_jax.data.formats.values import is_number
from nlm_jax.errors import NlmError, excerpt

MOST_TITLE_ROWS = 20


def expected_names(config: DataConfig) -> set[str]:
    """Return the names that mark a header: the usual ones, and those that the user gave."""
    given = {name_key(name) for name in (*config.text, config.label or "", *config.label_columns)}
    return KNOWN | {name for name in given if name and not name.isdigit()}


def known_names(cells: Sequence[str], names: Set[str]) -> int:
    return sum(name_key(cell) in names for cell in cells)


def find_header(path: str, rows: Sequence[Row], names: set[str], stated: bool | None) -> int | None:
    """Return the index of the header row, if there is one. The rows above it are titles."""
    if stated is False or not rows:
        return None
    top = [row.cells for row in rows[:MOST_TITLE_ROWS]]
    enough = min(2, statistics.mode(sum(map(bool, row.cells)) for row in rows))
    full = (sum(map(bool, c)) >= enough or (len(c) > 1 and known_names(c, names)) for c in top)
    captions = [c[0].endswith(":") and not c[-1].endswith(":") for c in top]  # as "Date:, May" is
    first = next((at for at, is_full in enumerate(full) if is_full and not captions[at]), 0)
    if stated:
        return first
    # A title may be shaped like a header, as "Author, me" is, but it names no column of text.
    if not (known_names(top[first], names - NOT_OF_TEXT) and sum(map(bool, top[first])) > 1):
        for at in (at for at in range(first + 1, len(top)) if known_names(top[at], names) > 1):
            columns = _columns_below(rows, at)
            above = (pair for cells in top[first:at] for pair in zip(cells, columns, strict=False))
            is_data = any(_blends_in(*pair) for pair in above if not is_number(pair[0]))
            is_data |= any(map(_blends_in, top[at], columns)) or _most_words(top[at]) > 5
            if not is_data:
                return at
    if (is_header := _is_header(top[first], _columns_below(rows, first), names)) is None:
        raise NlmError(
            f"{path}, line {rows[first].line}: {excerpt(', '.join(top[first]))} could be a header "
            "or a row of data.\nPass --header or --no-header."
        )
    return first if is_header else None


def _columns_below(rows: Sequence[Row], at: int) -> list[list[str]]:
    candidate = rows[at].cells
    below = [row.cells for row in rows[at + 1 :] if row.cells != candidate]
    return [[c[i] for c in below if i < len(c) and c[i]] for i in range(len(candidate))]


def _blends_in(cell: str, column: list[str]) -> bool:
    return cell.casefold() in map(str.casefold, column) or (is_number(cell) and _numbers(column))


def _numbers(column: list[str]) -> bool:
    return bool(column) and all(map(is_number, set(column)))


def _repeats(column: list[str]) -> bool:
    return 0 < len(set(map(str.casefold, column))) <= len(column) / 2


def _most_words(cells: Sequence[str]) -> int:
    return max(len(cell.split()) for cell in cells)


def _is_header(cells: tuple[str, ...], columns: list[list[str]], names: set[str]) -> bool | None:
    """Tell whether a row is a header, or return None if it could as well be data."""
    both = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell]
    named = [name_key(c) for c, column in both if not (_repeats(column) and _blends_in(c, column))]
    named = [name for name in named if name in names]
    numbered_by_pandas = len(cells) > 1 and cells == tuple(map(str, range(len(cells))))
    if len(named) > 1 or "text" in named or numbered_by_pandas:
        return True
    if any(_blends_in(*pair) for pair in both):
        return None if named else False
    if named or (len(cells) > 1 and any(_numbers(column) for _, column in both)):
        return True
    if len(cells) == 1:  # A heading is a few words, with no punctuation, over longer texts.
        usual = statistics.median([len(text.split()) for text in columns[0]] or [0])
        is_brief = re.fullmatch(r"[\w -]+", cells[0]) and _most_words(cells) <= min(3, usual / 2)
        return None if is_brief else False
    # Over a column of classes stands either its name, or a class that no other row has.
    rare = [(cell, column) for cell, column in both if _repeats(column)]
    in_its_case = (statistics.mean(c[0].isupper() == v[0].isupper() for v in vs) for c, vs in rare)
    is_odd = min(in_its_case, default=1) < 0.1
    is_wordy = any(len(cell.split()) > _most_words(column) + 1 for cell, column in rare)
    if not rare or (_most_words(cells) > 5 and not (is_odd or is_wordy)):
        return False
    stands_out = is_odd or known_names(re.split(r"[\W_]+", " ".join(cells)), names)
    return True if _most_words(cells) <= 2 and stands_out else None
