"""A folder that holds a folder for each class, with one text in each file."""

from pathlib import Path

from nlm_jax.data.formats.table import Row, Table
from nlm_jax.data.formats.text import TextFile, suffix_of, tidy
from nlm_jax.errors import NlmError, first_line, listing

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
NOT_EXAMPLES = {"__MACOSX", "Thumbs.db", "desktop.ini"}


def read_class_folders(folder: Path, encoding: str | None) -> Table:
    classes = [entry for entry in _entries(folder) if entry.is_dir()]
    if not classes:
        raise NlmError(
            f"{folder} is a folder, with no folder for each class in it.\n"
            f"Name a file in it, or a glob such as '{folder}/*.csv'."
        )
    rows: list[Row] = []
    for path in (path for place in classes for path in _entries(place)):
        if path.is_dir():  # as in train/ and test/, which must not be taken for the classes
            raise NlmError(
                f"{path} is a folder, where the texts of {path.parent.name!r} should be.\n"
                f"Give the folder that holds the classes, such as {path.parent}."
            )
        if suffix_of(path) in TABLES:
            raise NlmError(
                f"{path} is a table, where one text of {path.parent.name!r} should be.\n"
                f"Name that file, or a glob such as '{path.parent}/*{path.suffix}'."
            )
        name, label = str(path.relative_to(folder)), tidy(path.parent.name)
        try:
            text = tidy("".join(TextFile(path, encoding).blocks()))
            problem = None if text else f"{name} is empty"
        except NlmError as error:  # such as a stray picture
            text, problem = "", first_line(error)
        rows.append(Row(len(rows) + 1, (text, label, name), problem))
    notes = ["a folder for each class"]
    if beside := [
        entry.name for entry in _entries(folder) if entry.is_file() or not _entries(entry)
    ]:
        notes.append(f"passed over: {listing(beside, 3)}")
    return Table(str(folder), ("text", "label", "file"), rows, notes=notes)


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return sorted(entry for entry in entries if entry.name not in NOT_EXAMPLES)
