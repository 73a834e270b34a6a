"""What every reader returns: rows of text cells that remember their lines."""

from dataclasses import dataclass, field
from typing import NamedTuple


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

    def values(self, column: int) -> list[str]:
        """A column's cells in the sound rows."""
        return [row.cells[column] for row in self.rows if not row.problem]
