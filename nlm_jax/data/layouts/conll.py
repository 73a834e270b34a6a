"""CoNLL's layout: a word on each line, its tags beside it, and a blank line after a sentence.

The tags mark entities, in any of the usual schemes.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import names
from nlm_jax.data.formats.names import name_key
from nlm_jax.data.formats.text import TextFile, composed
from nlm_jax.data.layouts.columns import find_column, stated_column, unclear
from nlm_jax.data.reading import Row, Table

CONLL = "CoNLL columns"
CONLL_U = 10  # columns
NOT_A_WORD = re.compile(r"-DOCSTART-|# *[\w. ]+ = |# (newdoc|newpar)|\d+[-.]\d+\t(?:.*\t){8}")
RAGGED = "the line does not have a word and its tags, as the others do"
OUTSIDE = "O"
# IOB1, IOB2 and BIOES; BILOU and BMES, which spell the last in other letters.
PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([BIES])")
SAME_AS = {"L": "E", "U": "S", "M": "I"}
UNNAMED = "entity"  # the type where tags are bare letters: B, I and O


class Entity(NamedTuple):
    start: int
    end: int  # just past its last word, or character
    label: str


class Sentence(NamedTuple):
    path: str
    line: int  # its first or, with a problem, the one that has it
    words: list[str]
    tags: list[str]
    problem: str | None = None
    text: str = ""  # with each word's place in it, where the file has the text as it was written
    places: tuple[tuple[int, int], ...] = ()


class Sentences(NamedTuple):
    sentences: list[Sentence]
    notes: list[str]


def looks_like_conll(text: str) -> bool:
    """Tell CoNLL from plain lines by its even columns, with entities' tags or in blocks."""
    blocks, width = _blocks(text[:20_000].split("\n"))
    rows = [row.cells for block in blocks for row in block]
    even = [cells for cells in rows if len(cells) == width]
    if len(even) <= 0.9 * len(rows) or any(len(" ".join(c).split()) > 2 * width for c in even):
        return False
    tags = (cells for cells in zip(*even, strict=True) if {*cells} != {"I"})
    in_blocks = len(blocks) > 1 and len(rows) > 2 * len(blocks)
    is_conll_u = width == CONLL_U and even[0][0] == "1"
    headed = has_a_word_in_each_row(Table("", even[0], []))
    return in_blocks or is_conll_u or headed or (width > 1 and any(map(_are_entity_tags, tags)))


def read_conll(file: TextFile, config: DataConfig, *, labelled: bool) -> Sentences:
    blocks, width = _blocks(file)
    if not blocks:
        return Sentences([], [file.encoding])
    if (named := config.header) is None:
        keys = set(map(name_key, blocks[0][0].cells))
        named = bool(keys & (names.WORD | names.WORDS) and keys & names.TAGS)
    columns = blocks[0][0].cells if named else tuple(str(number + 1) for number in range(width))
    if named:
        blocks = [block for block in (blocks[0][1:], *blocks[1:]) if block]
    table = Table(str(file.path), columns, [], named, [file.encoding, CONLL])
    return read_word_rows(table, config, labelled=labelled, blocks=blocks)


def has_a_word_in_each_row(table: Table) -> bool:
    """Tell whether each row has a word and its sentence's number, in place of blank lines."""
    keys = set(map(name_key, table.columns))
    return bool(keys & names.WORD and keys & names.SENTENCE_NUMBER)


def read_word_rows(
    table: Table, config: DataConfig, *, labelled: bool, blocks: Sequence[list[Row]] = ()
) -> Sentences:
    """Join rows into sentences. `blocks` are the rows between blank lines, if a file has any."""
    blocks = blocks or [table.rows]

    def is_sound(row: Row) -> bool:
        return len(row.cells) == len(table.columns) and not row.problem

    table = dataclasses.replace(table, rows=list(filter(is_sound, itertools.chain(*blocks))))
    word = _word_column(table, config)
    tag = _tag_column(table, config, word) if labelled else word
    if (number := find_column(table, [names.SENTENCE_NUMBER])) not in (None, word):
        blocks = [part for block in blocks for part in _by_number(block, number or 0)]

    def sentence(block: list[Row]) -> Sentence:
        for row in block:
            if not (is_sound(row) and row.cells[word] and row.cells[tag]):
                return Sentence(table.path, row.line, [], [], RAGGED)
        words, tags = ([row.cells[column] for row in block] for column in (word, tag))
        if not (has_spaces and all(len(word) == 1 for word in words)):
            return Sentence(table.path, block[0].line, words, tags)
        kept = [at for at, character in enumerate(words) if character != " "]
        chosen = [words[at] for at in kept], [tags[at] for at in kept]
        places = tuple((at, at + 1) for at in kept)
        return Sentence(table.path, block[0].line, *chosen, None, "".join(words), places)

    has_spaces = " " in table.values(word)
    chosen = f"words: column {table.columns[word]!r}; tags: {table.columns[tag]!r}"
    return Sentences(list(map(sentence, blocks)), [", ".join(table.notes), chosen])


def _by_number(rows: list[Row], column: int) -> list[list[Row]]:
    """Group rows by their sentence's number. A row with none belongs to the sentence above it."""
    sentences: list[list[Row]] = []
    last = ""
    for row in rows:
        number = "".join(row.cells[column : column + 1]) or last
        if number != last or not sentences:
            sentences.append([])
        sentences[-1].append(row)
        last = number
    return sentences


