"""Token ids on disk: written once for each text and tokenizer, and read through a memory map."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from nlm_jax import console
from nlm_jax.files import cached_folder, remembered

VERSION = 3  # raise it whenever the same key would give other tokens
BLOCK = 2**22  # tokens
Run = tuple[Sequence[int], bool]  # some ids, and whether they begin a document


@dataclass(frozen=True)
class TokenFile:
    """A file holds the tokens of its documents end to end."""

    path: Path
    dtype: Any
    lengths: Int[np.ndarray, " documents"]
    offset: int = 0  # bytes before the first
    scored: "TokenFile | None" = None  # 1 for each token that has a loss, if not all have

    @cached_property
    def size(self) -> int:
        return int(self.lengths.sum())

    @property
    def ids(self) -> Int[np.ndarray, " tokens"]:
        """Map the file afresh, since a map that was kept would keep every page it had read."""
        if not self.size:  # which cannot be mapped
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.size))

    @property
    def starts(self) -> Int[np.ndarray, " documents"]:
        return np.cumsum(self.lengths) - self.lengths

    def blocks(self) -> Iterator[Int[np.ndarray, " block"]]:
        return (self.ids[at : at + BLOCK] for at in range(0, self.size, BLOCK))

    def part(self, first: int, lengths: Int[np.ndarray, " some"]) -> Self:
        """Return documents of these lengths, from the token at `first` on."""
        offset = self.offset + first * np.dtype(self.dtype).itemsize
        return replace(self, lengths=lengths, offset=offset)

    def counts(self, vocab_size: int) -> Int[np.ndarray, " vocabulary"]:
        def count() -> list[float]:
            each = (np.bincount(ids.astype(int), minlength=vocab_size) for ids in self.blocks())
            return sum(each, np.zeros(vocab_size)).tolist()

        key = "counts", str(self.dtype), self.offset, self.size, vocab_size
        return np.array(remembered([self.path], key, count))


def cached_tokens(key: Sequence[object], runs: Iterable[Run], vocab_size: int) -> TokenFile:
    """Return the tokens under `key`, which must determine `runs`. Those are read only once."""
    digest = hashlib.sha256(repr((VERSION, *key)).encode()).hexdigest()
    dtype = np.uint16 if vocab_size <= 2**16 else np.uint32
    write = partial(_write, runs=runs, dtype=dtype)
    folder = cached_folder("tokens", digest[:32], partial(_is_whole, dtype=dtype), write)
    return TokenFile(folder / "ids", dtype, np.fromfile(folder / "lengths", np.int64))


def _is_whole(folder: Path, dtype: type) -> bool:
    try:
        tokens = np.fromfile(folder / "lengths", np.int64).sum()
        return bool((folder / "ids").stat().st_size == tokens * np.dtype(dtype).itemsize)
    except OSError:
        return False


def _write(folder: Path, runs: Iterable[Run], dtype: type) -> None:
    folder.mkdir()
    lengths = array("q")
    with (folder / "ids").open("wb") as file, console.spinner("Tokenising"):
        for ids, begins in runs:
            if begins:
                lengths.append(0)
            lengths[-1] += len(ids)
            file.write(np.array(ids, dtype).tobytes())
    (folder / "lengths").write_bytes(lengths.tobytes())
