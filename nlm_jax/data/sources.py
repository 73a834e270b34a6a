"""From a SOURCE to tables, by the reader that each file's contents call for."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from nlm_jax.config.run import DataConfig
from nlm_jax.data import parquet, tfds, workbook
from nlm_jax.data.class_folders import read_class_folders
from nlm_jax.data.delimited import is_table_file, open_delimited
from nlm_jax.data.json_tables import (
    JSON_LINES,
    Record,
    json_lines,
    open_records,
    read_json_table,
    records_table,
)
from nlm_jax.data.locations import find_files
from nlm_jax.data.names import name_key
from nlm_jax.data.reading import BadRow, refuse_bad_rows
from nlm_jax.data.table import Table
from nlm_jax.data.text import TextFile, composed, is_pipe, suffix_of
from nlm_jax.errors import NlmError
from nlm_jax.files import user_path

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
RECORDS_AT_ONCE = 200


def read_tables(
    source: str, config: DataConfig, *, labelled: bool, headings: Set[str] = frozenset()
) -> list[Table]:
    return [t.whole() for t in open_tables(source, config, labelled=labelled, headings=headings)]


def open_tables(
    source: str,
    config: DataConfig,
    *,
    labelled: bool,
    headings: Set[str] = frozenset(),
    prompts: bool = False,
) -> Iterator[Table]:
    """One table for each file, in the order of their names. `headings` also mark a header.

    Any line of a plain file of `prompts` is one, even if it looks like a header or holds a tab.
    """
    if source.startswith(tfds.SCHEME):
        yield _with_rows(records_table(source, enumerate(tfds.records(source), 1), tfds.NAME))
    elif user_path(source).is_dir():
        yield _with_rows(read_class_folders(user_path(source), config.encoding))
    else:
        for path in find_files(source):
            yield _with_rows(_open_file(path, config, labelled, headings, prompts))


def _with_rows(table: Table) -> Table:
    if not table.rows:
        raise NlmError(
            f"{table.path} has no rows of data.\nGive a file with one example in each row."
        )
    if all(row.problem for row in table.rows):  # which leaves nothing to choose columns by
        refuse_bad_rows([BadRow(table.path, r.line, str(r.problem)) for r in table.rows], False)
    return table


def open_tables_or_texts(
    source: str, config: DataConfig, headings: Set[str], *, labelled: bool
) -> Iterator[Table | TextFile]:
    """A text file is left as it is, unless it is CSV, JSON, or has sentences under `headings`."""
    if source.startswith(tfds.SCHEME) or user_path(source).is_dir():
        return open_tables(source, config, labelled=labelled)

    def opened(path: Path) -> Table | TextFile:
        if parquet.is_parquet(path) or workbook.is_workbook(path):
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
    named_so = suffix_of(path) in (".json", *JSON_LINES_SUFFIXES) or is_table_file(str(path))
    is_binary = parquet.is_parquet(path) or workbook.is_workbook(path)
    if named_so or config.text or is_binary:
        return True
    return not is_pipe(path) and _has_object_lines(TextFile(path, config.encoding))


def stream_tables(source: str, config: DataConfig) -> Iterator[Table]:
    """Tables of documents: a few records at a time, where the format allows it."""
    if source.startswith(tfds.SCHEME):
        yield from _in_batches(source, enumerate(tfds.records(source), 1), tfds.NAME)
        return
    for path in find_files(source):
        if parquet.is_parquet(path):
            yield from _in_batches(str(path), enumerate(parquet.records(path), 1), parquet.NAME)
        elif workbook.is_workbook(path):
            yield workbook.read_workbook(path, config, frozenset())
        else:
            file = TextFile.to_stream(path, config.encoding)
            if suffix_of(path) in JSON_LINES_SUFFIXES or _has_object_lines(file):
                layout = f"{file.encoding}, {JSON_LINES}"
                yield from _in_batches(str(path), json_lines(file), layout)
            else:
                yield text_table(file, config, False, frozenset())


def _in_batches(name: str, records: Iterable[Record], layout: str) -> Iterator[Table]:
    """Their cells are documents, which keep the spaces around them."""
    rest = iter(records)
    while some := list(itertools.islice(rest, RECORDS_AT_ONCE)):
        yield records_table(name, some, layout, composed)


def _open_file(
    path: Path, config: DataConfig, labelled: bool, headings: Set[str], prompts: bool = False
) -> Table:
    if parquet.is_parquet(path):
        return open_records(str(path), lambda: enumerate(parquet.records(path), 1), parquet.NAME)
    if workbook.is_workbook(path):
        return workbook.read_workbook(path, config, headings)
    return text_table(TextFile(path, config.encoding), config, labelled, headings, prompts)


def text_table(
    file: TextFile, config: DataConfig, labelled: bool, headings: Set[str], prompts: bool = False
) -> Table:
    path = str(file.path)
    if not file.head:
        raise NlmError(f"{path} is empty.\nGive a file with one example in each row.")
    if _has_object_lines(file):
        return open_records(path, lambda: json_lines(file), f"{file.encoding}, {JSON_LINES}")
    if _is_json(file):
        table = read_json_table(path, file.read())
        return dataclasses.replace(table, notes=[file.encoding, *table.notes])
    if prompts and _is_plain(file, config):
        config = dataclasses.replace(config, delimiter="none", header=False)
    return open_delimited(file, config, labelled=labelled, headings=headings)


def _is_json(file: TextFile) -> bool:
    named_so = suffix_of(file.path) in (".json", *JSON_LINES_SUFFIXES)
    return named_so or bool(re.match(r'\s*(\[\s*)?\{\s*"', file.head))


def _has_object_lines(file: TextFile) -> bool:
    return bool(re.match(r'\s*\{ *".*\}\s*\n\{ *"', file.head))


def _is_plain(file: TextFile, config: DataConfig) -> bool:
    stated = config.text or config.delimiter or config.header or is_table_file(str(file.path))
    return not (stated or all("\t" in line for line in file if line.strip()))
