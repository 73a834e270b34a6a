"""Sentences with a tag on each word: CoNLL columns, or records with two lists or with spans."""

import ast
import bisect
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats import names
from nlm_jax.data.formats.locations import only
from nlm_jax.data.formats.screening import as_annotated
from nlm_jax.data.formats.sources import open_tables_or_texts
from nlm_jax.data.formats.text import TextFile, composed, tidy, verbatim
from nlm_jax.data.formats.values import parse_list
from nlm_jax.data.layouts import conll
from nlm_jax.data.layouts.columns import choose_columns, named_column, stated_column
from nlm_jax.data.layouts.conll import OUTSIDE, Entity, Sentence, Sentences
from nlm_jax.data.layouts.examples import Dataset, Example, spellings
from nlm_jax.data.reading import (
    EMPTY_TEXT,
    MISPLACED_SPAN,
    NUMBERED_TAGS,
    BadRow,
    Columns,
    Row,
    Table,
)
from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.scripts import WORD

UNITS = ("characters", "utf-16")
TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")  # in UTF-16, by which JavaScript counts
LABEL_KEYS = ("label", "type", "entity_group", "entity", "tag")
MISFITS_OF_A_PROBLEM = 10  # A span that cannot be right counts as so many edges inside words.


class Tagging(NamedTuple):
    """A tagging is the label of a text. Both fields count characters."""

    words: tuple[tuple[int, int], ...]
    entities: tuple[Entity, ...]


class Marks(NamedTuple):
    spans: list[Entity]
    texts: set[str]  # what the file says that the spans hold, where it says so


def read_tagged(source: Source, config: DataConfig) -> Dataset:
    dataset = Dataset(only(source))
    headings = names.WORDS | names.TAGS
    sentences: list[Sentence] = []
    for part in open_tables_or_texts(dataset.source, config, headings, labelled=True):
        found, notes = _sentences_in(part, config)
        sentences += found
        dataset.notes += notes
    if not sentences:
        raise NlmError(f"{dataset.source} has no sentences.\nGive a file of words and tags.")

    spelled = conll.with_prefixes(Counter(tag for sentence in sentences for tag in sentence.tags))
    found_types = (spelled.get(tag, OUTSIDE)[2:] for s in sentences for tag in s.tags)
    types = spellings(dataset, found_types, config)
    spelled = {tag: ours[:2] + types[ours[2:]] for tag, ours in spelled.items()}
    for sentence in sentences:
        if problem := sentence.problem or _problem(sentence, spelled):
            dataset.skipped.append(BadRow(sentence.path, sentence.line, problem))
        else:
            dataset.examples.append(_example(sentence, [spelled[tag] for tag in sentence.tags]))
    dataset.close(config.skip_bad_rows)
    return dataset


def _sentences_in(part: Table | TextFile, config: DataConfig) -> Sentences:
    if isinstance(part, TextFile):
        return conll.read_conll(part, config, labelled=True)
    if conll.has_a_word_in_each_row(part := as_annotated(part.whole(), config)):
        return conll.read_word_rows(part, config, labelled=True)
    every = range(len(part.columns))
    asked = [stated_column(part, config.label, "--label")] if config.label else every
    with_spans = (i for i in asked if any(m and m.spans for m in map(_marks_in, part.values(i))))
    if (spans := next(with_spans, None)) is not None:
        text = choose_columns(part, config, None, Columns())[0][0]
        return _read_spans(part, text, spans, config.offsets)
    words = named_column(part, next(iter(config.text), None), names.WORD_LISTS, "--text")
    tags = named_column(part, config.label, names.TAG_LISTS, "--label")
    found = list(_records(part, words, tags))
    if len(found) > 1 and all(len(s.words) == 1 for s in found if s.words):
        raise NlmError(
            f"{part.path} has one word in each row, and no sentences.\nGive a sentence in each "
            "row, or call the columns word, tag and sentence_id."
        )
    chosen = f"words: column {part.columns[words]!r}; tags: {part.columns[tags]!r}"
    return Sentences(found, [", ".join(part.notes), chosen])


def _records(table: Table, *columns: int) -> Iterator[Sentence]:
    for row in table.rows:
        words, tags = ([], []) if row.problem else (_items_in(row.cells[i]) for i in columns)
        yield Sentence(table.path, row.line, words, tags, row.problem)


def _items_in(cell: str) -> list[str]:
    """Return the items of a list, or of a text with spaces between them."""
    items = parse_list(cell)
    return cell.split() if items is None else [tidy(str(item or "")) for item in items]


def _problem(sentence: Sentence, spelled: dict[str, str]) -> str | None:
    if not any(sentence.words):
        return EMPTY_TEXT
    if any(tag.startswith(("['", "{'", "[{", "[[", "[(")) for tag in sentence.tags):
        return "the tags are neither a name for each word, nor spans"
    if len(sentence.tags) != len(sentence.words) or not all(sentence.tags):
        return "there is not one tag for each word"
    if all(map(str.isdigit, sentence.tags)) and ({*sentence.tags} != {"0"} or "1" in spelled):
        return NUMBERED_TAGS
    if stray := next((tag for tag in sentence.tags if tag not in spelled), None):
        return f"the tag {stray!r} is not O, and has no prefix such as B- or I-"
    return None


