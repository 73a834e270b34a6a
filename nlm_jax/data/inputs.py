"""The texts of a file that a model is to predict for: one example for each row, with no label."""

import dataclasses
from contextlib import suppress

from nlm_jax.config.run import DataConfig
from nlm_jax.data import choices, names, questions
from nlm_jax.data.columns import Columns, as_trained, choose_columns, find_column
from nlm_jax.data.conll import (
    CONLL,
    has_a_word_in_each_row,
    looks_like_conll,
    read_conll,
    read_word_rows,
)
from nlm_jax.data.examples import Dataset, to_dataset
from nlm_jax.data.names import name_key
from nlm_jax.data.reading import BadRow, refuse_bad_rows
from nlm_jax.data.sources import PlainText, read_tables, read_tables_or_texts, text_table
from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import verbatim
from nlm_jax.data.values import parse_list
from nlm_jax.errors import NlmError

HEADINGS = {
    "translate": names.OF_TRANSLATIONS,
    "choose": choices.HEADINGS,
    "answer": questions.HEADINGS,
    "tag": names.WORDS,
}


def read_inputs(
    task: str | None, source: str, config: DataConfig, usual: Columns
) -> tuple[Dataset, list[Table]]:
    """The examples, and the tables whose rows they are."""
    config = dataclasses.replace(config, skip_bad_rows=False)  # each row gets a result
    if task in ("choose", "tag", "answer"):
        # A tagger may have been trained on a column's number, which says nothing of raw text.
        named = () if task == "tag" and "".join(usual.text).isdigit() else usual.text
        return as_trained(lambda c: _read(task, source, c, Columns()), config, Columns(named))
    return _read(task, source, config, usual)


def _read(
    task: str | None, source: str, config: DataConfig, usual: Columns
) -> tuple[Dataset, list[Table]]:
    headings = {name_key(name) for name in usual.text if not name.isdigit()}
    headings |= HEADINGS.get(task or "", set())
    if task == "tag":
        parts = read_tables_or_texts(source, config, headings, labelled=False)
        tables = [_sentences(part, config, headings) for part in parts]
        if any(CONLL in table.notes for table in tables):
            config = DataConfig()  # --text has chosen among the file's columns already
    else:
        prompts, labelled = (
            task in ("lm", "translate", "mlm", "word2vec"),
            task in ("choose", "answer"),
        )
        tables = read_tables(source, config, labelled=labelled, headings=headings, prompts=prompts)
    if task == "choose":
        return choices.choices_in(source, tables, config, labelled=False), tables
    if stated := _text_columns(task, tables[0], config, usual):
        config = dataclasses.replace(config, text=stated)
    dataset = to_dataset(source, tables, config, None, usual)
    if task in ("tag", "answer"):  # their offsets count in the text as it was written
        of = _sentence if task == "tag" else verbatim
        dataset.examples = [e._replace(texts=tuple(map(of, e.texts))) for e in dataset.examples]
    return dataset, tables


def _text_columns(
    task: str | None, table: Table, config: DataConfig, usual: Columns
) -> tuple[str, ...]:
    """Where the task knows them better than the general rules do."""
    if task == "answer":
        return tuple(table.columns[index] for index in questions.question_columns(table, config))
    if config.text:
        return ()
    if task == "tag" and find_column(table, names.TEXT) is None:
        found = find_column(table, names.WORD_LISTS)
        return () if found is None else (table.columns[found],)
    if task == "translate" and len(table.columns) == 2:
        with suppress(NlmError):  # unless one is a row number, they are a source and its target
            (index,), _ = choose_columns(table, config, "target", usual)
            return (str(index + 1),)
    return ()


def _sentences(part: Table | PlainText, config: DataConfig, headings: set[str]) -> Table:
    """A row for each sentence, where the file has one for each word."""
    if isinstance(part, Table):
        if not has_a_word_in_each_row(part):
            return part
        sentences = read_word_rows(part, config, labelled=False).sentences
    elif looks_like_conll(part.text):
        sentences = read_conll(part.path, part.text, config, labelled=False).sentences
    else:
        return text_table(part, config, False, headings, prompts=True)
    if bad := [BadRow(s.path, s.line, s.problem) for s in sentences if s.problem]:
        refuse_bad_rows(bad, skippable=False)
    rows = [Row(sentence.line, (" ".join(sentence.words),)) for sentence in sentences]
    return Table(part.path, ("text",), rows, notes=[CONLL])


def _sentence(cell: str) -> str:
    """A list of words is joined by spaces."""
    words = parse_list(cell) if cell[1:2] in "'\"" else None
    return " ".join(map(str, words)) if words else verbatim(cell)
