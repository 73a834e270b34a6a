"""From lines to cells, in files that quote their fields and in files that just contain quotes.

A CSV parser that meets a bare `"` joins the lines up to the next one, and says nothing. So a
record spans lines here only where those lines do not look like rows of their own.
"""

import csv
import itertools
import re
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from typing import Any

from nlm_jax.data.formats.table import HEAD, Row
from nlm_jax.data.formats.text import tidy
from nlm_jax.data.formats.values import is_number
from nlm_jax.data.reading import ENDLESS_QUOTE, LONGEST_RECORD, OPEN_QUOTE

QUOTED = r' *"([^"]|"")*" *'
_LIMIT_LOCK = threading.Lock()


class Splitter:
    """A splitter cuts one file's lines into rows, which have `width` cells if they are sound."""

    def __init__(self, lines: Iterable[str], mark: str, width: int, quoted: bool | None) -> None:
        self.lines, self.mark, self.width = lines, mark, width
        self.guessing = quoted is None and width > 1
        self.quoted = not (mark == "\t" and self._has_bare_quotes()) if quoted is None else quoted

    def rows(self) -> Iterator[Row]:
        """Yield the rows. An empty one has no cells, but a lone "" is pandas's empty text."""
        (lines,) = itertools.tee(self.lines, 1)  # A copy of a tee looks ahead.
        number = 1
        while (line := next(copy(lines), None)) is not None:
            cells, span, problem = self._record(line, lines)
            row = Row(number, tuple(map(tidy, cells)), problem)
            yield row if any(row.cells) or line == '""' else Row(number, ())
            deque(itertools.islice(lines, span), 0)
            number += span

    def _record(self, first: str, lines: Iterator[str]) -> tuple[list[str], int, str | None]:
        """Return the cells of the first record in `lines`, its number of lines, and any doubt."""
        plain = first.split(self.mark)
        try:
            is_quoted = self.quoted and '"' in first
            cells, span = self._by_csv_rules(first, lines) if is_quoted else (plain, 1)
        except (csv.Error, OverflowError) as error:
            return plain, 1, ENDLESS_QUOTE if isinstance(error, OverflowError) else None
        if span == 1 or not self.guessing:
            return cells, span, None
        rows = [line.split(self.mark) for line in itertools.islice(copy(lines), span) if line]
        # With whole rows in between, the lines of the two quotes may be ragged.
        if not (self._are_rows(rows) or (self.mark != "\t" and self._are_rows(rows[1:-1]))):
            return cells, span, None
        return (cells, span, OPEN_QUOTE) if self._quotes_elsewhere else (plain, 1, None)

    def _by_csv_rules(self, first: str, lines: Iterator[str]) -> tuple[list[str], int]:
        # Spaces are skipped only for a quote's sake, since the offsets of spans count them.
        skips = '"' in re.sub(f'(^|{re.escape(self.mark)})"(?:[^"]++|"")*+"', "", first)
        options: Any = {"delimiter": self.mark, "strict": True, "skipinitialspace": skips}
        try:
            return _first_record(copy(lines), options)
        except csv.Error:  # The csv module does not forgive spaces after a closing quote.
            padding = re.compile(rf'" +(?={re.escape(self.mark)}|$)')
            mended = (padding.sub('"', line) for line in copy(lines))
            return _first_record(mended, options)

    def _has_bare_quotes(self) -> bool:
        """Look for a quote in an unquoted cell, which GLUE has and no spreadsheet writes."""
        has_bare = False
        for row in (line.split(self.mark) for line in self.lines if '"' in line):
            if len(row) != self.width:
                return False
            has_bare |= any('"' in cell and not re.fullmatch(QUOTED, cell) for cell in row)
        return has_bare

    def _are_rows(self, rows: list[list[str]]) -> bool:
        """Tell lines that are rows from a text with commas, by a number or a recurring value."""
        if not rows or any(len(row) != self.width for row in rows):
            return False
        return self.mark == "\t" or any(
            all(self._counts[at, cell] > 1 for cell in cells) or all(map(is_number, cells))
            for at, cells in enumerate([*map(tidy, column)] for column in zip(*rows, strict=True))
        )

    @cached_property
    def _counts(self) -> Counter[tuple[int, str]]:
        """Count cells in lines from all over the file, since it may be sorted by its labels."""
        spread = itertools.islice(self.lines, 0, None, 1 + sum(1 for _ in self.lines) // HEAD)
        rows = (row for line in spread if len(row := line.split(self.mark)) == self.width)
        return Counter((at, tidy(c)) for r in rows for at, c in enumerate(r) if c and '"' not in c)

    @cached_property
    def _quotes_elsewhere(self) -> bool:
        """Tell whether some cell of one line is properly quoted, as a program would write it."""
        mark = re.escape(self.mark)
        return any(map(re.compile(f"(^|{mark}){QUOTED}({mark}|$)").search, self.lines))


def _first_record(lines: Iterable[str], options: dict[str, Any]) -> tuple[list[str], int]:
    """Parse one record, and put back the csv module's process-wide limit on a cell's size."""
    with _LIMIT_LOCK:
        usual = csv.field_size_limit(2 * LONGEST_RECORD)
        try:
            return next(reader := csv.reader(_limited(lines), **options)), reader.line_num
        finally:
            csv.field_size_limit(usual)


def _limited(lines: Iterable[str]) -> Iterator[str]:
    size = -1
    for line in lines:
        if (size := size + len(line) + 1) > LONGEST_RECORD:
            raise OverflowError
        yield line + "\n"
