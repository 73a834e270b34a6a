"""The texts of a file that a model is to predict for: one example for each row, with no label."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nlm_jax.config.run import DataConfig
from nlm_jax.data import choices, conll, names, questions
from nlm_jax.data.columns import Columns, as_trained, choose_columns, find_column
from nlm_jax.data.conversations import REQUEST, with_requests
from nlm_jax.data.examples import settle_columns
from nlm_jax.data.names import name_key
from nlm_jax.data.reading import BadRow, Reading, refuse_bad_rows
from nlm_jax.data.sources import open_tables, open_tables_or_texts, text_table
from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import TextFile, is_pipe, verbatim
from nlm_jax.data.values import parse_list
from nlm_jax.errors import NlmError
from nlm_jax.files import user_path

HEADINGS = {
    "translate": names.OF_TRANSLATIONS,
    "choose": choices.HEADINGS,
    "answer": questions.HEADINGS,
    "tag": names.WORDS,
}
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


class Inputs:
    """A source is gone through twice, in constant memory: to check it, and then for its texts.

    `task` is a model's, or "embed". `problem` says what the model has against some texts.
    """

    def __init__(
        self,
        task: str | None,
        source: str,
        config: DataConfig,
        usual: Columns,
        problem: Callable[[Texts], str | None] = lambda texts: None,
    ) -> None:
        self.reading, self.paths = Reading(source), list[str]()
        self._task, self._config, self._usual = task, config, usual
        piped = is_pipe(user_path(source))
        self._kept = (
            [(t.whole(), texts_of) for t, texts_of in self._open(self.reading)] if piped else None
        )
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
        task, source, config = self._task, reading.source, self._config
        headings = {name_key(name) for name in self._usual.text if not name.isdigit()}
        headings |= HEADINGS.get(task or "", set())
        tables: Iterable[Table]
        if task == "tag":
            parts = open_tables_or_texts(source, config, headings, labelled=False)
            tables = (_sentences(part, config, headings) for part in parts)
        else:
            labelled = task in ("choose", "answer")
            tables = open_tables(source, config, labelled=labelled, headings=headings)
        for table in map(with_requests, tables) if task in ("lm", "translate") else tables:
            if task not in ("choose", "tag", "answer"):
                yield table, self._texts_of(reading, table, self._usual, config)
                continue
            # A tagger may have been trained on a column's number, which says nothing of raw text.
            named = (
                () if task == "tag" and "".join(self._usual.text).isdigit() else self._usual.text
            )
            texts_of = partial(self._texts_of, reading, table, Columns())
            yield table, as_trained(texts_of, config, Columns(named))

    def _texts_of(
        self, reading: Reading, table: Table, usual: Columns, config: DataConfig
    ) -> TextsOf:
        if self._task == "choose":
            layout = choices.find_layout(table, config, labelled=False)
            reading.notes.append(layout.describe(table))
            return partial(_with_choices, table, layout)
        if conll.CONLL in table.notes:
            config = DataConfig()  # --text has chosen among the file's columns already
        elif stated := _text_columns(self._task, table, config, usual):
            config = dataclasses.replace(config, text=stated)
        columns, _ = settle_columns(reading, table, config, None, usual)
        # Offsets count in the text as it was written.
        of = {"tag": _sentence, "answer": verbatim}.get(self._task or "", lambda cell: cell)
        return lambda row: tuple(of(row.cells[index]) for index in columns)


def _with_choices(table: Table, layout: choices.Layout, row: Row) -> Texts | str:
    own = layout.choices_of(table, row)
    return layout.texts(row, own) if len(own) > 1 else choices.TOO_FEW


def _text_columns(
    task: str | None, table: Table, config: DataConfig, usual: Columns
) -> tuple[str, ...]:
    """Where the task knows them better than the general rules do."""
    if task == "answer":
        return tuple(table.columns[index] for index in questions.question_columns(table, config))
    if config.text:
        return ()
    if REQUEST in table.columns:
        return (REQUEST,)
    if task == "tag" and find_column(table, names.TEXT) is None:
        found = find_column(table, names.WORD_LISTS)
        return () if found is None else (table.columns[found],)
    if task == "translate" and len(table.columns) == 2:
        with suppress(NlmError):  # unless one is a row number, they are a source and its target
            (index,), _ = choose_columns(table, config, "target", usual)
            return (str(index + 1),)
    return ()


def _sentences(part: Table | TextFile, config: DataConfig, headings: set[str]) -> Table:
    """A row for each sentence, where the file has one for each word."""
    if isinstance(part, Table):
        if not conll.has_a_word_in_each_row(part):
            return part
        sentences = conll.read_word_rows(part.whole(), config, labelled=False).sentences
    elif conll.looks_like_conll(part.head):
        sentences = conll.read_conll(part, config, labelled=False).sentences
    else:
        return text_table(part, config, False, headings)
    if bad := [BadRow(s.path, s.line, s.problem) for s in sentences if s.problem]:
        refuse_bad_rows(bad, skippable=False)
    rows = [Row(sentence.line, (" ".join(sentence.words),)) for sentence in sentences]
    return Table(str(part.path), ("text",), rows, notes=[conll.CONLL])


def _sentence(cell: str) -> str:
    """A list of words is joined by spaces."""
    words = parse_list(cell) if cell[1:2] in "'\"" else None
    return " ".join(map(str, words)) if words else verbatim(cell)
