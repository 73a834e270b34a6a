"""Entities as spans of characters, as doccano, Prodigy and Label Studio write them."""

import ast
import itertools
import re
from typing import Any

from nlm_jax.data.conll import Sentence
from nlm_jax.data.entities import OUTSIDE, Entity
from nlm_jax.data.reading import MISPLACED_SPAN
from nlm_jax.data.table import Row
from nlm_jax.data.text import composed, tidy, verbatim
from nlm_jax.data.values import parse_list
from nlm_jax.tokenizers.scripts import WORD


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
        (label,) = item["labels"] if "labels" in item else [item["label"]]
        item = [*(item.get(f"{key}_offset", item.get(key)) for key in ("start", "end")), label]
    start, end, label = item if isinstance(item, list | tuple) else ()
    return Entity(int(start), int(end), tidy(str(label)))


def sentence_of(path: str, row: Row, text_column: int, span_column: int) -> Sentence:
    """The text is cut into words, and also wherever a span starts or ends."""
    if row.problem or (spans := spans_in(row.cells[span_column])) is None:
        return Sentence(path, row.line, [], [], row.problem or "the spans are not a list of spans")
    written = verbatim(text := row.cells[text_column])
    edges = [0, *(edge for span in spans for edge in span[:2]), len(written)]
    marked = {written[span.start : span.end].strip() for span in spans}
    if edges != sorted(edges) or not all(marked):
        return Sentence(path, row.line, [], [], "a span overlaps another, or is not in the text")
    items = [item for item in parse_list(row.cells[span_column]) or [] if isinstance(item, dict)]
    # Ends that were counted inclusively leave each span one letter short of its word.
    are_short = all(re.match(r"[a-z]{2}\b", written[span.end - 1 :]) for span in spans)
    if {str(i["text"]).strip() for i in items if "text" in i} - marked or (spans[1:] and are_short):
        return Sentence(path, row.line, [], [], MISPLACED_SPAN)
    edges = [min(len(composed(written[:edge].lstrip())), len(text)) for edge in edges]
    places, tags = [], []
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        for at, word in enumerate(re.compile(WORD).finditer(text, start, end)):
            places.append(word.span())
            tags.append(f"{'BI'[at > 0]}-{spans[number // 2].label}" if number % 2 else OUTSIDE)
    return Sentence(path, row.line, [text[a:b] for a, b in places], tags, None, text, tuple(places))
