"""What every reader returns: rows of text cells that remember their lines."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

HEAD = 10_000  # rows, from which a table's layout is worked out


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]  # one for each column, unless the row has a problem
    problem: str | None = None


@dataclass(frozen=True)
class Table:
    path: str
    columns: tuple[str, ...]
    rows: list[Row]
    named: bool = True  # False without a header, where the columns are "1", "2", ...
    notes: list[str] = field(default_factory=list)  # how the file was read
    rest: Iterable[Row] = ()  # of a table that is only opened; the notes are whole after its end

    def every_row(self) -> Iterator[Row]:
        """Yield all the rows, which uses up the `rest`."""
        return itertools.chain(self.rows, self.rest)

    def whole(self) -> "Table":
        return replace(self, rows=list(self.every_row()), rest=())

    def values(self, column: int) -> list[str]:
        """Return a column's cells in the sound rows."""
        return [row.cells[column] for row in self.rows if not row.problem]

    def mapped(self, change: Callable[[Row], Row], columns: Iterable[str] = ()) -> "Table":
        """Return a copy with each sound row changed, perhaps to fit other columns."""

        def changed(rows: Iterable[Row]) -> Iterator[Row]:
            return (row if row.problem else change(row) for row in rows)

        rows, rest = list(changed(self.rows)), changed(self.rest)
        return replace(self, columns=tuple(columns) or self.columns, rows=rows, rest=rest)

    def record(self, row: Row) -> dict[str, str]:
        return dict(zip(self.columns, row.cells, strict=False))
