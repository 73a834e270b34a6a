"""Excel's .xlsx workbooks."""

import dataclasses
import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Set
from pathlib import Path
from typing import Any

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats.delimited import expected_names, fit_to_columns
from nlm_jax.data.formats.text import begins_with, check_unpacked, tidy
from nlm_jax.data.formats.values import as_written
from nlm_jax.data.reading import STRAY_CELL, Row, Table
from nlm_jax.errors import NlmError, first_line, listing, suggestion

ERROR = "error cell(s) such as #N/A read as empty"
NO_RESULT = "formula(s) with no result read as typed (to calculate them, save the file in Excel)"
MOST_ROWS = 2**20  # Excel's own limit
MOST_CELLS = 20_000_000  # with the empty ones up to each row's last


class StoredCell(str):
    """This text keeps what it takes to write the same cell again."""

    __slots__ = ("data_type", "number_format", "value")
    value: Any
    data_type: str
    number_format: str


def is_workbook(path: Path) -> bool:
    return begins_with(path, b"PK\x03\x04")


def read_workbook(path: Path, config: DataConfig, headings: Set[str]) -> Table:
    results = _sheets(path, data_only=True)
    name = _chosen_sheet(path, typed := _sheets(path, data_only=False), config.sheet)
    cells = [list(zip(*both, strict=True)) for both in zip(results[name], typed[name], strict=True)]
    rows = [Row(line, tuple(_text(*cell) for cell in row)) for line, row in enumerate(cells, 1)]
    odd = Counter(_oddity(*cell) for row in cells for cell in row)
    notes = [f"sheet {name!r}", *(f"{count:,} {what}" for what, count in odd.items() if what)]
    rows = [row if any(row.cells) else Row(row.line, ()) for row in rows]
    names = expected_names(config) | headings
    table = fit_to_columns(str(path), rows, None, config.header, names, notes).whole()
    fitted = [row._replace(problem=STRAY_CELL) if row.problem else row for row in table.rows]
    return dataclasses.replace(table, rows=fitted)


def _sheets(path: Path, data_only: bool) -> dict[str, list[list[Any]]]:
    """Return each visible sheet's cells: with the formulas' last results, or as typed."""
    import openpyxl  # slow to import

    sheets: dict[str, list[list[Any]]] = {}
    cells = 0
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked(path, path.stat().st_size, sum(m.file_size for m in archive.infolist()))
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some programs state too few rows
                rows = sheets.setdefault(sheet.title, [])
                for row in sheet.iter_rows():
                    if (cells := cells + len(row)) > MOST_CELLS or len(rows) == MOST_ROWS:
                        raise NlmError(
                            f"{path} is over the limit of {MOST_CELLS:,} cells or {MOST_ROWS:,} "
                            "rows, empty ones included.\nSave the sheet as CSV."
                        )
                    rows.append(list(row))
    except NlmError:
        raise
    except Exception as error:  # the zip, XML and workbook readers each have their own
        raise NlmError(
            f"{path} is a zip archive, but not a readable .xlsx workbook ({first_line(error)}).\n"
            "Unpack it, or save it again."
        ) from error
    return sheets


def _chosen_sheet(path: Path, sheets: dict[str, list[list[Any]]], stated: str | None) -> str:
    names = [n for n, rows in sheets.items() if any(c.value is not None for r in rows for c in r)]
    if not names:
        raise NlmError(f"{path} is empty.\nGive a file with one example in each row.")
    if stated is not None and stated not in names:
        raise NlmError(
            f"{path}: {stated!r} is not a visible sheet with data. {suggestion(stated, names)}"
        )
    if stated is None and len(names) > 1:
        raise NlmError(
            f"{path} has several sheets: {listing(map(repr, names))}.\n"
            "Choose one with --set data.sheet=NAME."
        )
    return stated or names[0]


def _oddity(result: Any, typed: Any) -> str | None:
    if result.data_type == "e":
        return ERROR
    is_blank = result.value is None and result.data_type != "str"  # a result may be an empty text
    return NO_RESULT if is_blank and typed.value is not None else None


def _text(result: Any, typed: Any) -> str:
    # Programs store a text that begins with = as a formula with no result.
    values = {None: result.value, ERROR: None, NO_RESULT: typed.value}
    value = values[_oddity(result, typed)]
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    text = as_written(value.date() if is_day else value) or ""
    # Excel writes a control character as its number. A line's end may have a carriage return.
    text = text.replace("_x000D_", "")
    text = re.sub(r"_x(00[01][0-9A-F])_", lambda found: chr(int(found[1], 16)), text)
    if result.value is None or (result.data_type == "s" and as_number(text) is None):
        return tidy(text)
    stored = StoredCell(text)
    stored.value, stored.data_type = result.value, result.data_type
    stored.number_format = result.number_format
    return stored


def as_number(text: str) -> float | None:
    """Return the number in a text, but only one that reads back as it was written."""
    if re.fullmatch(r"0|-?[1-9][0-9]{0,9}|-?(0|[1-9][0-9]{0,6})\.[0-9]{0,3}[1-9]", text):
        return float(text) if "." in text else int(text)
    return None
