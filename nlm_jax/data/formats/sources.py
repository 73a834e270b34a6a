"""From a SOURCE to tables, by the reader that each file's contents call for."""

import itertools
import re
from collections.abc import Iterator, Set
from pathlib import Path

from nlm_jax import in_memory
from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import parquet, tfds, workbook
from nlm_jax.data.formats.class_folders import read_class_folders
from nlm_jax.data.formats.delimited import TABLE_SUFFIXES, open_delimited
from nlm_jax.data.formats.fasttext import is_fasttext, read_fasttext
from nlm_jax.data.formats.json_tables import Record, document_records, json_lines, open_records
from nlm_jax.data.formats.locations import find_files
from nlm_jax.data.formats.names import name_key
from nlm_jax.data.formats.table import Table
from nlm_jax.data.formats.text import TextFile, composed, is_pipe, suffix_of
from nlm_jax.data.formats.values import as_written
from nlm_jax.data.reading import BadRow, refuse_bad_rows
from nlm_jax.errors import NlmError
from nlm_jax.files import user_path

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *JSON_LINES_SUFFIXES)
OF_CONVERSATIONS = {"prompt", "completion", "instruction", "output", "response"}
OF_CONVERSATIONS |= {"messages", "conversations"}
RECORDS_AT_ONCE = 200
NOT_FILES = (tfds.SCHEME, in_memory.SCHEME)


def open_tables(
    source: str, config: DataConfig, *, labelled: bool, headings: Set[str] = frozenset()
) -> Iterator[Table]:
    """One table for each file, in the order of their names. `headings` also mark a header."""
    if source.startswith(NOT_FILES):
        records, layout = _records(source)
        yield _with_rows(open_records(source, list(records).copy, layout))
    elif user_path(source).is_dir():
        yield _with_rows(read_class_folders(user_path(source), config.encoding))
    else:
        for path in find_files(source):
            yield _with_rows(_open_file(path, config, labelled, headings))


def _records(source: str) -> tuple[Iterator[Record], str]:
    if source.startswith(tfds.SCHEME):
        return enumerate(tfds.records(source), 1), tfds.NAME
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
    """A text file is left as it is, unless it is CSV, JSON, or has sentences under `headings`."""
    if source.startswith(NOT_FILES) or user_path(source).is_dir():
        return open_tables(source, config, labelled=labelled)

    def opened(path: Path) -> Table | TextFile:
        if _is_binary(path):
            return _with_rows(_open_file(path, config, labelled, headings))
        file = TextFile(path, config.encoding)
        first, second, *_ = (*file.head.lstrip().split("\n", 2), "")
        names = set(map(name_key, re.split("[\t,;|]", first)))
        headed = len(names) > 1 and names & headings and re.search(r" |\[", second)
        if headed or suffix_of(path) == ".csv" or _is_json(file):
            return _with_rows(text_table(file, config, labelled, headings))
        return file

    return map(opened, find_files(source))


def holds_records(path: Path, config: DataConfig) -> bool:
    """Whether a file of a corpus is a table, rather than one stream of text."""
    if suffix_of(path) in JSON_SUFFIXES + TABLE_SUFFIXES or config.text or _is_binary(path):
        return True
    return not is_pipe(path) and _has_object_lines(TextFile(path, config.encoding))


def stream_tables(source: str, config: DataConfig) -> Iterator[Table]:
    """Tables of documents: a few records at a time, where the format allows it."""
    if source.startswith(NOT_FILES):
        yield from _in_batches(source, *_records(source))
        return
    for path in find_files(source):
        if parquet.is_parquet(path):
            yield from _in_batches(str(path), enumerate(parquet.records(path), 1), parquet.NAME)
        elif workbook.is_workbook(path):
            yield workbook.read_workbook(path, config, OF_CONVERSATIONS)
        else:
            file = TextFile.to_stream(path, config.encoding)
            if suffix_of(path) in JSON_LINES_SUFFIXES or _has_object_lines(file):
                yield from _in_batches(str(path), json_lines(file), f"{file.encoding}, JSON Lines")
            else:
                yield text_table(file, config, False, OF_CONVERSATIONS)


def _in_batches(name: str, records: Iterator[Record], layout: str) -> Iterator[Table]:
    """Their cells are documents, which keep the spaces around them."""
    while some := list(itertools.islice(records, RECORDS_AT_ONCE)):
        yield open_records(name, some.copy, layout, composed)


def _open_file(path: Path, config: DataConfig, labelled: bool, headings: Set[str]) -> Table:
    if parquet.is_parquet(path):
        return open_records(str(path), lambda: enumerate(parquet.records(path), 1), parquet.NAME)
    if workbook.is_workbook(path):
        return workbook.read_workbook(path, config, headings)
    return text_table(TextFile(path, config.encoding), config, labelled, headings)


def text_table(file: TextFile, config: DataConfig, labelled: bool, headings: Set[str]) -> Table:
    path = str(file.path)
    if not file.head:
        raise NlmError(f"{path} is empty.\nGive a file with one example in each row.")
    is_named_so = suffix_of(file.path) in JSON_LINES_SUFFIXES
    if _has_object_lines(file) or (is_named_so and not re.match(r"\s*(\[|\{\s*\n)", file.head)):
        return open_records(path, lambda: json_lines(file), f"{file.encoding}, JSON Lines")
    if _is_json(file):
        return open_records(path, document_records(file).copy, f"{file.encoding}, JSON")
    if is_fasttext(file) and not config.delimiter:
        return read_fasttext(file)
    return open_delimited(file, config, labelled=labelled, headings=headings)


def _is_binary(path: Path) -> bool:
    return parquet.is_parquet(path) or workbook.is_workbook(path)


def _is_json(file: TextFile) -> bool:
    return suffix_of(file.path) in JSON_SUFFIXES or bool(re.match(r'\s*(\[\s*)?\{\s*"', file.head))


def _has_object_lines(file: TextFile) -> bool:
    return bool(re.match(r'\s*\{ *".*\}\s*\n\{ *"', file.head))