def _blocks(text: Iterable[str]) -> tuple[list[list[Row]], int]:
    """Return the sentences, and the usual number of columns."""
    lines = list(map(composed, text))
    filled = [line for line in lines if line.strip()]
    # Only where tabs part the columns may a word hold a space. Other spaces belong to words.
    gap = " *\t *" if sum("\t" in line.strip() for line in filled) > len(filled) / 2 else "[ \t]+"
    rows = (
        Row(number, _cells(line, gap))
        for number, line in enumerate(lines, start=1)
        if not NOT_A_WORD.match(line)
    )
    blocks = [list(run) for kept, run in itertools.groupby(rows, lambda r: bool(r.cells)) if kept]
    widths = Counter(len(row.cells) for b in blocks for row in b if row.cells[0][:1] != "#")
    width = max(widths, key=widths.__getitem__, default=1)

    def is_comment(row: Row) -> bool:  # but a # may be a word
        return row.cells[0][:1] == "#" and (len(row.cells) != width or row.cells[-1].isdigit())

    sentences = (list(itertools.dropwhile(is_comment, block)) for block in blocks)
    return list(filter(None, sentences)), width


def _cells(line: str, gap: str) -> tuple[str, ...]:
    """Split a line. A space before the first tab is a cell, as in a file of single characters."""
    cells = tuple(re.split(gap, line.strip(" \t"))) if line.strip() else ()
    return (" ", *cells) if cells and line.startswith(" \t") else cells


def _word_column(table: Table, config: DataConfig) -> int:
    """Find the words: as stated, by name, or in the first column without numbers or tags."""
    if config.text:
        return stated_column(table, config.text[0], "--text")
    if (named := find_column(table, [names.WORD, *names.WORD_LISTS])) is not None:
        return named
    columns = map(table.values, range(len(table.columns) - 1))
    others = (all(map(str.isdigit, cells)) or _are_entity_tags(cells) for cells in columns)
    return [*others, False].index(False)


def _tag_column(table: Table, config: DataConfig, word: int) -> int:
    """Find the tags: as stated, by name, by entities' prefixes, or in the only other column."""
    if config.label:
        return stated_column(table, config.label, "--label")
    keys = [name_key(name) for name in table.columns]
    others = [i for i in range(len(keys)) if i > word or not all(map(str.isdigit, table.values(i)))]
    others = [index for index in others if index != word]
    found = [i for i in others if keys[i] in names.TAGS or _are_entity_tags(table.values(i))]
    if not found and len(others) != 1:
        raise unclear(table, "it is not clear which column holds the tags", "--label")
    return _outermost(table, found) if found else others[0]


def _outermost(table: Table, columns: list[int]) -> int:
    """Return the last column, unless its entities are nested in an earlier one's."""
    tags = {i: [t for t in map(_usual_spelling, table.values(i)) if t != OUTSIDE] for i in columns}
    last = {tag[2:] for tag in tags[columns[-1]]}
    alike = [i for i in columns if not last or last & {tag[2:] for tag in tags[i]}]
    not_chunks = [i for i in alike if not {"B-NP", "I-NP"} & {*tags[i]}] or alike
    return max(reversed(not_chunks), key=lambda index: len(tags[index]))


def _are_entity_tags(cells: Sequence[str]) -> bool:
    marks = sum(n for cell, n in Counter(cells).items() if _marks_entities(cell))
    return marks > len(cells) / 2 and not all(map(str.isdigit, cells))


def _usual_spelling(tag: str) -> str:
    """Respell a tag: `o` and the digit 0 are O, and `b-PER` and `PER-B` are B-PER."""
    if tag == "0":
        return OUTSIDE
    if after := re.fullmatch(r"(.{2,})-([BIES])", tag):
        return f"{after[2]}-{after[1]}" if not PREFIXED.fullmatch(tag) else tag
    return tag[0].upper() + tag[1:] if re.fullmatch(r"o|[bieslu][-_].+", tag) else tag


def _marks_entities(tag: str) -> bool:
    return (tag := _usual_spelling(tag)) == OUTSIDE or bool(PREFIXED.fullmatch(tag))


def with_prefixes(counts: Counter[str]) -> dict[str, str]:
    """Spell each tag as a letter and a type. Where some have a prefix, leave out the others.

    Otherwise a run of one bare name is an entity. With no O either, bare names are like parts of
    speech, and each word is an entity of its own.
    """
    usual = {tag: _usual_spelling(tag) for tag in counts}
    inside = [tag for tag in counts if usual[tag] != OUTSIDE]
    spelled = {tag: OUTSIDE for tag in counts if usual[tag] == OUTSIDE}
    are_bare = sum(counts[tag] if _marks_entities(tag) else -counts[tag] for tag in inside) < 0
    if are_bare and not any(usual[tag].startswith(("B-", "I-")) for tag in inside):
        return spelled | {tag: f"{'I' if spelled else 'S'}-{tag}" for tag in inside}
    return spelled | {
        tag: f"{SAME_AS.get(usual[tag][0], usual[tag][0])}-{usual[tag][2:] or UNNAMED}"
        for tag in filter(_marks_entities, inside)
    }


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """Find the entities in tags. As in CoNLL's scorer, an I- that continues nothing begins one."""
    found: list[Entity] = []
    open_type = None
    for at, tag in enumerate(tags):
        letter, _, label = tag.partition("-")
        if letter in "IE" and label == open_type:
            found[-1] = found[-1]._replace(end=at + 1)
        elif tag != OUTSIDE:
            found.append(Entity(at, at + 1, label))
        open_type = label if letter in "BI" else None
    return found
