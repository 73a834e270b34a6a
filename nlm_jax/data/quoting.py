"""From lines to cells, in files that quote their fields and in files that just contain quotes.

A CSV parser that meets a bare `"` joins the lines up to the next one, and says nothing. So a
record spans lines here only where those lines do not look like rows of their own.
"""

import csv
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from nlm_jax.data.table import Row
from nlm_jax.data.text import tidy
from nlm_jax.data.values import is_number

OPEN_QUOTE = "a quote opens here and closes on a later line, which looks like a row of its own"


class Splitter:
    """Splits the lines of one file into rows, which have `width` cells if they are sound."""

    def __init__(
        self, lines: Sequence[str], delimiter: str, width: int, quoted: bool | None
    ) -> None:
        self.lines, self.delimiter, self.width = lines, delimiter, width
        self.guessing = quoted is None
        self.quoted = not self._quotes_are_text() if quoted is None else quoted

    def rows(self) -> Iterator[Row]:
        start = 0
        while start < len(self.lines):
            cells, span, problem = self._record(start)
            yield Row(start + 1, tuple(map(tidy, cells)), problem)
            start += span

    def _record(self, start: int) -> tuple[list[str], int, str | None]:
        """The cells of the record that begins at a line, how many lines it takes, and any doubt."""
        plain = self.lines[start].split(self.delimiter)
        has_quotes = self.quoted and '"' in self.lines[start]
        record = parse_quoted(self.lines, start, self.delimiter) if has_quotes else None
        if record is None:
            return plain, 1, None
        cells, span = record
        if span == 1 or not self._look_like_rows(start, span):
            return cells, span, None
        return (cells, span, OPEN_QUOTE) if self._quotes_elsewhere else (plain, 1, None)

    def _quotes_are_text(self) -> bool:
        """A spreadsheet quotes every cell that has a quote in it. GLUE's TSV files quote none."""
        if self.delimiter != "\t":
            return False
        rows = [line.split("\t") for line in self.lines if '"' in line]
        return all(len(row) == self.width for row in rows) and any(
            '"' in cell and not re.fullmatch(r' *"([^"]|"")*" *', cell)
            for row in rows
            for cell in row
        )

    def _look_like_rows(self, start: int, span: int) -> bool:
        """Whether the lines between two quotes could be rows, rather than the lines of one text."""
        rows = [line.split(self.delimiter) for line in self.lines[start : start + span] if line]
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
        rows = (line.split(self.delimiter) for line in self.lines)
        sound = [row for row in rows if len(row) == self.width]
        return [
            Counter(tidy(row[column]) for row in sound if row[column] and '"' not in row[column])
            for column in range(self.width)
        ]

    @cached_property
    def _quotes_elsewhere(self) -> bool:
        """Whether some cell of one line is properly quoted, as a program would have written it."""
        mark = re.escape(self.delimiter)
        quoted_cell = re.compile(rf'(^|{mark})"([^"]|"")*"({mark}|$)')
        return any(map(quoted_cell.search, self.lines))


def parse_quoted(lines: Sequence[str], start: int, delimiter: str) -> tuple[list[str], int] | None:
    """The record at a line by the rules of CSV, and its number of lines. None if it breaks them."""
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    # The second try forgives spaces after a closing quote, which the csv module does not.
    for mend in (str, lambda line: padding.sub('"', line)):
        rest = (mend(lines[index]) + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            continue
    return None
