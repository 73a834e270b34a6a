"""Token ids on disk: written once for each text and tokenizer, and read through a memory map."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Int

from nlm_jax import console
from nlm_jax.files import cached_folder

VERSION = 2  # raise it whenever the same key would give other tokens
Run = tuple[Sequence[int], bool]  # some ids, and whether they begin a document


@dataclass(frozen=True)
class TokenFile:
    """Documents end to end."""

    path: Path
    dtype: type
    lengths: Int[np.ndarray, " documents"]

    @property
    def ids(self) -> Int[np.ndarray, " tokens"]:
        """A new map each time: one that was kept would keep every page that it had read."""
        if not self.path.stat().st_size:  # which cannot be mapped
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r"))

    @property
    def starts(self) -> Int[np.ndarray, " documents"]:
        return np.cumsum(self.lengths) - self.lengths

    def counts(self, vocab_size: int) -> Int[np.ndarray, " vocabulary"]:
        blocks = (self.ids[at : at + 2**22] for at in range(0, self.lengths.sum(), 2**22))
        return sum((np.bincount(ids, minlength=vocab_size) for ids in blocks), np.zeros(vocab_size))


def cached_tokens(key: Sequence[object], runs: Iterable[Run], vocab_size: int) -> TokenFile:
    """`runs` is gone through only if there is nothing under `key`, which must determine it."""
    digest = hashlib.sha256(repr((VERSION, *key)).encode()).hexdigest()
    dtype = np.uint16 if vocab_size <= 2**16 else np.uint32
    is_whole, write = partial(_is_whole, dtype=dtype), partial(_write, runs=runs, dtype=dtype)
    folder = cached_folder("tokens", digest[:32], is_whole, write)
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
    with (folder / "ids").open("wb") as file, console.stderr.status("Tokenising"):
        for ids, begins in runs:
            if begins:
                lengths.append(0)
            lengths[-1] += len(ids)
            file.write(np.array(ids, dtype).tobytes())
    (folder / "lengths").write_bytes(lengths.tobytes())
