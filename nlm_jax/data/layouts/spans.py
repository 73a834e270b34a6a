"""Entities as spans of characters, as doccano, Prodigy and Label Studio write them."""

import ast
import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any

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


def spans_in(cell: str) -> list[Entity] | None:
    """None for a cell that holds anything else."""
    if not cell.startswith(("[[", "[{", "[(", "[ ", "[\n")):
        return [] if cell in ("", "[]") else None
    try:  # pandas writes a list into a CSV cell in Python's notation.
        return sorted(set(map(_span, parse_list(cell) or ast.literal_eval(cell))))
    except (KeyError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        return None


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
    unit = unit or _unit_of(table, text_column, span_column)
    return [_sentence(table.path, row, text_column, span_column, unit) for row in table.rows], unit


def _unit_of(table: Table, text_column: int, span_column: int) -> str:
    """Find the unit in which the spans that follow an emoji fit their words best."""
    misfits, doubtful = dict.fromkeys(UNITS, 0), None
    for row in (row for row in table.rows if not row.problem):
        text, cell = verbatim(row.cells[text_column]), row.cells[span_column]
        emoji = TWO_UNITS.search(text)
        if emoji and any(span.end > emoji.start() for span in spans_in(cell) or ()):
            doubtful = doubtful or (row.line, emoji[0])
            for unit in UNITS:
                spans = _in_characters(spans_in(cell) or (), text, unit)
                misfits[unit] += _misfits(spans, text) + 10 * bool(_problem(spans, text, cell))
    fewest, most = sorted(misfits.values())
    if doubtful and most <= 2 * fewest:
        raise NlmError(
            f"{table.path}, line {doubtful[0]}: the offsets could count the emoji {doubtful[1]} as "
            "one character, as Python does, or as two, as doccano does.\n"
            "Pass --set data.offsets=characters, or --set data.offsets=utf-16."
        )
    return min(UNITS, key=misfits.__getitem__)


def _in_characters(spans: Sequence[Entity], text: str, unit: str) -> list[Entity]:
    if unit == "characters":
        return list(spans)
    seconds = [found.start() + n + 1 for n, found in enumerate(TWO_UNITS.finditer(text))]
    return [
        Entity(
            start - bisect.bisect_left(seconds, start), end - bisect.bisect_left(seconds, end), name
        )
        for start, end, name in spans
    ]


def _misfits(spans: Sequence[Entity], text: str) -> int:
    """Count the edges of spans that are not those of words."""
    words = [word.span() for word in re.finditer(rf"{TWO_UNITS.pattern}|{WORD}", text)]
    starts, ends = {start for start, _ in words}, {end for _, end in words}
    return sum((span.start not in starts) + (span.end not in ends) for span in spans)


def _problem(spans: Sequence[Entity], text: str, cell: str) -> str | None:
    edges = [0, *(edge for span in spans for edge in span[:2]), len(text)]
    marked = {text[span.start : span.end].strip() for span in spans}
    if edges != sorted(edges) or not all(marked):
        return "a span overlaps another, or is not in the text"
    items = [item for item in parse_list(cell) or [] if isinstance(item, dict)]
    return (
        MISPLACED_SPAN if {str(i["text"]).strip() for i in items if "text" in i} - marked else None
    )


def _sentence(path: str, row: Row, text_column: int, span_column: int, unit: str) -> Sentence:
    """The text is cut into words, and also wherever a span starts or ends."""
    if row.problem or (spans := spans_in(row.cells[span_column])) is None:
        return Sentence(path, row.line, [], [], row.problem or "the spans are not a list of spans")
    written = verbatim(text := row.cells[text_column])
    spans = _in_characters(spans, written, unit)
    if problem := _problem(spans, written, row.cells[span_column]):
        return Sentence(path, row.line, [], [], problem)
    edges = [0, *(edge for span in spans for edge in span[:2]), len(written)]
    edges = [min(len(composed(written[:edge].lstrip())), len(text)) for edge in edges]
    places, tags = [], []
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        for at, word in enumerate(re.compile(WORD).finditer(text, start, end)):
            places.append(word.span())
            tags.append(f"{'BI'[at > 0]}-{spans[number // 2].label}" if number % 2 else OUTSIDE)
    return Sentence(path, row.line, [text[a:b] for a, b in places], tags, None, text, tuple(places))
