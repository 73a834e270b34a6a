"""Texts with their labels, checked row by row."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig
from nlm_jax.data.columns import Columns, LabelKind, choose_columns
from nlm_jax.data.delimited import TOO_MANY_CELLS
from nlm_jax.data.quoting import OPEN_QUOTE
from nlm_jax.data.sources import read_tables
from nlm_jax.data.table import Row, Table
from nlm_jax.data.values import NUMBER, is_number, parse_number, usual_spellings
from nlm_jax.errors import NlmError, excerpt, listing, suggestion

LABEL_KINDS: dict[str, LabelKind] = {"classify": "class", "regress": "score"}
EMPTY_LABEL = "the label is empty"
NOT_A_NUMBER = "the label is not a number"
REMEDIES = {
    NOT_A_NUMBER: "Mend the scores, or use the classify task if the labels are classes",
    EMPTY_LABEL: "Fill the labels in",
    TOO_MANY_CELLS: "Put quotes around any text that holds the delimiter",
    OPEN_QUOTE: "Pass --quoted if those lines are one text. If not, mend the quote",
}


class Example(NamedTuple):
    texts: tuple[str, ...]  # one text, or a pair
    label: Any  # a class's name, a score, or None
    path: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


class BadRow(NamedTuple):
    path: str
    line: int
    reason: str


@dataclass
class Dataset:
    source: str
    columns: Columns = field(default_factory=Columns)
    examples: list[Example] = field(default_factory=list)
    skipped: list[BadRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def describe(self) -> str:
        """What was read, and how, in lines for a person."""
        reasons = Counter(row.reason for row in self.skipped)
        lines = [
            f"{self.source}: {len(self.examples):,} rows",
            *(f"  {note}" for note in dict.fromkeys(self.notes)),
            *(
                f"  skipped {count:,} where {reason}: line "
                + listing(row.line for row in self.skipped if row.reason == reason)
                for reason, count in reasons.items()
            ),
        ]
        return "\n".join(lines)

    def fingerprint(self) -> str:
        """A digest of the examples alone, so that moving or re-saving a file does not change it."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(ascii((example.texts, example.label)).encode())
        return digest.hexdigest()


def label_kind(task: str) -> LabelKind:
    """What a task's files hold. This is apart from the tasks, so that reading needs no JAX."""
    if task not in LABEL_KINDS:
        raise NlmError(f"{task} is not a task. {suggestion(task, LABEL_KINDS)}")
    return LABEL_KINDS[task]


def read_dataset(
    source: str, config: DataConfig, kind: LabelKind | None, usual: Columns | None = None
) -> Dataset:
    """Read a source's examples, with labels of this `kind` or none."""
    return to_dataset(source, read_tables(source, config, labelled=bool(kind)), config, kind, usual)


def to_dataset(
    source: str,
    tables: Iterable[Table],
    config: DataConfig,
    kind: LabelKind | None,
    usual: Columns | None = None,
) -> Dataset:
    """Where the user names no columns, those called as in `usual` are tried first."""
    dataset = Dataset(source)
    for table in tables:
        _add_table(dataset, table, config, kind, usual if usual and usual.text else dataset.columns)
    if dataset.skipped and not (config.skip_bad_rows and dataset.examples):
        _refuse_bad_rows(dataset.skipped, skippable=bool(kind and dataset.examples))
    if kind == "class":
        _merge_spellings(dataset)
    elif kind == "score":
        _parse_scores(dataset, config.decimal)
    return dataset


def _add_table(
    dataset: Dataset, table: Table, config: DataConfig, kind: LabelKind | None, usual: Columns
) -> None:
    if all(row.problem for row in table.rows):
        _refuse_bad_rows([BadRow(table.path, r.line, str(r.problem)) for r in table.rows], False)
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
    dataset.columns = columns
    chosen = f"text: column {' and '.join(map(repr, columns.text))}"
    dataset.notes += [
        ", ".join(table.notes),
        chosen + (f"; label: {columns.label!r}" if kind else ""),
    ]

    for row in table.rows:
        if reason := _problem(row, text, label, kind):
            dataset.skipped.append(BadRow(table.path, row.line, reason))
        else:
            texts = tuple(row.cells[index] for index in text)
            value = None if label is None else row.cells[label]
            dataset.examples.append(Example(texts, value, table.path, row.line))


def _problem(row: Row, text: list[int], label: int | None, kind: LabelKind | None) -> str | None:
    if row.problem or label is None:  # without labels, even an empty text gets its prediction
        return row.problem
    if not row.cells[label]:
        return EMPTY_LABEL
    if not all(row.cells[index] for index in text):
        return "the text is empty"
    if kind == "score" and not is_number(row.cells[label]):
        return NOT_A_NUMBER
    if row.cells[label].startswith(('["', "['", "[]")):
        return "the label is a list, not one class"
    return None


def _refuse_bad_rows(rows: Sequence[BadRow], skippable: bool) -> None:
    first = rows[0]
    lines = [row.line for row in rows if (row.path, row.reason) == (first.path, first.reason)]
    alike = f" ({len(lines):,} such rows: {listing(lines)})" if len(lines) > 1 else ""
    rest = len(rows) - len(lines)
    others = f" {rest:,} other row(s) are bad too." if rest else ""
    remedy = REMEDIES.get(first.reason, "Mend the file")
    raise NlmError(
        f"{first.path}, line {first.line}: {first.reason}{alike}.{others}\n"
        f"{remedy}{', or pass --skip-bad-rows' if skippable else ''}."
    )


def _merge_spellings(dataset: Dataset) -> None:
    usual = usual_spellings(example.label for example in dataset.examples)
    if merged := [f"{typed!r} as {label!r}" for typed, label in usual.items() if typed != label]:
        dataset.notes.append(f"merged spellings of labels: {listing(merged)}")
        dataset.examples = [e._replace(label=usual[e.label]) for e in dataset.examples]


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
    # 1.234 is a fraction unless other rows say otherwise, but 1,234 could be either.
    unsure = next((example for example in dataset.examples if "," in example.label), None)
    if unsure and not stated and not any(None in scores for scores in readings.values()):
        raise NlmError(
            f"{unsure.place}: the comma in {unsure.label} could mark decimals or thousands.\n"
            "Pass --decimal comma, or --decimal point if it marks thousands."
        )
    if mark == "comma":
        dataset.notes.append("scores have decimal commas")
    scores = zip(dataset.examples, readings[mark], strict=True)
    dataset.examples = [example._replace(label=score) for example, score in scores]
