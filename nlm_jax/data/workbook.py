"""Excel's .xlsx workbooks."""

import warnings
from collections.abc import Set
from pathlib import Path

from nlm_jax.config.run import DataConfig
from nlm_jax.data.delimited import fit_to_columns
from nlm_jax.data.header import expected_names
from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import begins_with, tidy
from nlm_jax.data.values import as_written
from nlm_jax.errors import NlmError, first_line, listing, suggestion


def is_workbook(path: Path) -> bool:
    return begins_with(path, b"PK\x03\x04")


def read_workbook(path: Path, config: DataConfig, headings: Set[str]) -> Table:
    sheets = _sheets(path)
    if config.sheet is not None and config.sheet not in sheets:
        raise NlmError(
            f"{path} has no filled sheet {config.sheet!r}. {suggestion(config.sheet, sheets)}"
        )
    if not sheets:
        raise NlmError(f"{path} is empty.\nGive a file with one example in each row.")
    if config.sheet is None and len(sheets) > 1:
        raise NlmError(
            f"{path} has several sheets: {listing(map(repr, sheets))}.\n"
            "Choose one with --set data.sheet=NAME."
        )
    name = config.sheet or next(iter(sheets))
    filled = [row for row in sheets[name] if any(row.cells)]
    empty = [row.line for row in sheets[name] if not any(row.cells)]
    names, notes = expected_names(config) | headings, [f"sheet {name!r}"]
    return fit_to_columns(str(path), filled, empty, None, config.header, names, notes)


def _sheets(path: Path) -> dict[str, list[Row]]:
    """The rows of each visible sheet that has any. A formula gives its last result."""
    import openpyxl  # slow to import

    sheets = {}
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs state too few rows
                rows = [
                    Row(line, tuple(_cell(value) for value in values))
                    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1)
                ]
                if sheet.sheet_state == "visible" and any(any(row.cells) for row in rows):
                    sheets[sheet.title] = rows
    except Exception as error:  # the zip, XML and workbook readers each have their own
        raise NlmError(
            f"{path} is a zip archive, but not a readable .xlsx workbook ({first_line(error)}).\n"
            "Unpack it, or save it again."
        ) from error
    return sheets


def _cell(value: object) -> str:
    from openpyxl.utils.escape import unescape  # Excel writes a carriage return as _x000D_

    return tidy(unescape(as_written(value) or "").replace("\r\n", "\n"))
