"""Entities as spans of characters, as doccano, Prodigy and Label Studio write them."""

import ast
import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nlm_jax.data.formats.table import Row, Table
from nlm_jax.data.formats.text import composed, tidy, verbatim
from nlm_jax.data.formats.values import parse_list
from nlm_jax.data.layouts.conll import Sentence
from nlm_jax.data.layouts.entities import OUTSIDE, Entity
from nlm_jax.data.reading import MISPLACED_SPAN
from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.scripts import WORD

UNITS = ("characters", "utf-16")
TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")  # in UTF-16, by which JavaScript counts
LABEL_KEYS = ("label", "type", "entity_group", "entity", "tag")
MISFITS_OF_A_PROBLEM = 10  # A span that cannot be right counts as so many edges inside words.


class Marks(NamedTuple):
    spans: list[Entity]
    texts: set[str]  # what the file says that the spans hold, where it says so


def marks_in(cell: str) -> Marks | None:
    """Parse a cell of spans, or return None if it holds anything else."""
    if not cell.startswith(("[[", "[{", "[(", "[ ", "[\n")):
        return Marks([], set()) if cell in ("", "[]") else None
    try:  # pandas writes a list into a CSV cell in Python's notation.
        items = parse_list(cell) or ast.literal_eval(cell)
        texts = {str(i["text"]).strip() for i in items if isinstance(i, dict) and "text" in i}
        return Marks(sorted(set(map(_span, items))), texts)
    except (KeyError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        return None


def holds_spans(cells: Iterable[str]) -> bool:
    return any(marks and marks.spans for marks in map(marks_in, cells))


def _span(item: Any) -> Entity:
    if isinstance(item, dict):
        (label,) = item.get("labels") or [item[key] for key in LABEL_KEYS if key in item][:1]
        edges = (item.get(f"{key}_offset", item.get(key)) for key in ("start", "end"))
        item = [*(item["span"] if isinstance(item.get("span"), list | tuple) else edges), label]
    start, end, label = item if isinstance(item, list | tuple) else ()
    return Entity(int(start), int(end), tidy(str(label)))


def sentences_with_spans(
    table: Table, text_column: int, span_column: int, unit: str | None
) -> tuple[list[Sentence], str]:
    """Return the sentences, and the unit that the offsets count in."""
    rows = [(row, None if row.problem else marks_in(row.cells[span_column])) for row in table.rows]
    unit = unit or _unit_of(table.path, rows, text_column)
    return [_sentence(table.path, row, marks, text_column, unit) for row, marks in rows], unit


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
                spans = _in_characters(marks.spans, text, unit)
                misfits[unit] += _misfits(spans, text)
                if _problem(spans, text, marks.texts):
                    misfits[unit] += MISFITS_OF_A_PROBLEM
    fewest, most = sorted(misfits.values())
    if doubtful and most <= 2 * fewest:
        raise NlmError(
            f"{path}, line {doubtful[0]}: the offsets could count the emoji {doubtful[1]} as "
            "one character, as Python does, or as two, as doccano does.\n"
            "Pass --set data.offsets=characters, or --set data.offsets=utf-16."
        )
    return min(UNITS, key=misfits.__getitem__)


def _in_characters(spans: Sequence[Entity], text: str, unit: str) -> list[Entity]:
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


def _problem(spans: Sequence[Entity], text: str, stated: set[str]) -> str | None:
    marked = {text[span.start : span.end].strip() for span in spans}
    if (edges := _edges(spans, text)) != sorted(edges) or not all(marked):
        return "a span overlaps another, or is not in the text"
    return MISPLACED_SPAN if stated - marked else None


def _sentence(path: str, row: Row, marks: Marks | None, text_column: int, unit: str) -> Sentence:
    """Cut a row's text into words, and also wherever a span starts or ends."""
    if marks is None:
        return Sentence(path, row.line, [], [], row.problem or "the spans are not a list of spans")
    written = verbatim(text := row.cells[text_column])
    spans = _in_characters(marks.spans, written, unit)
    if problem := _problem(spans, written, marks.texts):
        return Sentence(path, row.line, [], [], problem)
    edges = [min(len(composed(written[:at].lstrip())), len(text)) for at in _edges(spans, written)]
    places, tags = [], []
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        for at, word in enumerate(re.compile(WORD).finditer(text, start, end)):
            places.append(word.span())
            prefix = "I" if at else "B"
            tags.append(f"{prefix}-{spans[number // 2].label}" if number % 2 else OUTSIDE)
    return Sentence(path, row.line, [text[a:b] for a, b in places], tags, None, text, tuple(places))
