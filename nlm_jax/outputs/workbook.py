"""Writing an Excel workbook."""

import errno
import io
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nlm_jax.data.formats.workbook import StoredCell, as_number
from nlm_jax.errors import NO_ROOM, NlmError, excerpt

LONGEST_CELL = 2**15 - 1  # Excel's own limit


def write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """A text is stored as one, so it is never run as a formula."""
    import openpyxl  # slow to import

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet("predictions")

    def cell(value: Any) -> Any:
        if isinstance(value, StoredCell):
            same = openpyxl.cell.WriteOnlyCell(sheet, value.value)
            same.data_type, same.number_format = value.data_type, value.number_format
            return same
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        if (number := as_number(value)) is not None:
            return number
        escaped = re.sub(r"[\0-\x08\x0b-\x1f\ufffe\uffff]", lambda c: f"_x{ord(c[0]):04X}_", value)
        if len(escaped) > LONGEST_CELL:
            raise NlmError(
                f"{excerpt(value)} is over the {LONGEST_CELL:,} characters that an .xlsx cell "
                "holds.\nWrite .csv instead."
            )
        (text := openpyxl.cell.WriteOnlyCell(sheet, escaped)).data_type = "s"
        return text

    packed = io.BytesIO()  # A zip file that fails on disk would complain again when it is freed.
    try:
        try:
            for row in rows:
                sheet.append(list(map(cell, row)))
        finally:  # which also clears away the library's own temporary file
            book.save(packed)
    except Exception as error:  # lxml, where it is installed, names the system's error in its own.
        causes = f"{error} {error.__context__}"
        if code := next((c for c in NO_ROOM if f"IO_{errno.errorcode[c]}" in causes), None):
            raise OSError(code, os.strerror(code), tempfile.gettempdir()) from error
        raise
    path.write_bytes(packed.getbuffer())
