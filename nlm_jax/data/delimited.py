"""CSV and TSV files: finding the delimiter, and fitting the rows to the columns."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from nlm_jax.config.run import DataConfig
from nlm_jax.data.header import MOST_TITLE_ROWS, expected_names, find_header, known_names
from nlm_jax.data.quoting import Splitter
from nlm_jax.data.table import HEAD, Row, Table
from nlm_jax.data.text import TextFile, suffix_of
from nlm_jax.errors import NlmError

# On a tie the earlier wins: every row of a file is likelier to hold a comma by chance than a tab.
DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma"}
NO_DELIMITER = "\0"  # which `TextFile` lets into no text
SAMPLE_ROWS = 200
TOO_MANY_CELLS = "the row has more cells than the table has columns"


def open_delimited(
    file: TextFile, config: DataConfig, *, labelled: bool, headings: Set[str]
) -> Table:
    """Unless a table is `labelled`, it may be just one text on each line."""
    path, names = str(file.path), expected_names(config) | headings
    lines = list(itertools.islice(file, HEAD))
    excel_hint = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE)
    if excel_hint:
        lines[0] = ""
    if config.delimiter is not None:
        delimiter = _named_delimiter(config.delimiter)
    else:
        delimiter = excel_hint[1] if excel_hint else _guess_delimiter(path, lines, names, labelled)
    quoted = config.quoted
    if quoted is None and delimiter == NO_DELIMITER and not is_table_file(path):
        quoted = False
    whole = _WithFirstLine(lines[0], file)
    splitter = Splitter(whole, delimiter, _usual_width(lines, delimiter)[0], quoted)
    notes = [file.encoding, describe_delimiter(delimiter)]
    notes += [] if splitter.quoted else ["quotes are part of the text"]
    return fit_to_columns(path, splitter.rows(), splitter.width, config.header, names, notes)


@dataclass
class _WithFirstLine:
    first: str
    lines: Iterable[str]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain([self.first], itertools.islice(self.lines, 1, None))


def fit_to_columns(
    path: str,
    rows: Iterable[Row],
    usual_width: int | None,
    has_header: bool | None,
    names: set[str],
    notes: list[str],
) -> Table:
    """Find the header, and give each row one cell for each column. An empty row has no cells."""
    rows, ahead = itertools.tee(rows)
    head = list(itertools.islice((row for row in ahead if row.cells), HEAD))
    at = None if has_header is False else find_header(head, names, has_header)
    if at is None:
        widths = (_filled_width(row) for row in head if usual_width in (None, len(row.cells)))
        columns = tuple(str(number + 1) for number in range(max(widths, default=1)))
    else:
        columns = head[at].cells[: _filled_width(head[at])]
    notes.append("no header" if at is None else f"header on line {head[at].line}")
    body = _body(rows, None if at is None else head[at], len(columns), notes)
    return Table(path, columns, list(itertools.islice(body, HEAD)), at is not None, notes, body)


def _body(rows: Iterable[Row], header: Row | None, width: int, notes: list[str]) -> Iterator[Row]:
    """The rows of data. At their end, the notes say why there are fewer of them than lines."""
    counts, firsts, last, gap = Counter[str](), dict[str, int](), 0, 0

    def note(what: str, line: int, count: int = 1) -> None:
        counts[what] += count
        firsts.setdefault(what, line)

    for row in rows:
        if header and row.line <= header.line:
            continue
        if not row.cells:
            gap += 1
        elif header and width > 1 and row.cells == header.cells:
            note("repeat(s) of the header passed over", row.line)
        else:
            if last and gap:
                note("empty row(s) passed over", row.line - gap, gap)
            if "\n" in "".join(row.cells):
                note("row(s) with quoted line breaks", row.line)
            last, gap = row.line, 0
            yield _fit(row, width)
    notes += [f"{n:,} {what}, the first on line {firsts[what]}" for what, n in counts.items()]


def _named_delimiter(name: str) -> str:
    words = {word: mark for mark, word in DELIMITERS.items()} | {"\\t": "\t", "none": NO_DELIMITER}
    delimiter = words.get(name, name)
    if len(delimiter) != 1 or delimiter in '" \r\n':
        raise NlmError(
            f"{name!r} cannot be a delimiter.\n"
            "Give comma, semicolon, tab, pipe, none, or one other character."
        )
    return delimiter


def describe_delimiter(delimiter: str) -> str:
    if delimiter == NO_DELIMITER:
        return "one column"
    return f"{DELIMITERS.get(delimiter, repr(delimiter))}-separated"


def is_table_file(path: str) -> bool:
    return suffix_of(Path(path)) in (".csv", ".tsv")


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
        share = _usual_width(lines, delimiter)[1]
        # Only where most rows have the delimiter can those above a header be titles.
        first = _sample(lines, delimiter, True)[: MOST_TITLE_ROWS if share > 0.5 else 1]
        return any(known_names(row, names) > 1 for row in first), share

    delimiter = max(DELIMITERS, key=evidence)
    has_header, share = evidence(delimiter)
    if has_header or (labelled and share):
        return delimiter
    first = _sample(lines, delimiter, True)[:1]
    if not first or (len(first[0].cells) == 1 and known_names(first[0], names)):
        return NO_DELIMITER
    if known_names(first[0], names):
        return delimiter
    if not share or not (delimiter == "\t" or is_table_file(path)):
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


def _filled_width(row: Row) -> int:
    return max(index + 1 for index, cell in enumerate(row.cells) if cell or not index)


def _fit(row: Row, width: int) -> Row:
    if _filled_width(row) > width:
        return row._replace(problem=TOO_MANY_CELLS)
    return row._replace(cells=(*row.cells[:width], *[""] * (width - len(row.cells))))
