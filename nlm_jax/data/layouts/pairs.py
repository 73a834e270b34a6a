"""Sources with their targets: from a table, or streamed from two parallel files."""

import hashlib
import itertools
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool

from nlm_jax import console
from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats.locations import find_files
from nlm_jax.data.formats.text import TextFile, tidy
from nlm_jax.data.layouts.examples import read_dataset
from nlm_jax.data.reading import EMPTY_TARGET, EMPTY_TEXT, BadRow, Columns, Reading
from nlm_jax.errors import NlmError

Pair = tuple[str, str]
MOST_HELD_OUT = 1000  # each is translated at every evaluation


@dataclass
class Pairs(Reading):
    read: Callable[[], Iterable[Pair]] = list
    hashes: array = field(default_factory=lambda: array("I"))  # of each source
    fingerprint: str = ""

    def amount(self) -> str:
        return f"{self.rows:,} pairs"

    def held_out(self, share: float) -> Bool[np.ndarray, " pairs"]:
        """Choose about a share of the pairs, never all. A source's targets stay on one side."""
        hashes = np.array(self.hashes)
        count = min(round(share * self.rows), MOST_HELD_OUT)
        chosen = hashes <= np.sort(hashes)[max(count, 1) - 1]
        return chosen & (hashes < hashes.max()) & bool(share)

    def _count(self, pairs: Iterable[Pair]) -> None:
        digest = hashlib.sha256()
        for pair in pairs:
            self.hashes.append(zlib.crc32(pair[0].encode()))
            digest.update(ascii(pair).encode())
        self.rows = len(self.hashes)
        self.fingerprint = digest.hexdigest()


def read_pairs(source: Source, config: DataConfig, usual: Columns | None = None) -> Pairs:
    if not isinstance(source, str) and len(source) != 1:
        return _read_parallel(source, config)
    table = read_dataset(source, config, "target", usual)
    listed = [(example.texts[0], example.label) for example in table.examples]
    pairs = Pairs(table.source, table.columns, 0, table.skipped, table.notes, lambda: listed)
    pairs._count(listed)
    return pairs


def _read_parallel(sources: Sequence[str], config: DataConfig) -> Pairs:
    if len(sources) != 2:
        raise NlmError(f"{len(sources)} sources are given.\nGive one table, or two parallel files.")
    if config.header or config.delimiter:
        console.warn("Parallel files have no header or delimiter: each line is one text.")
    sides = [find_files(source) for source in sources]
    if len(sides[0]) != len(sides[1]):
        raise NlmError(
            f"{sources[0]} is {len(sides[0])} file(s), and {sources[1]} is {len(sides[1])}.\n"
            "Give a target file for each source file."
        )
    files = [[TextFile.to_stream(path, config.encoding) for path in side] for side in sides]

    def lines() -> Iterator[tuple[Sequence[TextFile], int, Pair]]:
        for both in zip(*files, strict=True):
            yield from ((both, *numbered) for numbered in _side_by_side(both))

    def checked() -> Iterator[Pair]:
        for both, line, pair in lines():
            if all(pair):
                yield pair
            elif any(pair):
                empty, reason = (both[1], EMPTY_TARGET) if pair[0] else (both[0], EMPTY_TEXT)
                pairs.skipped.append(BadRow(str(empty.path), line, reason))

    pairs = Pairs(" and ".join(sources), read=lambda: (pair for *_, pair in lines() if all(pair)))
    pairs.notes += [f"{file.encoding}, one text on each line" for side in files for file in side]
    pairs._count(checked())
    pairs.check_rows(config.skip_bad_rows)
    if not pairs.rows:
        raise NlmError(f"{pairs.source} are empty.\nGive files with one text on each line.")
    return pairs


def _side_by_side(files: Sequence[TextFile]) -> Iterator[tuple[int, Pair]]:
    """Yield numbered pairs of lines. Blank lines count, and only those at the end may differ."""
    both = itertools.zip_longest(*files)
    for line, (source, target) in enumerate(both, start=1):
        pair = tidy(source or ""), tidy(target or "")
        if None in (source, target) and any(pair):
            counts = [sum(1 for _ in file) for file in files]
            raise NlmError(
                f"{files[0].path} has {counts[0]:,} lines, but {files[1].path} has {counts[1]:,}.\n"
                "Each line of one must be the translation of that line of the other."
            )
        yield line, pair
