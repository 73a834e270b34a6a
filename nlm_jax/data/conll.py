"""CoNLL's layout: a word on each line, its tags beside it, and a blank line after a sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nlm_jax.config.run import DataConfig
from nlm_jax.data import names
from nlm_jax.data.columns import stated_column, unclear
from nlm_jax.data.entities import OUTSIDE, PREFIXED
from nlm_jax.data.names import name_key
from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import composed

CONLL = "CoNLL columns"
NOT_A_WORD = re.compile(r"-DOCSTART-|# *[\w. ]+ = |# (newdoc|newpar)|\d+[-.]\d+\t(?:.*\t){8}")
RAGGED = "the line does not have a word and its tags, as the others do"


class Sentence(NamedTuple):
    path: str
    line: int  # its first or, with a problem, the one that has it
    words: list[str]
    tags: list[str]
    problem: str | None = None


class Sentences(NamedTuple):
    sentences: list[Sentence]
    notes: list[str]


def looks_like_conll(text: str) -> bool:
    """As opposed to lines of plain text."""
    rows = [row for block in _blocks(text[:20_000]) for row in block]
    widths = Counter(len(row.cells) for row in rows).most_common(1)
    if not widths or widths[0][0] < 2 or widths[0][1] < 0.9 * len(rows):
        return False
    columns = zip(*(row.cells for row in rows if len(row.cells) == widths[0][0]), strict=True)
    return any(_are_entity_tags(cells) and {*cells} != {"I"} for cells in columns)


def read_conll(path: str, text: str, config: DataConfig) -> Sentences:
    blocks = _blocks(text)
    rows = [row for block in blocks for row in block]
    if not rows:
        return Sentences([], [])
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    keys = set(map(name_key, rows[0].cells))
    named = (
        bool(keys & names.WORD and keys & names.TAGS) if config.header is None else config.header
    )
    columns = rows[0].cells if named else tuple(str(number + 1) for number in range(width))
    if named:
        blocks, width = [block for block in (blocks[0][1:], *blocks[1:]) if block], len(columns)
    sound = [row for block in blocks for row in block if len(row.cells) == width]
    table = Table(path, columns, sound, named)
    word, tag = _columns(table, config)

    def sentence(block: list[Row]) -> Sentence:
        for row in block:
            if len(row.cells) != width or not (row.cells[word] and row.cells[tag]):
                return Sentence(path, row.line, [], [], RAGGED)
        words, tags = ([row.cells[column] for row in block] for column in (word, tag))
        return Sentence(path, block[0].line, words, tags)

    notes = [CONLL, f"words: column {columns[word]!r}; tags: {columns[tag]!r}"]
    return Sentences(list(map(sentence, blocks)), notes)


def _blocks(text: str) -> list[list[Row]]:
    lines = composed(text).split("\n")
    filled = [line for line in lines if line.strip()]
    # Only where tabs part the columns may a word hold a space. Other spaces belong to words.
    gap = " *\t *" if sum("\t" in line.strip() for line in filled) > len(filled) / 2 else "[ \t]+"
    rows = (
        Row(number, tuple(re.split(gap, line.strip(" \t"))) if line.strip() else ())
        for number, line in enumerate(lines, start=1)
        if not NOT_A_WORD.match(line)
    )
    return [list(run) for kept, run in itertools.groupby(rows, lambda r: bool(r.cells)) if kept]


def _columns(table: Table, config: DataConfig) -> tuple[int, int]:
    """The word's and the tag's: as stated, or the first and the last with entities' tags."""
    width = len(table.columns)
    keys = [name_key(name) if table.named else "" for name in table.columns]
    counts_words = width > 2 and all(map(str.isdigit, table.values(0)))
    word = next((i for i, key in enumerate(keys) if key in names.WORD), int(counts_words))
    word = stated_column(table, config.text[0], "--text") if config.text else word
    if config.label:
        return word, stated_column(table, config.label, "--label")
    others = [index for index in range(counts_words, width) if index != word]
    found = [i for i in others if keys[i] in names.TAGS or _are_entity_tags(table.values(i))]
    if not found and len(others) != 1:
        raise unclear(table, "it is not clear which column holds the tags", "--label")
    return word, (found or others)[-1]


def _are_entity_tags(cells: Sequence[str]) -> bool:
    return sum(cell == OUTSIDE or bool(PREFIXED.fullmatch(cell)) for cell in cells) > len(cells) / 2