def _example(sentence: Sentence, tags: list[str]) -> Example:
    starts = itertools.accumulate((len(word) + 1 for word in sentence.words), initial=0)
    words = tuple((at, at + len(word)) for at, word in zip(starts, sentence.words, strict=False))
    words = sentence.places or words
    text = sentence.text or " ".join(sentence.words)
    label = Tagging(words, tuple(in_characters(conll.entities_in(tags), words)))
    return Example((text,), label, sentence.path, sentence.line)


def in_characters(entities: Iterable[Entity], words: Sequence[tuple[int, int]]) -> list[Entity]:
    return [Entity(words[e.start][0], words[e.end - 1][1], e.label) for e in entities]


def _marks_in(cell: str) -> Marks | None:
    """Parse spans as doccano, Prodigy and Label Studio write them, or else return None."""
    if not cell.startswith(("[[", "[{", "[(", "[ ", "[\n")):
        return Marks([], set()) if cell in ("", "[]") else None
    try:  # pandas writes a list into a CSV cell in Python's notation.
        items = parse_list(cell) or ast.literal_eval(cell)
        texts = {str(i["text"]).strip() for i in items if isinstance(i, dict) and "text" in i}
        return Marks(sorted(set(map(_span, items))), texts)
    except (KeyError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        return None


def _span(item: Any) -> Entity:
    if isinstance(item, dict):
        (label,) = item.get("labels") or [item[key] for key in LABEL_KEYS if key in item][:1]
        edges = (item.get(f"{key}_offset", item.get(key)) for key in ("start", "end"))
        item = [*(item["span"] if isinstance(item.get("span"), list | tuple) else edges), label]
    start, end, label = item if isinstance(item, list | tuple) else ()
    return Entity(int(start), int(end), tidy(str(label)))


def _read_spans(table: Table, text: int, spans: int, unit: str | None) -> Sentences:
    rows = [(row, None if row.problem else _marks_in(row.cells[spans])) for row in table.rows]
    unit = unit or _unit_of(table.path, rows, text)
    found = [_cut(table.path, row, marks, text, unit) for row, marks in rows]
    chosen = f"text: column {table.columns[text]!r}; spans: {table.columns[spans]!r}"
    return Sentences(found, [", ".join(table.notes), f"{chosen}, counted in {unit}"])


def _unit_of(path: str, rows: Iterable[tuple[Row, Marks | None]], text_column: int) -> str:
    """Find the unit in which the spans that follow an emoji fit their words best."""
    misfits = dict.fromkeys(UNITS, 0)
    doubtful = None
    for row, marks in rows:
        if not marks or not (emoji := TWO_UNITS.search(text := verbatim(row.cells[text_column]))):
            continue
        if any(span.end > emoji.start() for span in marks.spans):
            doubtful = doubtful or (row.line, emoji[0])
            for unit in UNITS:
                spans = _recounted(marks.spans, text, unit)
                misfits[unit] += _misfits(spans, text)
                if _span_problem(spans, text, marks.texts):
                    misfits[unit] += MISFITS_OF_A_PROBLEM
    fewest, most = sorted(misfits.values())
    if doubtful and most <= 2 * fewest:
        raise NlmError(
            f"{path}, line {doubtful[0]}: the offsets could count the emoji {doubtful[1]} as "
            "one character, as Python does, or as two, as doccano does.\n"
            "Pass --set data.offsets=characters, or --set data.offsets=utf-16."
        )
    return min(UNITS, key=misfits.__getitem__)


def _recounted(spans: Sequence[Entity], text: str, unit: str) -> list[Entity]:
    """Return spans that count in `unit` as spans of characters."""
    if unit == "characters":
        return list(spans)
    seconds = [found.start() + n + 1 for n, found in enumerate(TWO_UNITS.finditer(text))]
    before = partial(bisect.bisect_left, seconds)
    return [Entity(start - before(start), end - before(end), name) for start, end, name in spans]


def _misfits(spans: Sequence[Entity], text: str) -> int:
    """Count the edges of spans that are not those of words."""
    words = [word.span() for word in re.finditer(rf"{TWO_UNITS.pattern}|{WORD}", text)]
    starts, ends = {start for start, _ in words}, {end for _, end in words}
    return sum((span.start not in starts) + (span.end not in ends) for span in spans)


def _edges(spans: Sequence[Entity], text: str) -> list[int]:
    return [0, *(edge for span in spans for edge in span[:2]), len(text)]


def _span_problem(spans: Sequence[Entity], text: str, stated: set[str]) -> str | None:
    marked = {text[span.start : span.end].strip() for span in spans}
    if (edges := _edges(spans, text)) != sorted(edges) or not all(marked):
        return "a span overlaps another, or is not in the text"
    return MISPLACED_SPAN if stated - marked else None


def _cut(path: str, row: Row, marks: Marks | None, text_column: int, unit: str) -> Sentence:
    """Cut a row's text into words, and also wherever a span starts or ends."""
    if marks is None:
        return Sentence(path, row.line, [], [], row.problem or "the spans are not a list of spans")
    written = verbatim(text := row.cells[text_column])
    spans = _recounted(marks.spans, written, unit)
    if problem := _span_problem(spans, written, marks.texts):
        return Sentence(path, row.line, [], [], problem)
    edges = [min(len(composed(written[:at].lstrip())), len(text)) for at in _edges(spans, written)]
    places, tags = [], []
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        for at, word in enumerate(re.compile(WORD).finditer(text, start, end)):
            places.append(word.span())
            prefix = "I" if at else "B"
            tags.append(f"{prefix}-{spans[number // 2].label}" if number % 2 else OUTSIDE)
    return Sentence(path, row.line, [text[a:b] for a, b in places], tags, None, text, tuple(places))
