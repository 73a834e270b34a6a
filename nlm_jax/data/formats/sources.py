"""From a SOURCE to tables, by the reader that each file's contents call for."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Set
from pathlib import Path

from nlm_jax import in_memory
from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import typed
from nlm_jax.data.formats.delimited import TABLE_SUFFIXES, open_delimited
from nlm_jax.data.formats.json_tables import Record, document_records, json_lines, open_records
from nlm_jax.data.formats.locations import find_files
from nlm_jax.data.formats.names import name_key
from nlm_jax.data.formats.text import TextFile, composed, is_pipe, suffix_of, tidy
from nlm_jax.data.formats.values import as_written
from nlm_jax.data.formats.workbook import is_workbook, read_workbook
from nlm_jax.data.reading import BadRow, Row, Table, refuse_bad_rows
from nlm_jax.errors import NlmError, first_line, listing
from nlm_jax.files import user_path

LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *LINES_SUFFIXES)
RECORD_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".xlsx")
OF_CONVERSATIONS = {"prompt", "completion", "instruction", "output", "response"}
OF_CONVERSATIONS |= {"messages", "conversations"}
RECORDS_AT_ONCE = 200
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
NOT_FILES = (typed.TFDS, in_memory.SCHEME)
NOT_EXAMPLES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*(?:, )?")


def open_tables(
    source: str, config: DataConfig, *, labelled: bool, headings: Set[str] = frozenset()
) -> Iterator[Table]:
    """Yield a table for each file, in the order of their names. `headings` also mark a header."""
    if source.startswith(NOT_FILES):
        records, layout = _records(source)
        yield _with_rows(open_records(source, list(records).copy, layout))
    elif user_path(source).is_dir():
        yield _with_rows(_read_class_folders(user_path(source), config.encoding))
    else:
        for path in find_files(source):
            file = TextFile(path, config.encoding)
            yield _with_rows(text_table(file, config, labelled, headings))


def _records(source: str) -> tuple[Iterator[Record], str]:
    if source.startswith(typed.TFDS):
        return enumerate(typed.tfds_records(source), 1), typed.TFDS_NAME
    return enumerate(map(as_written, in_memory.records(source)), 1), in_memory.NAME


def _with_rows(table: Table) -> Table:
    if not table.rows:
        raise NlmError(f"{table.path} has no rows of data.\nGive one example in each row.")
    if all(row.problem for row in table.rows):  # which leaves nothing to choose columns by
        refuse_bad_rows([BadRow(table.path, r.line, str(r.problem)) for r in table.rows], False)
    return table


def open_tables_or_texts(
    source: str, config: DataConfig, headings: Set[str], *, labelled: bool
) -> Iterator[Table | TextFile]:
    """Leave a text file as it is, unless it is CSV, JSON, or has sentences under `headings`."""
    if source.startswith(NOT_FILES) or user_path(source).is_dir():
        return open_tables(source, config, labelled=labelled)

    def is_table(file: TextFile) -> bool:
        if _is_binary(file.path) or suffix_of(file.path) == ".csv" or _is_json(file):
            return True
        first, second, *_ = (*file.head.lstrip().split("\n", 2), "")
        names = set(map(name_key, re.split("[\t,;|]", first)))
        return bool(len(names) > 1 and names & headings and re.search(r" |\[", second))

    files = (TextFile(path, config.encoding) for path in find_files(source))
    return (
        _with_rows(text_table(f, config, labelled, headings)) if is_table(f) else f for f in files
    )


def holds_records(path: Path, config: DataConfig) -> bool:
    """Tell whether a file of a corpus is a table, rather than one stream of text."""
    if suffix_of(path) in RECORD_SUFFIXES or config.text or _is_binary(path):
        return True
    return not is_pipe(path) and _has_object_lines(TextFile(path, config.encoding))


def stream_tables(source: str, config: DataConfig) -> Iterator[Table]:
    """Yield tables of documents: a few records at a time, where the format allows it."""
    if source.startswith(NOT_FILES):
        yield from _in_batches(source, *_records(source))
        return
    for path in find_files(source):
        file = TextFile.to_stream(path, config.encoding)
        if streamed := _record_stream(file):
            records, layout = streamed
            yield from _in_batches(str(path), records(), layout)
        else:
            yield text_table(file, config, False, OF_CONVERSATIONS)


def _in_batches(name: str, records: Iterator[Record], layout: str) -> Iterator[Table]:
    """Yield small tables whose cells are documents, which keep the spaces around them."""
    while some := list(itertools.islice(records, RECORDS_AT_ONCE)):
        yield open_records(name, some.copy, layout, composed)


def text_table(file: TextFile, config: DataConfig, labelled: bool, headings: Set[str]) -> Table:
    """Open a file with the reader that its contents call for, or else its suffix."""
    if not (_is_binary(file.path) or file.head):
        raise NlmError(f"{file.path} is empty.\nGive a file with one example in each row.")
    if streamed := _record_stream(file):
        return open_records(str(file.path), *streamed)
    if is_workbook(file.path):
        return read_workbook(file.path, config, headings)
    if _is_json(file):
        return open_records(str(file.path), document_records(file).copy, f"{file.encoding}, JSON")
    if _is_fasttext(file) and not config.delimiter:
        return _read_fasttext(file)
    return open_delimited(file, config, labelled, headings)


def _record_stream(file: TextFile) -> tuple[Callable[[], Iterator[Record]], str] | None:
    """Return a reader and the format's name, if records can be read one at a time."""
    if typed.is_parquet(file.path):
        return lambda: enumerate(typed.parquet_records(file.path), 1), "Parquet"
    if is_workbook(file.path):
        return None
    is_document = re.match(r"\s*(\[|\{\s*\n)", file.head)
    if _has_object_lines(file) or (suffix_of(file.path) in LINES_SUFFIXES and not is_document):
        return lambda: json_lines(file), f"{file.encoding}, JSON Lines"
    return None


