"""From a SOURCE, a file or a glob, to tables."""

import dataclasses
import glob
import re
from collections.abc import Set
from pathlib import Path

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.delimited import is_table_file, read_delimited
from nlm_jax.data.json_tables import read_json_table
from nlm_jax.data.table import Table
from nlm_jax.data.text import read_text
from nlm_jax.errors import NlmError, did_you_mean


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
    return [read_table(path, config, labelled, headings, prompts) for path in find_files(source)]


def only(source: Source) -> str:
    """The one file or glob of a task that does not read parallel files."""
    sources = [source] if isinstance(source, str) else source
    if len(sources) != 1:
        raise NlmError(
            f"{len(sources)} sources are given, where one is read.\n"
            "For several files, give a quoted glob such as 'data/*.txt'."
        )
    return sources[0]


def find_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        raise NlmError(
            f"{source} is a folder.\nName a file in it, or a glob such as '{path}/*.csv'."
        )
    if path.exists():
        return [path]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return files
    beside = [str(file) for file in path.parent.glob("*") if file.is_file()]
    hint = did_you_mean(str(path), beside) or "Check the path."
    raise NlmError(f"{source} does not exist.\n{hint}")


def read_table(
    path: Path,
    config: DataConfig,
    labelled: bool,
    headings: Set[str] = frozenset(),
    prompts: bool = False,
) -> Table:
    text, encoding = read_text(path, config.encoding)
    if not text.strip():
        raise NlmError(f"{path} is empty.\nGive a file with one example in each row.")
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or looks_like_json:
        table = read_json_table(str(path), text)
    else:
        if prompts and _is_plain(path, text, config):
            config = dataclasses.replace(config, delimiter="none", header=False)
        table = read_delimited(str(path), text, config, labelled=labelled, headings=headings)
    if not table.rows:
        raise NlmError(f"{path} has no rows of data.\nGive a file with one example in each row.")
    return dataclasses.replace(table, notes=[encoding, *table.notes])


def _is_plain(path: Path, text: str, config: DataConfig) -> bool:
    stated = config.text or config.delimiter or config.header
    tabbed = all("\t" in line for line in text.split("\n") if line.strip())
    return not (stated or tabbed or is_table_file(str(path)))
