"""From a file's bytes to text, in whichever encoding it was saved."""

import codecs
import gzip
import itertools
import os
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import chardet
from chardet import EncodingEra

from nlm_jax.data.reading import LONGEST_RECORD, TOO_LONG
from nlm_jax.errors import NlmError, excerpt

BLOCK = 1 << 20
GZIP = b"\x1f\x8b"
ALWAYS_UNPACKED = 2**27  # bytes
MOST_EXPANSION = 100  # Text packs to about a third, and a table to a tenth.
AS_NUL = "nlm-as-nul"  # No text holds a NUL, so one marks the first byte that does not decode.
codecs.register_error(AS_NUL, lambda error: ("\0", getattr(error, "end", 0)))
LONG_ASCII = re.compile(rb"(?<![\t-\r -~])([\t-\r -~]{100})[\t-\r -~]+([\t-\r -~]{100})")
WEIGHED = 1 << 14  # bytes, which is all that chardet weighs, whatever it is given
# On 26 small files, each wrong guess had less confidence than this, or a runner-up this close.
UNSURE, CLOSE = 0.01, 0.8


class TextFile:
    """A file is read as text with \\n for every line end, and again at each pass over its lines."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._stated = encoding
        self._kept = list(_raw_blocks(path)) if is_pipe(path) else None
        if begins_with(path, GZIP):
            deque(self._raw(), 0)  # One that is too large is refused before any of it is kept.

    @cached_property
    def encoding(self) -> str:
        return self._stated or _encoding_of(self.path, self._raw())

    @classmethod
    def to_stream(cls, path: Path, encoding: str | None = None) -> Self:
        """Open a file that may not fit in memory."""
        if is_pipe(path):
            raise NlmError(f"{path} is a pipe, but a corpus is read twice.\nSave it to a file.")
        return cls(path, encoding)

    @cached_property
    def head(self) -> str:
        """Return the first block that is not blank, if there is one."""
        return next((text for text in self.blocks() if text.strip()), "")

    def __iter__(self) -> Iterator[str]:
        rest = ""
        number = 1
        for block in self.blocks():
            *lines, rest = (rest + block).split("\n")
            if len(lines[0] if lines else rest) > LONGEST_RECORD:  # Others are within one block.
                raise NlmError(f"{self.path}, line {number}: {TOO_LONG}.\nSplit it.")
            number += len(lines)
            yield from lines
        if rest:
            yield rest

    def blocks(self) -> Iterator[str]:
        return _decoded(self.path, self._raw(), self.encoding)

    def _raw(self) -> Iterable[bytes]:
        return _raw_blocks(self.path) if self._kept is None else self._kept


def suffix_of(path: Path) -> str:
    """Return the suffix that tells the format: .csv for reviews.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pipe(path: Path) -> bool:
    """Tell whether a path is a pipe, or anything else that can be read only once."""
    return path.exists() and not path.is_file()


def begins_with(path: Path, signature: bytes) -> bool:
    if is_pipe(path):
        return False
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    """Refuse a size that no real data set has, before it fills the memory."""
    if unpacked > max(ALWAYS_UNPACKED, MOST_EXPANSION * packed):
        raise NlmError(
            f"{path} unpacks to over {ALWAYS_UNPACKED >> 20} MiB and {MOST_EXPANSION} times its "
            "size, which is the limit.\nIf you trust it, unpack it or save it as CSV."
        )


def _encoding_of(path: Path, blocks: Iterable[bytes]) -> str:
    """Return the likeliest encoding, unless a close rival reads some word in another way."""
    raw = _without_long_ascii(blocks)
    options: Any = {"encoding_era": EncodingEra.MODERN_WEB, "prefer_superset": True}
    guesses = chardet.detect_all(raw, ignore_threshold=True, **options)
    if (encoding := guesses[0]["encoding"]) is None:
        kind = guesses[0]["mime_type"]
        raise NlmError(f"{path} is {kind}.\nUnpack it, or save it as plain text.")
    if encoding.lower().startswith("utf"):
        return encoding
    scores = {str(guess["encoding"]): guess["confidence"] for guess in guesses}
    # chardet drops UTF-8 for one stray byte, so that is scored by the words that it can read: half
    # of them make it certain. If it wins, decoding names the line of the stray byte.
    words = [word for word in raw.split() if not word.isascii()]
    readable = sum("\ufffd" not in word.decode(errors="replace") for word in words)
    if score := 2 * readable / len(words) if words else 1:
        if score >= scores[encoding]:
            return "utf-8"
        scores["utf-8"] = score
    least = CLOSE * scores[encoding] if scores[encoding] >= UNSURE else 0
    for rival in (name for name, score in scores.items() if score >= least):
        for word in words:
            ours, theirs = (word.decode(name, "replace") for name in (encoding, rival))
            if ours != theirs:
                raise NlmError(
                    f"{path} could be in {encoding}, where it has {excerpt(ours, 30)}, or in "
                    f"{rival}, where that is {excerpt(theirs, 30)}.\n"
                    "Name its encoding with --encoding, or save it as UTF-8."
                )
    return encoding


def _without_long_ascii(blocks: Iterable[bytes]) -> bytes:
    """Return a file's start without its long runs of ASCII, which all code pages read alike."""
    raw = b""
    for block in blocks:
        if not block.isascii() or b"\0" in block:
            raw += LONG_ASCII.sub(rb"\1\2", block)
        if len(raw) > WEIGHED:
            break
    return raw


def _decoded(path: Path, blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    line = 1
    held = ""
    texts = codecs.iterdecode(blocks, encoding, AS_NUL)
    for number, text in enumerate(itertools.chain(texts, [""])):
        whole = (held + text).rstrip("\r") if text else held  # The \n of a \r\n may come next.
        held = (held + text)[len(whole) :]
        # splitlines would also cut at U+2028 and form feeds, which belong to the text.
        text = re.sub(r"\r+\n|\r", "\n", whole)
        line += text.partition("\0")[0].count("\n")
        if "\0" in text:
            raise NlmError(
                f"{path}, line {line}: this is not valid text in {encoding}.\n"
                "Save the file as UTF-8, or name its encoding with --encoding."
            )
        yield text if number else text.lstrip("\ufeff")


class _Tidied(str):
    __slots__ = ("written",)
    written: str


def tidy(cell: str) -> str:
    """Strip the spaces around a cell, and compose its accents."""
    if (clean := composed(cell.strip())) == cell:
        return cell
    tidied = _Tidied(clean)
    tidied.written = cell
    return tidied


def verbatim(cell: str) -> str:
    """Return a tidied cell as the file has it, which is what character offsets count in."""
    return cell.written if isinstance(cell, _Tidied) else cell


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _raw_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file
        try:
            while raw := stream.read(BLOCK):
                if stream is not file:
                    check_unpacked(path, os.fstat(file.fileno()).st_size, stream.tell())
                yield raw
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise NlmError(f"{path} is cut off or damaged ({error}).\nCopy it again.") from error
