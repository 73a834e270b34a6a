"""A prompt with several choices, one of them right: SWAG's layout, CODAH's, or a list."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats import names
from nlm_jax.data.formats.locations import find_files, only
from nlm_jax.data.formats.names import name_key
from nlm_jax.data.formats.sources import NOT_FILES, holds_records, open_tables
from nlm_jax.data.formats.text import tidy
from nlm_jax.data.formats.values import loose_key, parse_list
from nlm_jax.data.layouts import token_ids
from nlm_jax.data.layouts.columns import (
    find_column,
    named_column,
    stated_column,
    unclear,
    words_in_prose,
)
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.reading import EMPTY_LABEL, EMPTY_TEXT, NO_SUCH_CHOICE, BadRow, Row, Table
from nlm_jax.errors import NlmError, excerpt

HEADINGS = set().union(*names.PROMPT, *names.CHOICE_LISTS, *names.RIGHT_CHOICE, {"ending0"})
A_CHOICE = re.compile(r"(?:ending|choice|option|answer|sol|mcanswer)(\d+|[a-j])|([a-j])")
TOO_FEW = "there are fewer than two choices"
FLAGS = "--text PROMPT, then --text for each choice"


class Choice(NamedTuple):
    text: str
    name: str  # as the B of a column answerB, if the file names its choices


BY_TEXT = "text"
# How a label may point to a choice. Of those that fit equally well, the first is taken.
SPELLINGS: dict[str, Callable[[int, Choice], str]] = {
    "name": lambda number, choice: choice.name,
    "number from 0": lambda number, choice: str(number),
    "number from 1": lambda number, choice: str(number + 1),
    "letter": lambda number, choice: chr(ord("a") + number),
    BY_TEXT: lambda number, choice: choice.text,
}


class Layout(NamedTuple):
    prompt: list[int]  # a context and a question are joined
    choices: list[int]  # or just one, which holds a list
    opening: int | None  # SWAG keeps the words with which every choice begins apart
    label: int | None

    def choices_of(self, table: Table, row: Row) -> list[Choice]:
        """Return a row's choices. It may leave the cells of the last ones empty."""
        if len(self.choices) > 1:
            found = [Choice(row.cells[i], _name_of(table.columns[i])) for i in self.choices]
        else:
            at = find_column(table, [{"choiceslabel"}])
            listed = [] if at is None else parse_list(row.cells[at]) or []
            items = parse_list(row.cells[self.choices[0]]) or []
            found = [
                _listed(item, listed[n] if n < len(listed) else "") for n, item in enumerate(items)
            ]
        while found and not found[-1].text:
            found.pop()
        return found

    def texts(self, row: Row, choices: Sequence[Choice]) -> tuple[str, ...]:
        opening = "" if self.opening is None else row.cells[self.opening]
        prompt = " ".join(filter(None, (row.cells[index] for index in self.prompt)))
        return prompt, *(text and f"{opening} {text}".lstrip() for text, _ in choices)

    def describe(self, table: Table) -> str:
        prompt = " and ".join(repr(table.columns[index]) for index in self.prompt)
        chosen = ", ".join(repr(table.columns[index]) for index in self.choices)
        opening = "" if self.opening is None else f", each after {table.columns[self.opening]!r}"
        label = "" if self.label is None else f"; label: {table.columns[self.label]!r}"
        return f"prompt: column {prompt}; choices: {chosen}{opening}{label}"


def read_choices(source: Source, config: DataConfig) -> Dataset:
    """Read examples whose texts are a prompt and its choices, which the label counts from 0."""
    dataset = Dataset(only(source))
    tables = open_tables(dataset.source, config, labelled=True, headings=HEADINGS)
    for table in map(Table.whole, tables):
        layout = find_layout(table, config, labelled=True)
        assert layout.label is not None
        choices = [[] if row.problem else layout.choices_of(table, row) for row in table.rows]
        spelling, rights = _right_choices(table, layout.label, choices)
        dataset.notes += [", ".join(table.notes), layout.describe(table)]
        dataset.notes.append(f"a label is the right choice's {spelling}")
        for row, options, right in zip(table.rows, choices, rights, strict=True):
            if problem := row.problem or _problem(row, layout, options, right):
                shown = excerpt(row.cells[layout.label]) if problem == NO_SUCH_CHOICE else ""
                dataset.skipped.append(BadRow(table.path, row.line, problem, shown))
            else:
                texts = layout.texts(row, options)
                dataset.examples.append(Example(texts, right, table.path, row.line))
    dataset.close(config.skip_bad_rows)
    return dataset


