"""From lines to cells, in files that quote their fields and in files that just contain quotes.

A CSV parser that meets a bare `"` joins the lines up to the next one, and says nothing. So a
record spans lines here only where those lines do not look like rows of their own.
"""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from nlm_jax.data.limits import LONGEST_RECORD
from nlm_jax.data.table import HEAD, Row
from nlm_jax.data.text import tidy
from nlm_jax.data.values import is_number

OPEN_QUOTE = "a quote opens here and closes on a later line, which looks like a row of its own"
ENDLESS_QUOTE = f"a quote opens here, and does not close within {LONGEST_RECORD:,} characters"


class Splitter:
    """Splits the lines of one file into rows, which have `width` cells if they are sound.

    It goes through the lines more than once, and holds only those of one record.
    """

    def __init__(
        self, lines: Iterable[str], delimiter: str, width: int, quoted: bool | None
    ) -> None:
        self.lines, self.delimiter, self.width = lines, delimiter, width
        self.guessing = quoted is None
        self.quoted = not self._quotes_are_text() if quoted is None else quoted

    def rows(self) -> Iterator[Row]:
        """An empty row has no cells. A lone "" is not one: so pandas writes an empty text."""
        lines, number = _Lookahead(self.lines), 1
        while (line := next(iter(lines), None)) is not None:
            cells, span, problem = self._record(line, lines)
            row = Row(number, tuple(map(tidy, cells)), problem)
            yield row if any(row.cells) or line == '""' else Row(number, ())
            lines.drop(span)
            number += span

    def _record(self, first: str, lines: Iterable[str]) -> tuple[list[str], int, str | None]:
        """The cells of the record that `lines` begin with, how many it takes, and any doubt."""
        plain = first.split(self.delimiter)
        try:
            record = _parse_quoted(lines, self.delimiter) if self.quoted and '"' in first else None
        except OverflowError:
            return plain, 1, ENDLESS_QUOTE
        if record is None:
            return plain, 1, None
        cells, span = record
        if span == 1 or not self._look_like_rows(list(itertools.islice(lines, span))):
            return cells, span, None
        return (cells, span, OPEN_QUOTE) if self._quotes_elsewhere else (plain, 1, None)

    def _quotes_are_text(self) -> bool:
        """A spreadsheet quotes every cell that has a quote in it. GLUE's TSV files quote none."""
        if self.delimiter != "\t":
            return False
        has_bare = False
        for row in (line.split("\t") for line in self.lines if '"' in line):
            if len(row) != self.width:
                return False
            has_bare |= any('"' in c and not re.fullmatch(r' *"([^"]|"")*" *', c) for c in row)
        return has_bare

    def _look_like_rows(self, lines: Sequence[str]) -> bool:
        """Whether the lines between two quotes could be rows, rather than the lines of one text."""
        rows = [line.split(self.delimiter) for line in lines if line]
        if not self.guessing or self.width == 1:
            return False
        if self.delimiter == "\t":
            return all(len(row) == self.width for row in rows)
        # Texts have commas of their own, so counting cells is not enough: each line needs a label.
        # With whole rows in between, the lines of the two quotes may be ragged.
        return self._labelled(rows) or (len(rows) > 2 and self._labelled(rows[1:-1]))

    def _labelled(self, rows: list[list[str]]) -> bool:
        """Whether all are whole rows, with a column of numbers or of values that recur."""
        return all(len(row) == self.width for row in rows) and any(
            all(seen[tidy(row[column])] > 1 for row in rows)
            or all(is_number(tidy(row[column])) for row in rows)
            for column, seen in enumerate(self._column_values)
        )

    @cached_property
    def _column_values(self) -> list[Counter[str]]:
        rows = (line.split(self.delimiter) for line in self._spread_lines())
        sound = [row for row in rows if len(row) == self.width]
        return [
            Counter(tidy(row[column]) for row in sound if row[column] and '"' not in row[column])
            for column in range(self.width)
        ]

    def _spread_lines(self) -> Iterator[str]:
        """All of a short file's. A long one may be sorted by its labels, so its head won't do."""
        return itertools.islice(self.lines, 0, None, 1 + sum(1 for _ in self.lines) // HEAD)

    @cached_property
    def _quotes_elsewhere(self) -> bool:
        """Whether some cell of one line is properly quoted, as a program would have written it."""
        mark = re.escape(self.delimiter)
        quoted_cell = re.compile(rf'(^|{mark})"([^"]|"")*"({mark}|$)')
        return any(map(quoted_cell.search, self.lines))


class _Lookahead:
    """Lines that are kept from when they are first looked at until they are dropped."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._kept, self._unread = deque[str](), iter(lines)

    def __iter__(self) -> Iterator[str]:
        yield from self._kept
        for line in self._unread:
            self._kept.append(line)
            yield line

    def drop(self, count: int) -> None:
        for _ in range(count):
            self._kept.popleft()


def _parse_quoted(lines: Iterable[str], delimiter: str) -> tuple[list[str], int] | None:
    """The first record by the rules of CSV, and its number of lines. None if it breaks them."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_RECORD))
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    # The second try forgives spaces after a closing quote, which the csv module does not.
    for mend in (str, lambda line: padding.sub('"', line)):
        rest = (mend(line) + "\n" for line in _up_to_the_limit(lines))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            continue
    return None


def _up_to_the_limit(lines: Iterable[str]) -> Iterator[str]:
    size = -1
    for line in lines:
        if (size := size + len(line) + 1) > LONGEST_RECORD:
            raise OverflowError
        yield line
