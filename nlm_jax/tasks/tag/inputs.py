"""The sentences of a file that a tagger is to predict for."""

from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import names
from nlm_jax.data.formats.sources import open_tables_or_texts, text_table
from nlm_jax.data.formats.text import TextFile, verbatim
from nlm_jax.data.formats.values import parse_list
from nlm_jax.data.layouts import conll
from nlm_jax.data.layouts.columns import as_trained, find_column
from nlm_jax.data.layouts.inputs import InputLayout, TextsOf
from nlm_jax.data.reading import BadRow, Columns, Reading, Row, Table, refuse_bad_rows


class SentenceLayout(InputLayout):
    headings: ClassVar = names.WORDS

    def tables(self, source: str, config: DataConfig, headings: set[str]) -> Iterable[Table]:
        parts = open_tables_or_texts(source, config, headings, labelled=False)
        return (_sentences(part, config, headings) for part in parts)

    def texts_of(
        self, reading: Reading, table: Table, config: DataConfig, usual: Columns
    ) -> TextsOf:
        texts_of = partial(super().texts_of, reading, table, usual=Columns())
        if conll.CONLL in table.notes:  # --text has chosen among the file's columns already.
            return texts_of(DataConfig())
        # A tagger may have been trained on a column's number, which says nothing of raw text.
        named = () if "".join(usual.text).isdigit() else usual.text
        return as_trained(texts_of, config, Columns(named))

    def text_columns(self, table: Table, config: DataConfig, usual: Columns) -> tuple[str, ...]:
        if config.text or find_column(table, names.TEXT) is not None:
            return ()
        found = find_column(table, names.WORD_LISTS)
        return () if found is None else (table.columns[found],)

    def text(self, cell: str) -> str:
        """Join a list of words by spaces. Keep any other text as written, for its offsets."""
        words = parse_list(cell) if cell[1:2] in "'\"" else None
        return " ".join(map(str, words)) if words else verbatim(cell)


def _sentences(part: Table | TextFile, config: DataConfig, headings: set[str]) -> Table:
    """Make a row for each sentence, where the file has one for each word."""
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
    rows = [
        Row(sentence.line, (sentence.text or " ".join(sentence.words),)) for sentence in sentences
    ]
    return Table(str(part.path), ("text",), rows, notes=[conll.CONLL])
