"""CSV and TSV files, and files with one text on each line."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats.header import MOST_TITLE_ROWS, expected_names, find_header, known_names
from nlm_jax.data.formats.names import NOT_OF_TEXT
from nlm_jax.data.formats.quoting import Splitter
from nlm_jax.data.formats.table import HEAD, Row, Table
from nlm_jax.data.formats.text import TextFile, suffix_of, tidy, verbatim
from nlm_jax.data.reading import TOO_MANY_CELLS
from nlm_jax.errors import NlmError

DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma", "@": "@"}
NO_DELIMITER = "\0"  # which `TextFile` lets into no text
TABLE_SUFFIXES = (".csv", ".tsv")
SAMPLE_ROWS = 200
FORMULA = r"['\s]*[=+\-@]"  # A cell that begins so is written with an apostrophe before it.


def open_delimited(file: TextFile, config: DataConfig, labelled: bool, headings: Set[str]) -> Table:
    """Open a CSV or TSV file. Unless it is `labelled`, it may be just one text on each line."""
    path = str(file.path)
    names = expected_names(config) | headings
    lines = list(itertools.islice(file, HEAD))
    hint = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE)  # Excel's
    first = 1 if hint else 0
    lines = [line for line in lines[first:] if line.strip()]
    is_table = suffix_of(file.path) in TABLE_SUFFIXES or bool(config.text)
    if config.delimiter is not None or hint:
        delimiter = _named_delimiter(config.delimiter or (hint[1] if hint else ""))
    else:
        marks = "\t;|,@" if labelled and not is_table else "\t;|,"
        delimiter = _sniffed(lines[:SAMPLE_ROWS], names, marks)
        if not (labelled or _parts_columns(path, lines, delimiter, names, is_table)):
            delimiter = NO_DELIMITER
    quoted, header = config.quoted, config.header
    if delimiter == NO_DELIMITER and not is_table:
        quoted, header = bool(quoted), bool(header)
    splitter = Splitter(file, delimiter, _usual_width(lines, delimiter)[0], quoted)
    notes = [file.encoding, describe_delimiter(delimiter)]
    if not splitter.quoted:
        notes.append("quotes are part of the text")
    rows = itertools.islice(splitter.rows(), first, None)
    table = fit_to_columns(path, rows, splitter.width, header, names, notes)
    if any(name.startswith("predicted_") for name in table.columns):  # It is an output of ours.
        return table.mapped(_as_typed, _as_typed(Row(0, table.columns)).cells)
    return table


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
    if (at := find_header(path, head, names, has_header)) is None:
        widths = (_filled_width(row) for row in head if usual_width in (None, len(row.cells)))
        columns = tuple(str(number + 1) for number in range(max(widths, default=1)))
    else:
        columns = head[at].cells[: _filled_width(head[at])]
    notes.append("no header" if at is None else f"header on line {head[at].line}")
    body = _body(rows, None if at is None else head[at], len(columns), notes)
    return Table(path, columns, list(itertools.islice(body, HEAD)), at is not None, notes, body)


def _body(rows: Iterable[Row], header: Row | None, width: int, notes: list[str]) -> Iterator[Row]:
    """Yield the rows of data, and at their end note why there are fewer of them than lines."""
    counts = Counter[str]()
    firsts: dict[str, int] = {}
    gap = 0

    def note(what: str, line: int, count: int = 1) -> None:
        counts[what] += count
        firsts.setdefault(what, line)

    for row in rows:
        if header and row.line <= header.line:
            if row.cells and row.line < header.line:
                note("title row(s) passed over", row.line)
        elif not row.cells:
            gap += 1
        elif header and width > 1 and row.cells == header.cells:
            note("repeat(s) of the header passed over", row.line)
        else:
            if gap:
                note("empty row(s) passed over", row.line - gap, gap)
            if "\n" in "".join(row.cells):
                note("row(s) with quoted line breaks", row.line)
            gap = 0
            cells = (*row.cells[:width], *[""] * (width - len(row.cells)))
            fits = _filled_width(row) <= width
            yield row._replace(cells=cells) if fits else row._replace(problem=TOO_MANY_CELLS)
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


def _sniffed(lines: Sequence[str], names: set[str], marks: str) -> str:
    """Guess the delimiter. A header, or a tab or semicolon on every line, outweighs commas."""
    sure = [mark for mark in DELIMITERS if lines and known_names(lines[0].split(mark), names) > 1]
    if sure := sure or [mark for mark in "\t;" if all(mark in line for line in lines)]:
        return sure[0]
    import clevercsv  # slow to import

    sample = "\n".join(line[:500] + line[500:][-500:] for line in lines)
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=list(marks))
    return (dialect and dialect.delimiter) or NO_DELIMITER


def _usual_width(lines: Sequence[str], delimiter: str) -> tuple[int, float]:
    """Return the commonest number of cells above one, and the share of first rows with it."""
    best = (0.0, 1)
    for quoted in (True, False) if delimiter == "\t" else (True,):
        rows = Splitter(lines, delimiter, 0, quoted).rows()
        widths = [len(row.cells) for row in itertools.islice(rows, SAMPLE_ROWS) if row.cells]
        for width, count in Counter(width for width in widths if width > 1).most_common(1):
            best = max(best, (count / len(widths), width))
    return best[1], best[0]


def _parts_columns(
    path: str, lines: Sequence[str], delimiter: str, names: set[str], is_table: bool
) -> bool:
    """Tell whether the mark parts columns, since without labels it may be a part of each text."""

    def is_header(line: str) -> bool:
        cells = line.split(delimiter)
        is_prose = f"{delimiter} " in line and known_names(cells, names) < len(cells)
        is_named = known_names(cells, names - NOT_OF_TEXT) or known_names(cells, names) > 1
        return len(cells) > 1 and bool(is_named) and (is_table or not is_prose)

    if not (share := _usual_width(lines, delimiter)[1]):
        return False
    # Only where most rows have the delimiter can those above a header be titles.
    if any(map(is_header, lines[: MOST_TITLE_ROWS if share > 0.5 else 1 if is_table else 0])):
        return True
    if not is_table:
        return delimiter == "\t" and share >= 0.95
    if known_names(lines[0].split(delimiter), names):
        return delimiter in lines[0]
    sample = "\n".join(lines[:SAMPLE_ROWS])  # Prose has a space after its commas.
    if sample.count(delimiter + " ") > 0.9 * sample.count(delimiter) or share < 0.3:
        return False
    if share < 0.95:
        raise NlmError(
            f"{path}: only some rows have a {DELIMITERS[delimiter]}, and there is no header.\n"
            f"Pass --delimiter none for one text a line, or --delimiter {DELIMITERS[delimiter]}."
        )
    return True


def _filled_width(row: Row) -> int:
    return max(index + 1 for index, cell in enumerate(row.cells) if cell or not index)


def _as_typed(row: Row) -> Row:
    cells = (tidy(re.sub(f"^'(?={FORMULA})", "", verbatim(cell))) for cell in row.cells)
    return row._replace(cells=tuple(cells))
