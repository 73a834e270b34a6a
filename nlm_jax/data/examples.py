"""Texts with their labels, checked row by row."""

import dataclasses
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data import names
from nlm_jax.data.columns import Columns, LabelKind, choose_columns
from nlm_jax.data.delimited import describe_delimiter
from nlm_jax.data.label_sets import (
    LISTED,
    are_flags,
    flag_count,
    flagged,
    holds_lists,
    label_set,
    likely_separator,
    with_label_lists,
)
from nlm_jax.data.locations import last_given, only
from nlm_jax.data.reading import (
    EMPTY_LABEL,
    EMPTY_TARGET,
    EMPTY_TEXT,
    NOT_A_NUMBER,
    BadRow,
    Reading,
)
from nlm_jax.data.sources import read_tables
from nlm_jax.data.table import Row, Table
from nlm_jax.data.values import NUMBER, is_number, parse_number, sorted_labels, usual_spellings
from nlm_jax.errors import NlmError, excerpt, listing


class Example(NamedTuple):
    texts: tuple[str, ...]  # one text, a pair, or a prompt and its choices
    label: Any  # as the task's reader says, or None
    path: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


@dataclass
class Dataset(Reading):
    examples: list[Example] = field(default_factory=list)
    multi_label: bool = False  # whether each label is a tuple of classes

    def close(self, skip_bad_rows: bool) -> None:
        """Count the rows, and refuse bad ones."""
        self.rows = len(self.examples)
        self.check_rows(skip_bad_rows)

    def fingerprint(self) -> str:
        """A digest of the examples alone, so that moving or re-saving a file does not change it."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(ascii((example.texts, example.label)).encode())
        return digest.hexdigest()


def read_dataset(
    source: Source, config: DataConfig, kind: LabelKind, usual: Columns | None = None
) -> Dataset:
    """Where the user names no columns, those called as in `usual` are tried first."""
    # A target is prose too, so a comma in a line does not show that the line has two columns.
    headings = names.OF_TRANSLATIONS if kind == "target" else set()
    source = only(source) if kind == "target" else last_given(source)
    tables = read_tables(source, config, labelled=kind in ("class", "score"), headings=headings)
    if kind == "class" and config.label_columns:
        tables = [with_label_lists(table, config.label_columns) for table in tables]
        config = dataclasses.replace(config, label=LISTED)
    dataset = Dataset(source)
    for table in tables:
        _add_table(dataset, table, config, kind, usual or Columns())
    dataset.close(config.skip_bad_rows)
    if dataset.multi_label:
        _settle_label_sets(dataset)
    elif kind == "class":
        _merge_spellings(dataset)
    elif kind == "score":
        _parse_scores(dataset, config.decimal)
    return dataset


def settle_columns(
    reading: Reading, table: Table, config: DataConfig, kind: LabelKind | None, usual: Columns
) -> tuple[list[int], int | None]:
    """Choose a table's columns as `choose_columns` does, check them, and note them."""
    usual = usual if usual.text else reading.columns
    text, label = choose_columns(table, config, kind, usual)
    columns = Columns(
        tuple(table.columns[index] for index in text),
        None if label is None else table.columns[label],
    )
    if usual.text and len(text) != len(usual.text):
        found, wanted = ("a pair", "one text") if len(text) == 2 else ("one text", "a pair")
        raise NlmError(
            f"{table.path} gives {found} in each row ({listing(columns.text)}), but the training "
            f"data has {wanted} ({listing(usual.text)}).\nChoose the columns with --text."
        )
    reading.columns = columns
    reading.notes.append(
        f"text: column {' and '.join(map(repr, columns.text))}"
        + (f"; {'target' if kind == 'target' else 'label'}: {columns.label!r}" if kind else "")
    )
    return text, label


def _add_table(
    dataset: Dataset, table: Table, config: DataConfig, kind: LabelKind, usual: Columns
) -> None:
    dataset.notes.append(", ".join(table.notes))
    text, label = settle_columns(dataset, table, config, kind, usual)
    assert label is not None
    separator = config.label_separator
    if kind == "class" and not dataset.examples and separator != "none":
        dataset.multi_label = bool(separator) or holds_lists(table.values(label))
    if dataset.multi_label:
        _add_label_sets(dataset, table, text, label, separator)
        return
    for row in table.rows:
        if reason := _problem(row, text, label, kind, lists_are_text=separator == "none"):
            shown = excerpt(row.cells[label]) if reason == NOT_A_NUMBER else ""
            dataset.skipped.append(BadRow(table.path, row.line, reason, shown))
        else:
            texts = tuple(row.cells[index] for index in text)
            dataset.examples.append(Example(texts, row.cells[label], table.path, row.line))


