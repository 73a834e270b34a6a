"""From a SOURCE to tables, by the reader that each file's contents call for."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig
from nlm_jax.data import parquet, tfds, workbook
from nlm_jax.data.class_folders import read_class_folders
from nlm_jax.data.delimited import is_table_file, read_delimited
from nlm_jax.data.json_tables import json_lines_table, read_json_table, records_table
from nlm_jax.data.locations import find_files
from nlm_jax.data.names import name_key
from nlm_jax.data.table import Table
from nlm_jax.data.text import composed, find_encoding, read_blocks, read_lines, read_text, suffix_of
from nlm_jax.errors import NlmError

JSON_LINES = (".jsonl", ".ndjson")
RECORDS_AT_ONCE = 200


class PlainText(NamedTuple):
    path: str
    text: str
    encoding: str


def read_tables(
    source: str,
    config: DataConfig,
    *,
    labelled: bool,
    headings: Set[str] = frozenset(),
    prompts: bool = False,
) -> list[Table]:
    """One table for each file, in the order of their names. `headings` also mark a header.

    Any line of a plain file of `prompts` is one, even if it looks like a header or holds a tab.
    """
    if source.startswith(tfds.SCHEME):
        tables = [records_table(source, enumerate(tfds.records(source), 1), tfds.NAME)]
    elif Path(source).expanduser().is_dir():
        tables = [read_class_folders(Path(source).expanduser(), config.encoding)]
    else:
        paths = find_files(source)
        tables = [_read_file(path, config, labelled, headings, prompts) for path in paths]
    return list(map(_with_rows, tables))


def _with_rows(table: Table) -> Table:
    if not table.rows:
        raise NlmError(
            f"{table.path} has no rows of data.\nGive a file with one example in each row."
        )
    return table


def read_tables_or_texts(
    source: str, config: DataConfig, headings: Set[str], *, labelled: bool
) -> Sequence[Table | PlainText]:
    """A text file is left as it is, unless it is CSV, JSON, or has sentences under `headings`."""
    if source.startswith(tfds.SCHEME) or Path(source).expanduser().is_dir():
        return read_tables(source, config, labelled=labelled)

    def read(path: Path) -> Table | PlainText:
        if parquet.is_parquet(path) or workbook.is_workbook(path):
            return _with_rows(_read_file(path, config, labelled, headings))
        plain = PlainText(str(path), *read_text(path, config.encoding))
        first, second, *_ = (*plain.text.lstrip().split("\n", 2), "")
        names = set(map(name_key, re.split("[\t,;|]", first)))
        headed = len(names) > 1 and names & headings and re.search(r" |\[", second)
        if headed or suffix_of(path) == ".csv" or _is_json(plain):
            return _with_rows(text_table(plain, config, labelled, headings))
        return plain

    return list(map(read, find_files(source)))


def holds_records(path: Path, config: DataConfig) -> bool:
    """Whether a file of a corpus is a table, rather than one stream of text."""
    named_so = is_table_file(str(path)) or suffix_of(path) == ".json" or bool(config.text)
    is_binary = parquet.is_parquet(path) or workbook.is_workbook(path)
    return named_so or is_binary or _is_json_lines(path, config)


def stream_tables(source: str, config: DataConfig) -> Iterator[Table]:
    """Tables of documents: a few records at a time, where the format allows it."""
    if source.startswith(tfds.SCHEME):
        yield from _in_batches(source, tfds.records(source), tfds.NAME)
        return
    for path in find_files(source):
        if parquet.is_parquet(path):
            yield from _in_batches(str(path), parquet.records(path), parquet.NAME)
        elif not workbook.is_workbook(path) and _is_json_lines(path, config):
            encoding = find_encoding(path, config.encoding)
            lines = (pair for pair in enumerate(read_lines(path, encoding), 1) if pair[1].strip())
            while some := list(itertools.islice(lines, RECORDS_AT_ONCE)):
                yield _noted(json_lines_table(str(path), some), encoding)
        else:
            yield _read_file(path, config, labelled=False)


def _in_batches(name: str, records: Iterator[dict[str, Any]], layout: str) -> Iterator[Table]:
    numbered = enumerate(records, start=1)
    while some := list(itertools.islice(numbered, RECORDS_AT_ONCE)):
        yield records_table(name, some, layout, composed)


def _read_file(
    path: Path,
    config: DataConfig,
    labelled: bool,
    headings: Set[str] = frozenset(),
    prompts: bool = False,
) -> Table:
    if parquet.is_parquet(path):
        return records_table(str(path), enumerate(parquet.records(path), 1), parquet.NAME)
    if workbook.is_workbook(path):
        return workbook.read_workbook(path, config, headings)
    plain = PlainText(str(path), *read_text(path, config.encoding))
    return text_table(plain, config, labelled, headings, prompts)


def _is_json(plain: PlainText) -> bool:
    named_so = suffix_of(Path(plain.path)) in (".json", *JSON_LINES)
    return named_so or bool(re.match(r'\s*(\[\s*)?\{\s*"', plain.text))


def text_table(
    plain: PlainText, config: DataConfig, labelled: bool, headings: Set[str], prompts: bool = False
) -> Table:
    path, text, encoding = Path(plain.path), plain.text, plain.encoding
    if not text.strip():
        raise NlmError(f"{path} is empty.\nGive a file with one example in each row.")
    if _is_json(plain):
        return _noted(read_json_table(str(path), text), encoding)
    if prompts and _is_plain(path, text, config):
        config = dataclasses.replace(config, delimiter="none", header=False)
    table = read_delimited(str(path), text, config, labelled=labelled, headings=headings)
    return _noted(table, encoding)


def _noted(table: Table, encoding: str) -> Table:
    return dataclasses.replace(table, notes=[encoding, *table.notes])


def _is_json_lines(path: Path, config: DataConfig) -> bool:
    if suffix_of(path) in JSON_LINES:
        return True
    head = next(read_blocks(path, find_encoding(path, config.encoding)))
    return bool(re.match(r'\s*\{ *".*\}\s*\n\{ *"', head))


def _is_plain(path: Path, text: str, config: DataConfig) -> bool:
    stated = config.text or config.delimiter or config.header
    tabbed = all("\t" in line for line in text.split("\n") if line.strip())
    return not (stated or tabbed or is_table_file(str(path)))
