"""A worksheet and its key, each as one page of A4."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax.errors import NlmError, suggestion
from nlm_jax.figures.boxes import END, START, Box, column, flow, framed, grid, overlay
from nlm_jax.figures.drawing import printed, styled
from nlm_jax.figures.text import aside, label, paragraph, shown, titled
from nlm_jax.files import atomically
from nlm_jax.outputs.replacing import output_file
from nlm_jax.teaching.questions import TOPICS, Table, Worksheet

A4 = 595, 842  # points
MARGIN = 48
SCALE = 0.6  # which makes the figures' 18 points about 11
ROOM = (A4[0] - 2 * MARGIN) / SCALE
WRITING_SPACE = 34  # the least height of a cell to fill in


def worksheet(topic: str, seed: int) -> Worksheet:
    if topic not in TOPICS:
        raise NlmError(f"{topic} is not a topic. {suggestion(topic, TOPICS)}")
    if not 0 <= seed < 2**32:
        raise NlmError(f"The seed is {seed}.\nGive a whole number from 0 to {2**32 - 1:,}.")
    return TOPICS[topic](np.random.RandomState(seed))


def numbers_of(sheet: Worksheet) -> dict[str, Any]:
    """Return what is given, and each question with its answers."""
    questions = [{"question": q.text, "answers": _by_name(q.answers)} for q in sheet.questions]
    return {"given": _by_name(sheet.given), "questions": questions}


def write_worksheet(
    topic: str, seed: int, folder: Path, overwrite: bool = False
) -> tuple[Worksheet, list[Path]]:
    """Write the questions and the key as two PDF files, and return the worksheet and those."""
    sheet = worksheet(topic, seed)
    paths = [folder / f"{topic}-{seed}{ending}.pdf" for ending in ("", "-key")]
    for path, is_key in zip(paths, (False, True), strict=True):
        with styled(), output_file(path, [".pdf"], overwrite), atomically(path) as draft:
            page = printed(path.stem, sheet.title, page_of(sheet, seed, is_key), A4, MARGIN, SCALE)
            draft.write_bytes(page.as_bytes("pdf"))
    return sheet, paths


def page_of(sheet: Worksheet, seed: int, is_key: bool) -> Box:
    heading = label(f"{sheet.title}: the key" if is_key else sheet.title, bold=True, size=30)
    name = "" if is_key else "      Name: " + "_" * 34
    parts = [column(heading, aside(f"Sheet {seed}{name}"), gap=10, align=START)]
    parts += [paragraph(sheet.introduction, ROOM), _tables(sheet.given, is_filled=True)]
    for number, question in enumerate(sheet.questions, start=1):
        asked = paragraph(f"{number}. {question.text}", ROOM)
        parts.append(column(asked, _tables(question.answers, is_key, WRITING_SPACE), align=START))
    return column(*parts, gap=22, align=START)


def _tables(tables: Sequence[Table], is_filled: bool, height: float = 0) -> Box:
    return flow((_table(table, is_filled, height) for table in tables), ROOM, gap=30)


def _table(table: Table, is_filled: bool, height: float) -> Box:
    """Draw a table. The blank cells of an answer are as large whatever it is, to give no hint."""
    values = _listed(table.values)
    has_words = any(isinstance(value, str) for row in values for value in row)

    def written(value: Any) -> Box:
        is_count = has_words and isinstance(value, int)
        return label(
            str(value) if isinstance(value, str) or is_count else shown(value, table.digits)
        )

    width: float = 140 if has_words else 58 if table.digits else 34
    if not height:
        width = max(22, *(written(value).width + 6 for row in values for value in row))
    least = Box(width, height - 6)

    def cell(value: Any) -> Box:
        inside = overlay(least, written(value)) if is_filled else least
        return framed(inside, table.colour, pad=4, fill=0.1 if is_filled else 0)

    cells = [[*map(cell, row)] for row in values]
    if table.columns:
        cells.insert(0, [*map(aside, table.columns)])
    if table.rows:
        names = [Box()] * bool(table.columns) + [*map(aside, table.rows)]
        cells = [[name, *row] for name, row in zip(names, cells, strict=True)]
    across = [END if table.rows else 0.5] + [0.5] * len(values[0])
    return titled(table.name, grid(cells, (5, 4), across), START)


def _listed(values: Any) -> list[list[Any]]:
    """Return a table's rows as lists of words and of plain numbers, without float32's noise."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return value
        number = np.asarray(value).item()
        return round(number, 5) + 0.0 if isinstance(number, float) else int(number)

    rows = values if isinstance(values, list) else np.asarray(values)
    return [[*map(plain, row)] for row in rows]


def _by_name(tables: Iterable[Table]) -> dict[str, Any]:
    return {table.name: _listed(table.values) for table in tables}