def holds_choices(source: Source, config: DataConfig) -> bool:
    """Tell whether a source is a table with a prompt and choices, rather than a corpus."""
    name = only(source)
    if len(config.text) == 1 or Path(name).suffix.lower() in token_ids.SUFFIXES:
        return False
    if not (name.startswith(NOT_FILES) or holds_records(find_files(name)[0], config)):
        return False
    try:
        table = next(open_tables(name, config, labelled=True, headings=HEADINGS))
        layout = find_layout(table, config, labelled=not table.named)
    except NlmError:
        return False
    return any(len(layout.choices_of(table, row)) > 1 for row in table.rows if not row.problem)


def _problem(row: Row, layout: Layout, choices: list[Choice], right: int | None) -> str | None:
    if len(choices) < 2:
        return TOO_FEW
    if not all(layout.texts(row, choices)):
        return "a choice is empty" if layout.texts(row, [])[0] else EMPTY_TEXT
    if not row.cells[layout.label or 0]:
        return EMPTY_LABEL
    return NO_SUCH_CHOICE if right is None else None


def _right_choices(
    table: Table, label: int, choices: Sequence[list[Choice]]
) -> tuple[str, list[int | None]]:
    """Return the spelling that fits most rows, and the choice that each label names in it."""

    def place(spell: Callable[[int, Choice], str], row: Row, options: list[Choice]) -> int | None:
        keys = [loose_key(spell(number, choice)) for number, choice in enumerate(options)]
        key = loose_key(row.cells[label]) if options else ""
        return keys.index(key) if key and key in keys else None

    readings = {
        name: [place(spell, row, options) for row, options in zip(table.rows, choices, strict=True)]
        for name, spell in SPELLINGS.items()
    }
    best = min(readings, key=lambda name: readings[name].count(None))
    if None not in readings[BY_TEXT] and readings[BY_TEXT] != readings[best]:
        raise NlmError(
            f"{table.path}: a label could be the right choice's {best}, or its text.\n"
            "Write the labels as letters, with A for the first choice."
        )
    return best, readings[best]


def _name_of(column: str) -> str:
    found = A_CHOICE.fullmatch(name_key(column))
    return (found[1] or found[2]) if found else ""


def _listed(item: object, name: object) -> Choice:
    if isinstance(item, dict):
        return _listed(str(item.get("text") or ""), item.get("label"))
    return Choice(tidy(str(item or "")), str(name or ""))


def find_layout(table: Table, config: DataConfig, labelled: bool) -> Layout:
    stated = [stated_column(table, name, FLAGS) for name in config.text]
    last = len(table.columns) - 1
    label = None
    if labelled and (table.named or config.label):
        label = named_column(table, config.label, names.RIGHT_CHOICE, "--label")
    elif not table.named and _are_short(table.values(last)):
        # With nothing to say so, it is a label only if it does not look like the choice before it.
        label = last if labelled or not _are_short(table.values(last - 1)) else None
    elif labelled:
        raise unclear(table, "no column looks like the label", "--label")

    keys = [name_key(name) for name in table.columns]
    if len(stated) > 1:
        prompt, choices = stated[:1], stated[1:]
    elif table.named:
        prompt = stated or [named_column(table, None, names.PROMPT, FLAGS)]
        context = None if stated else find_column(table, names.BEFORE_A_QUESTION)
        if context is not None and keys[prompt[0]] == "question":
            prompt.insert(0, context)
        choices = [i for i, name in enumerate(table.columns) if _name_of(name) and i not in prompt]
        if (listed := find_column(table, names.CHOICE_LISTS)) is not None:
            choices = [listed]
    else:  # as in CODAH: perhaps a category, then the prompt, the choices and the label
        prose = (i for i in range(last) if words_in_prose(table.values(i)) >= 2)
        prompt = stated or [next(prose, last)]
        choices = list(range(prompt[0] + 1, last + 1))
    if not (choices := [index for index in choices if index != label]):
        raise unclear(table, "it is not clear which columns hold the choices", FLAGS)
    opening = keys.index("sent2") if keys[prompt[0]] == "sent1" and "sent2" in keys else None
    return Layout(prompt, choices, opening, label if labelled else None)


def _are_short(cells: list[str]) -> bool:
    """Tell whether most cells are one character, as the number or letter of a choice is."""
    return sum(len(loose_key(cell)) == 1 for cell in cells) > len(cells) / 2
