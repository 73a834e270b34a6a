"""Predictions written to a file, one for each input row."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nlm_jax.data.table import Table
from nlm_jax.data.text import verbatim
from nlm_jax.data.values import is_number
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import atomically, to_json, write_text

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = [*DELIMITERS, ".jsonl", ".json"]


def check_output(path: Path, inputs: Sequence[Table], suffixes: Sequence[str]) -> None:
    """Refuse an output file before the work that would fill it."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise NlmError(
            f"{path} is not a kind of file that can be written.\n"
            f"Name a file that ends in {listing(suffixes)}."
        )
    if any(Path(table.path).resolve() == path.resolve() for table in inputs):
        raise NlmError(f"{path} is also the input.\nGive --output another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_predictions(
    path: Path, inputs: Sequence[Table], predictions: Sequence[dict[str, Any]]
) -> None:
    """JSON holds the predictions alone. A table holds the input's columns, then the predictions."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        write_text(path, to_json(predictions, indent=2) + "\n")
    elif suffix == ".jsonl":
        with atomically(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(to_json(prediction) + "\n" for prediction in predictions)
    elif suffix == ".txt":
        write_text(path, "".join(f"{line}\n" for line in _lines(inputs, predictions)))
    else:
        # The byte-order mark tells a spreadsheet that the file is UTF-8.
        with atomically(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
            rows = _table_rows(inputs, predictions)
            csv.writer(file, delimiter=DELIMITERS[suffix]).writerows(rows)


def _lines(inputs: Sequence[Table], predictions: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A text on each line. Blank lines of a plain file stay, so that the two are parallel."""
    texts = (prediction["text"].replace("\n", " ") for prediction in predictions)
    for table in inputs:
        plain, last = not table.named and len(table.columns) == 1, 0
        for row in table.rows:
            yield from [""] * (row.line - last - 1) * plain
            yield next(texts)
            last = row.line


def _table_rows(inputs: Sequence[Table], predictions: Sequence[dict[str, Any]]) -> list[list[Any]]:
    columns = list(dict.fromkeys(key for table in inputs for key in _column_keys(table)))
    theirs = [
        dict(zip(_column_keys(table), map(verbatim, row.cells), strict=True))
        for table in inputs
        for row in table.rows
    ]
    ours = list(map(_cells, predictions))
    added = list(dict.fromkeys(name for cells in ours for name in cells))
    rows = [[name for name, _ in columns] + added]
    for cells, new in zip(theirs, ours, strict=True):
        rows.append([cells.get(key, "") for key in columns] + [new.get(name, "") for name in added])
    return [[_as_text(cell) for cell in row] for row in rows]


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
    formula = (
        isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) and not is_number(cell)
    )
    return f"'{cell}" if formula else cell