def _add_label_sets(
    dataset: Dataset, table: Table, text: list[int], label: int, separator: str | None
) -> None:
    sets = [None if row.problem else label_set(row.cells[label], separator) for row in table.rows]
    dataset.notes.append("a text may have several labels, or none")
    if classes := flag_count(sets):
        dataset.notes.append(
            "each list has a 0 or 1 for every class, and these are numbered from 0"
        )
        sets = [flagged(s) if s and len(s) == classes and are_flags(s) else None for s in sets]
    for row, labels in zip(table.rows, sets, strict=True):
        texts = () if row.problem else tuple(row.cells[index] for index in text)
        if labels is None or not all(texts):
            why = "the labels are not a list like the others" if all(texts) else EMPTY_TEXT
            dataset.skipped.append(BadRow(table.path, row.line, row.problem or why))
        else:
            dataset.examples.append(Example(texts, labels, table.path, row.line))


def _problem(
    row: Row, text: list[int], label: int, kind: LabelKind, lists_are_text: bool
) -> str | None:
    if row.problem:
        return row.problem
    if not row.cells[label]:
        return EMPTY_TARGET if kind == "target" else EMPTY_LABEL
    if not all(row.cells[index] for index in text):
        return EMPTY_TEXT
    if kind == "score" and not is_number(row.cells[label]):
        return NOT_A_NUMBER
    is_list = row.cells[label].startswith(('["', "['", "[]"))
    if is_list and kind != "target" and not lists_are_text:
        return "the label is a list, but other rows have one class"
    return None


def _merge_spellings(dataset: Dataset) -> None:
    usual = _spellings(dataset, (example.label for example in dataset.examples))
    dataset.examples = [e._replace(label=usual[e.label]) for e in dataset.examples]
    if mark := likely_separator(set(usual.values())):
        dataset.notes.append(
            f"a label is one class; if {mark!r} parts several, --set 'data.label_separator={mark}'"
        )


def _settle_label_sets(dataset: Dataset) -> None:
    sets = [example.label for example in dataset.examples]
    usual = _spellings(dataset, (label for labels in sets for label in labels))
    dataset.examples = [
        example._replace(label=tuple(sorted_labels(map(usual.__getitem__, labels))))
        for example, labels in zip(dataset.examples, sets, strict=True)
    ]


def _spellings(dataset: Dataset, labels: Iterable[str]) -> dict[str, str]:
    usual = usual_spellings(labels)
    if merged := [f"{typed!r} as {label!r}" for typed, label in usual.items() if typed != label]:
        dataset.notes.append(f"merged spellings of labels: {listing(merged)}")
    return usual


def _parse_scores(dataset: Dataset, stated: str | None) -> None:
    """Read every score with one decimal mark: the one that fits them all."""
    readings = {
        mark: [parse_number(example.label, mark) for example in dataset.examples]
        for mark in ([stated] if stated else NUMBER)
    }
    mark = min(readings, key=lambda mark: readings[mark].count(None))
    for index, example in enumerate(dataset.examples):
        if readings[mark][index] is None:
            raise NlmError(
                f"{example.place}: {excerpt(example.label)} is not a number with a decimal {mark}."
                "\nWrite every score in the same way."
            )
    if not stated and not any(None in scores for scores in readings.values()):
        _doubt_the_mark(dataset)
    if mark == "comma":
        dataset.notes.append("scores have decimal commas")
    scores = zip(dataset.examples, readings[mark], strict=True)
    dataset.examples = [example._replace(label=score) for example, score in scores]


def _doubt_the_mark(dataset: Dataset) -> None:
    """Both fit. 1,234 could be either; so could 1.234 where semicolons stand in for commas."""
    unsure = next((example for example in dataset.examples if {*example.label} & {*",."}), None)
    if unsure is None:
        return
    mark, other = ("comma", "point") if "," in unsure.label else ("point", "comma")
    if mark == "comma" or any(describe_delimiter(";") in note for note in dataset.notes):
        raise NlmError(
            f"{unsure.place}: the {mark} in {unsure.label} could mark decimals or thousands.\n"
            f"Pass --decimal {mark}, or --decimal {other} if it marks thousands."
        )
    dataset.notes.append(f"{unsure.label} is a fraction; if it is thousands, pass --decimal comma")