def _is_binary(path: Path) -> bool:
    return typed.is_parquet(path) or is_workbook(path)


def _is_json(file: TextFile) -> bool:
    return suffix_of(file.path) in JSON_SUFFIXES or bool(JSON_START.match(file.head))


def _has_object_lines(file: TextFile) -> bool:
    return bool(re.match(r'\s*\{ *".*\}\s*\n\{ *"', file.head))


def _is_fasttext(file: TextFile) -> bool:
    """Look for words such as __label__bread. With one label and then a tab, a file is TSV."""
    lines = [line for line in file.head.split("\n")[:100] if line.strip()]
    found = sum(bool(re.fullmatch(r"([^\t]* )?__label__[^\s,;|]+( [^\t]*)?", s)) for s in lines)
    return found > len(lines) / 2 or any(re.match(r"__label__\S+ __label__", s) for s in lines)


def _read_fasttext(file: TextFile) -> Table:
    lines = [(n, line, FASTTEXT_LABEL.findall(line)) for n, line in enumerate(file, 1)]
    cell = json.dumps if any(labels[1:] for *_, labels in lines) else "".join
    rows = [
        Row(n, (tidy(FASTTEXT_LABEL.sub("", line)), tidy(cell(labels))))
        for n, line, labels in lines
        if line.strip()
    ]
    return Table(str(file.path), ("text", "label"), rows, notes=[file.encoding, "fastText"])


def _read_class_folders(folder: Path, encoding: str | None) -> Table:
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
        if suffix_of(path) in RECORD_SUFFIXES:
            raise NlmError(
                f"{path} is a table, where one text of {path.parent.name!r} should be.\n"
                f"Name that file, or a glob such as '{path.parent}/*{path.suffix}'."
            )
        name = str(path.relative_to(folder))
        try:
            text = tidy("".join(TextFile(path, encoding).blocks()))
            problem = None if text else f"{name} is empty"
        except NlmError as error:  # such as a stray picture
            text, problem = "", first_line(error)
        rows.append(Row(len(rows) + 1, (text, tidy(path.parent.name), name), problem))
    notes = ["a folder for each class"]
    if beside := [one.name for one in _entries(folder) if one.is_file() or not _entries(one)]:
        notes.append(f"passed over: {listing(beside, 3)}")
    return Table(str(folder), ("text", "label", "file"), rows, notes=notes)


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return sorted(entry for entry in entries if entry.name not in NOT_EXAMPLES)
