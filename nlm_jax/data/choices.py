"""A prompt with several choices, one of them right: SWAG's layout, CODAH's, or a list."""

import re
from typing import NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data import names
from nlm_jax.data.columns import (
    find_column,
    named_column,
    stated_column,
    unclear,
    words_in_prose,
)
from nlm_jax.data.examples import Dataset, Example
from nlm_jax.data.locations import only
from nlm_jax.data.names import name_key
from nlm_jax.data.reading import EMPTY_LABEL, EMPTY_TEXT, NO_SUCH_CHOICE, BadRow
from nlm_jax.data.sources import read_tables
from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import tidy
from nlm_jax.data.values import label_key, parse_list

HEADINGS = set().union(*names.PROMPT, *names.CHOICE_LISTS, *names.RIGHT_CHOICE, {"ending0"})
A_CHOICE = re.compile(r"(ending|choice|option|answer|sol|mcanswer)(\d+|[a-j])|[a-j]")
FLAGS = "--text PROMPT, then --text for each choice"


class Layout(NamedTuple):
    prompt: int
    choices: list[int]  # or just one, which holds a list
    opening: int | None  # SWAG keeps the words with which every choice begins apart
    label: int | None

    def texts(self, row: Row) -> tuple[str, ...]:
        """The prompt, then the choices. A row may leave the last choices' cells empty."""
        choices = [row.cells[index] for index in self.choices]
        if len(choices) == 1:
            choices = [tidy(str(item or "")) for item in parse_list(choices[0]) or ()]
        while choices and not choices[-1]:
            choices.pop()
        opening = "" if self.opening is None else row.cells[self.opening]
        return row.cells[self.prompt], *(c and f"{opening} {c}".lstrip() for c in choices)

    def describe(self, table: Table) -> str:
        chosen = ", ".join(repr(table.columns[index]) for index in self.choices)
        opening = "" if self.opening is None else f", each after {table.columns[self.opening]!r}"
        label = "" if self.label is None else f"; label: {table.columns[self.label]!r}"
        return f"prompt: column {table.columns[self.prompt]!r}; choices: {chosen}{opening}{label}"


def read_choices(source: Source, config: DataConfig) -> Dataset:
    """Each example's texts are the prompt and the choices, and its label counts them from 0."""
    source = only(source)
    tables = read_tables(source, config, labelled=True, headings=HEADINGS)
    return choices_in(source, tables, config, labelled=True)


def choices_in(source: str, tables: list[Table], config: DataConfig, labelled: bool) -> Dataset:
    dataset = Dataset(source)
    for table in tables:
        layout = _layout(table, config, labelled)
        dataset.notes += [", ".join(table.notes), layout.describe(table)]
        for row in table.rows:
            found = row.problem or _example(table.path, row, layout)
            if isinstance(found, str):
                dataset.skipped.append(BadRow(table.path, row.line, found))
            else:
                dataset.examples.append(found)
    dataset.close(config.skip_bad_rows, skippable=labelled)
    return dataset


def _example(path: str, row: Row, layout: Layout) -> Example | str:
    """Or what is wrong with the row."""
    texts = layout.texts(row)
    if len(texts) < 3:
        return "there are fewer than two choices"
    if layout.label is None:
        return Example(texts, None, path, row.line)
    if not all(texts):
        return EMPTY_TEXT
    if not (key := label_key(row.cells[layout.label])):
        return EMPTY_LABEL
    numbers = range(len(texts) - 1)
    spellings = map(str, numbers), (chr(ord("a") + n) for n in numbers), map(label_key, texts[1:])
    for spelled in map(list, spellings):
        if key in spelled:
            return Example(texts, spelled.index(key), path, row.line)
    return NO_SUCH_CHOICE


def _layout(table: Table, config: DataConfig, labelled: bool) -> Layout:
    stated = [stated_column(table, name, FLAGS) for name in config.text]
    last = len(table.columns) - 1
    label = None
    if labelled and (table.named or config.label):
        label = named_column(table, config.label, names.RIGHT_CHOICE, "--label")
    elif not table.named and _are_short(table.values(last)):
        label = last
    elif labelled:
        raise unclear(table, "no column looks like the label", "--label")

    keys = [name_key(name) for name in table.columns]
    if len(stated) > 1:
        prompt, choices = stated[0], stated[1:]
    elif table.named:
        prompt = named_column(table, next(iter(config.text), None), names.PROMPT, FLAGS)
        choices = [i for i, key in enumerate(keys) if A_CHOICE.fullmatch(key) and i != prompt]
        if (listed := find_column(table, names.CHOICE_LISTS)) is not None:
            choices = [listed]
    else:  # as in CODAH: perhaps a category, then the prompt, the choices and the label
        prose = (i for i in range(last) if words_in_prose(table.values(i)) >= 2)
        prompt = stated[0] if stated else next(prose, last)
        choices = list(range(prompt + 1, last + 1))
    if not (choices := [index for index in choices if index != label]):
        raise unclear(table, "it is not clear which columns hold the choices", FLAGS)
    opening = keys.index("sent2") if keys[prompt] == "sent1" and "sent2" in keys else None
    return Layout(prompt, choices, opening, label if labelled else None)


def _are_short(cells: list[str]) -> bool:
    """As the number or letter of a choice is."""
    return sum(len(label_key(cell)) == 1 for cell in cells) > len(cells) / 2
