"""From lines to cells, in files that quote their fields and in files that just contain quotes.

A CSV parser that meets a bare `"` joins the lines up to the next one, and says nothing. So a
record spans lines here only where those lines do not look like rows of their own.
"""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property

from nlm_jax.data.table import Row
from nlm_jax.data.text import tidy
from nlm_jax.data.values import is_number


class Splitter:
    """Splits the lines of one file into rows, which have `width` cells if they are sound."""

    def __init__(
        self, lines: Sequence[str], delimiter: str, width: int, quoted: bool | None
    ) -> None:
        self.lines, self.delimiter, self.width = lines, delimiter, width
        self.guessing = quoted is None
        self.quoted = not self._quotes_are_text() if quoted is None else quoted

    def rows(self, start: int = 0) -> Iterator[Row]:
        while start < len(self.lines):
            cells, span = self._record(start)
            yield Row(start + 1, tuple(map(tidy, cells)))
            start += span

    def _record(self, start: int) -> tuple[list[str], int]:
        """The cells of the record that begins at a line, and how many lines it takes."""
        plain = self.lines[start].split(self.delimiter)
        if not self.quoted or '"' not in self.lines[start]:
            return plain, 1
        record = parse_quoted(self.lines, start, self.delimiter)
        if record is None or (record[1] > 1 and self._are_rows(start, record[1])):
            return plain, 1
        return record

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

    def _are_rows(self, start: int, span: int) -> bool:
        """Whether the lines between two quotes are rows, rather than the lines of one text."""
        rows = [line.split(self.delimiter) for line in self.lines[start : start + span] if line]
        if not self.guessing or self.width == 1:
            return False
        if self.delimiter == "\t":
            return all(len(row) == self.width for row in rows)
        # Texts have commas of their own, so the count of cells is not proof. A column's value is.
        first, last = rows[0], rows[-1]
        return len(first) == len(last) == self.width and any(
            all(tidy(row[column]) in seen or is_number(tidy(row[column])) for row in (first, last))
            for column, seen in enumerate(self._values_without_quotes)
        )

    @cached_property
    def _values_without_quotes(self) -> list[set[str]]:
        rows = (line.split(self.delimiter) for line in self.lines)
        sound = [row for row in rows if len(row) == self.width]
        return [
            {tidy(row[column]) for row in sound if '"' not in row[column]} - {""}
            for column in range(self.width)
        ]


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
