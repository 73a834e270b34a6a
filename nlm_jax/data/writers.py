"""Predictions written to a file, one for each input row."""

import csv
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from nlm_jax.data.inputs import Input
from nlm_jax.data.table import Table
from nlm_jax.data.text import verbatim
from nlm_jax.data.values import is_number
from nlm_jax.data.workbook import MOST_ROWS, write_workbook
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import atomically, to_json

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = [*DELIMITERS, ".xlsx", ".jsonl", ".json"]
Result = tuple[Input, dict[str, Any]]


def check_output(path: Path, inputs: Sequence[str], suffixes: Sequence[str]) -> None:
    """Refuse an output file before the work that would fill it."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise NlmError(
            f"{path} is not a kind of file that can be written.\n"
            f"Name a file that ends in {listing(suffixes)}."
        )
    if any(Path(name).resolve() == path.resolve() for name in inputs):
        raise NlmError(f"{path} is also the input.\nGive --output another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_predictions(path: Path, results: Iterable[Result], count: int) -> None:
    """JSON holds the predictions alone. A table holds the input's columns, then the predictions."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx" and count >= MOST_ROWS:
        raise NlmError(f"{count:,} rows are more than {path} can hold.\nWrite .csv instead.")
    with atomically(path) as draft:
        if suffix == ".npy":
            _write_matrix(draft, (prediction["embedding"] for _, prediction in results), count)
        elif suffix == ".xlsx":
            write_workbook(draft, _table_rows(results, path.parent))
        elif suffix in DELIMITERS:
            # The byte-order mark tells a spreadsheet that the file is UTF-8.
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                rows = (map(_as_text, row) for row in _table_rows(results, path.parent))
                csv.writer(file, delimiter=DELIMITERS[suffix]).writerows(rows)
        else:
            pieces = {".json": _json_list, ".jsonl": _json_lines, ".txt": _lines}[suffix]
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.writelines(pieces(results))


def _write_matrix(path: Path, vectors: Iterable[np.ndarray], count: int) -> None:
    with path.open("wb") as file:
        for vector in vectors:
            if not file.tell():
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, len(vector))}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(vector.astype("<f4").tobytes())


def _json_list(results: Iterable[Result]) -> Iterator[str]:
    for number, (_, prediction) in enumerate(results):
        yield (",\n  " if number else "[\n  ") + to_json(prediction, indent=2).replace("\n", "\n  ")
    yield "\n]\n"


def _json_lines(results: Iterable[Result]) -> Iterator[str]:
    return (to_json(prediction) + "\n" for _, prediction in results)


def _lines(results: Iterable[Result]) -> Iterator[str]:
    """A text on each line. Blank lines of a plain file stay, so that the two are parallel."""
    path, last = "", 0
    for (_, table, row), prediction in results:
        is_plain = not table.named and len(table.columns) == 1
        blank = (row.line - last * (table.path == path) - 1) * is_plain
        yield "\n" * blank + prediction["text"].replace("\n", " ") + "\n"
        path, last = table.path, row.line


def _table_rows(results: Iterable[Result], scratch: Path) -> Iterator[list[Any]]:
    """The header, then the rows. They wait on disk, since the last may bring a new column."""
    theirs, ours = dict[Any, None](), dict[Any, None]()
    with TemporaryFile(dir=scratch) as waiting:
        for (_, table, row), prediction in results:
            given = dict(zip(_column_keys(table), map(verbatim, row.cells), strict=True))
            halves = _in_places(given, theirs), _in_places(_cells(prediction), ours)
            pickle.dump(halves, waiting)  # which keeps the types of a workbook's cells
        waiting.seek(0)
        yield [name for name, _ in theirs] + list(ours)
        while waiting.peek(1):
            left, right = pickle.load(waiting)
            left += [""] * (len(theirs) - len(left))
            yield left + right + [""] * (len(ours) - len(right))


def _in_places(cells: dict[Any, Any], columns: dict[Any, Any]) -> list[Any]:
    """Under the columns so far, which gain those that are new."""
    columns |= dict.fromkeys(cells)
    return [cells.get(column, "") for column in columns]


def _column_keys(table: Table) -> list[tuple[str, int]]:
    """Each column's name and how often it came before, which keeps namesakes apart."""
    return [(name, table.columns[:index].count(name)) for index, name in enumerate(table.columns)]


def _cells(prediction: dict[str, Any]) -> dict[str, Any]:
    cells = {
        f"predicted_{key}": to_json(value) if isinstance(value, list | dict) else value
        for key, value in prediction.items()
        if key != "scores"
    }
    return cells | {f"score_{label}": p for label, p in prediction.get("scores", {}).items()}


def _as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(tuple("=+-@")):
        return cell
    # With a plus or a space it may be a telephone number.
    is_negative = re.fullmatch(r"-[\d.,eE+-]+", cell) and is_number(cell)
    return cell if is_negative else f"'{cell}"
