"""CSV and TSV files: finding the delimiter and the header, and the rows that do not fit."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from nlm_jax.config.run import DataConfig
from nlm_jax.data.names import KNOWN, name_key
from nlm_jax.data.quoting import Splitter
from nlm_jax.data.table import Row, Table
from nlm_jax.data.values import is_number, label_key
from nlm_jax.errors import NlmError

# On a tie the earlier wins: every row of a file is likelier to hold a comma by chance than a tab.
DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma"}
NO_DELIMITER = "\0"  # which `read_text` lets into no text
SAMPLE_ROWS = 200
MOST_TITLE_ROWS = 20
TOO_MANY_CELLS = "the row has more cells than the table has columns"


def read_delimited(path: str, text: str, config: DataConfig, *, labelled: bool) -> Table:
    """Read a table. Unless it is `labelled`, it may be just one text on each line."""
    lines = text.split("\n")
    names = KNOWN | {name_key(name) for name in (*config.text, config.label or "")}
    names = {name for name in names if name and not name.isdigit()}
    excel_hint = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE)
    if excel_hint:
        lines[0] = ""
    if config.delimiter is not None:
        delimiter = _named_delimiter(config.delimiter)
    else:
        delimiter = excel_hint[1] if excel_hint else _guess_delimiter(path, lines, names, labelled)

    quoted = config.quoted
    if quoted is None and delimiter == NO_DELIMITER and not _is_table_file(path):
        quoted = False
    splitter = Splitter(lines, delimiter, _usual_width(lines, delimiter)[0], quoted)

    def is_empty(row: Row) -> bool:
        # A lone "" is how pandas writes an empty text in a table of one column.
        return not any(row.cells) and lines[row.line - 1] != '""'

    every = list(splitter.rows())
    rows = [row for row in every if not is_empty(row)]
    notes = [_describe(delimiter)] + ([] if splitter.quoted else ["quotes are part of the text"])

    at = None if config.header is False else _find_header(rows, names, config.header)
    if at is None:
        width = max(
            (_filled_width(row) for row in rows if len(row.cells) == splitter.width), default=1
        )
        columns = tuple(str(number + 1) for number in range(width))
        notes.append("no header")
    else:
        header, body = rows[at], rows[at + 1 :]
        columns = header.cells[: _filled_width(header)]
        rows = [row for row in body if row.cells != header.cells or len(columns) == 1]
        notes.append(f"header on line {header.line}")
        if len(rows) < len(body):
            notes.append(f"{len(body) - len(rows)} repeat(s) of the header passed over")
    if broken := [row.line for row in rows if any("\n" in cell for cell in row.cells)]:
        notes.append(
            f"{len(broken):,} row(s) with quoted line breaks, the first on line {broken[0]}"
        )
    empty = [
        row.line
        for row in every
        if rows and rows[0].line < row.line < rows[-1].line and is_empty(row)
    ]
    if empty:
        notes.append(f"{len(empty):,} empty row(s) passed over, the first on line {empty[0]}")
    return Table(path, columns, [_fit(row, len(columns)) for row in rows], at is not None, notes)


def _named_delimiter(name: str) -> str:
    words = {word: mark for mark, word in DELIMITERS.items()} | {"\\t": "\t", "none": NO_DELIMITER}
    delimiter = words.get(name, name)
    if len(delimiter) != 1 or delimiter in '" \r\n':
        raise NlmError(
            f"{name!r} cannot be a delimiter.\n"
            "Give comma, semicolon, tab, pipe, none, or one other character."
        )
    return delimiter


def _describe(delimiter: str) -> str:
    if delimiter == NO_DELIMITER:
        return "one column"
    return f"{DELIMITERS.get(delimiter, repr(delimiter))}-separated"


def _is_table_file(path: str) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv")


def _sample(lines: Sequence[str], delimiter: str, quoted: bool) -> list[Row]:
    rows = Splitter(lines, delimiter, 0, quoted).rows()
    return list(itertools.islice((row for row in rows if any(row.cells)), SAMPLE_ROWS))


def _usual_width(lines: Sequence[str], delimiter: str) -> tuple[int, float]:
    """The commonest number of cells above one, and the share of the first rows that have it."""
    best = (1, 0.0)
    for quoted in (True, False) if delimiter == "\t" else (True,):
        rows = _sample(lines, delimiter, quoted)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        for width, count in widths.most_common(1):
            best = max(best, (width, count / len(rows)), key=lambda found: found[1])
    return best


def _guess_delimiter(path: str, lines: Sequence[str], names: set[str], labelled: bool) -> str:
    def evidence(delimiter: str) -> tuple[bool, float]:
        rows = _sample(lines, delimiter, True)[:MOST_TITLE_ROWS]
        has_header = any(len(row.cells) > 1 and _known_names(row, names) > 1 for row in rows[:1])
        return has_header, _usual_width(lines, delimiter)[1]

    delimiter = max(DELIMITERS, key=evidence)
    has_header, share = evidence(delimiter)
    if has_header or (labelled and share):
        return delimiter
    first = _sample(lines, delimiter, True)[:1]
    if not first or (len(first[0].cells) == 1 and _known_names(first[0], names)):
        return NO_DELIMITER
    if _known_names(first[0], names):
        return delimiter
    if not share or not (delimiter == "\t" or _is_table_file(path)):
        return NO_DELIMITER
    # With no header and no label, a comma may be part of each text. Prose has a space after it.
    sample = "\n".join(lines[:SAMPLE_ROWS])
    if sample.count(delimiter + " ") > 0.9 * sample.count(delimiter) or share < 0.3:
        return NO_DELIMITER
    if share < 0.95:
        raise NlmError(
            f"{path}: only some rows have a {DELIMITERS[delimiter]}, and there is no header.\n"
            f"Pass --delimiter none for one text a line, or --delimiter {DELIMITERS[delimiter]}."
        )
    return delimiter


def _known_names(row: Row, names: set[str]) -> int:
    return sum(name_key(cell) in names for cell in row.cells)


def _filled_width(row: Row) -> int:
    return max(index + 1 for index, cell in enumerate(row.cells) if cell or not index)


def _find_header(rows: Sequence[Row], names: set[str], stated: bool | None) -> int | None:
    """The index of the header row. Rows above it, with fewer cells filled, are titles."""
    filled = [sum(map(bool, row.cells)) for row in rows[:SAMPLE_ROWS]]
    usual = Counter(filled).most_common(1)[0][0] if rows else 0
    for at, row in enumerate(rows[:MOST_TITLE_ROWS]):
        full = filled[at] >= min(usual, 2)
        below = [other for other in rows[at + 1 :] if other.cells != row.cells]
        if (full or _known_names(row, names)) and _is_header(row, below, names):
            # A title may be shaped like a header, as "Author, me" is. The real one has usual names.
            later = range(at + 1, min(MOST_TITLE_ROWS, len(rows)))
            better = (index for index in later if _known_names(rows[index], names) > 1)
            return at if _known_names(row, names) else next(better, at)
        if full and not any(_known_names(other, names) > 1 for other in rows[at + 1 : at + 5]):
            return at if stated else None
    return 0 if stated and rows else None


def _is_header(row: Row, below: Sequence[Row], names: set[str]) -> bool:
    """Whether a row stands out from the rows below it as a header does."""
    numbered_by_pandas = len(row.cells) > 1 and row.cells == tuple(map(str, range(len(row.cells))))
    if _known_names(row, names) > 1 or numbered_by_pandas:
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


def _fit(row: Row, width: int) -> Row:
    if _filled_width(row) > width:
        return row._replace(problem=TOO_MANY_CELLS)
    return row._replace(cells=(*row.cells[:width], *[""] * (width - len(row.cells))))
