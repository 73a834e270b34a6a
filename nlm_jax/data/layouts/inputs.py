"""The texts of a file that a model is to predict for: one example for each row, with no label."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Set
from typing import ClassVar, NamedTuple

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats.names import name_key
from nlm_jax.data.formats.sources import open_tables
from nlm_jax.data.formats.text import is_pipe
from nlm_jax.data.layouts.conversations import REQUEST
from nlm_jax.data.layouts.examples import settle_columns
from nlm_jax.data.reading import BadRow, Columns, Reading, Row, Table
from nlm_jax.files import user_path

ROWS_AT_ONCE = 4096
Texts = tuple[str, ...]
TextsOf = Callable[[Row], Texts | str]  # or what is wrong with the row


class Input(NamedTuple):
    texts: Texts
    table: Table
    row: Row

    @property
    def place(self) -> str:
        return f"{self.table.path}, line {self.row.line}"


class InputLayout:
    """A layout says how a file gives a model its texts. This one has a text or a pair a row."""

    headings: ClassVar[Set[str]] = frozenset()  # that mark a header, besides the usual ones
    needs_columns: ClassVar[bool] = False  # so that a file is never read as lines of text

    def tables(self, source: str, config: DataConfig, headings: set[str]) -> Iterable[Table]:
        return open_tables(source, config, labelled=self.needs_columns, headings=headings)

    def texts_of(
        self, reading: Reading, table: Table, config: DataConfig, usual: Columns
    ) -> TextsOf:
        """Return a function that gives a row's texts. Training's `usual` columns come first."""
        if stated := self.text_columns(table, config, usual):
            config = dataclasses.replace(config, text=stated)
        columns, _ = settle_columns(reading, table, config, None, usual)
        return lambda row: tuple(self.text(row.cells[index]) for index in columns)

    def text_columns(self, table: Table, config: DataConfig, usual: Columns) -> tuple[str, ...]:
        """Name the columns of text, where the task knows them better than the general rules."""
        return (REQUEST,) if REQUEST in table.columns and not config.text else ()

    def text(self, cell: str) -> str:
        return cell


class Inputs:
    """A source is gone through twice, in constant memory: to check it, and then for its texts.

    `problem` says what the model has against some texts.
    """

    def __init__(
        self,
        layout: InputLayout,
        source: str,
        config: DataConfig,
        usual: Columns,
        problem: Callable[[Texts], str | None] = lambda texts: None,
    ) -> None:
        self.reading = Reading(source)
        self.paths: list[str] = []
        self._layout, self._config, self._usual = layout, config, usual
        self._kept = None
        if is_pipe(user_path(source)):
            self._kept = [(table.whole(), of) for table, of in self._open(self.reading)]
        for table, texts_of in self._kept or self._open(self.reading):
            for row in table.every_row():
                texts = row.problem or texts_of(row)
                if reason := texts if isinstance(texts, str) else problem(texts):
                    self.reading.skipped.append(BadRow(table.path, row.line, reason))
                self.reading.rows += 1
            self.reading.notes.insert(len(self.paths), ", ".join(table.notes))
            self.paths.append(table.path)
        self.reading.check_rows(skip_bad_rows=False, skippable=False)  # each row gets a result

    def parts(self) -> Iterator[list[Input]]:
        tables = self._kept or self._open(Reading(self.reading.source))
        rest = (Input(tuple(of(row)), t, row) for t, of in tables for row in t.every_row())
        while part := list(itertools.islice(rest, ROWS_AT_ONCE)):
            yield part

    def _open(self, reading: Reading) -> Iterator[tuple[Table, TextsOf]]:
        layout = self._layout
        headings = {name_key(name) for name in self._usual.text if not name.isdigit()}
        for table in layout.tables(reading.source, self._config, headings | layout.headings):
            yield table, layout.texts_of(reading, table, self._config, self._usual)
