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
from typing import Self

from nlm_jax.data.limits import LONGEST_RECORD, check_unpacked, too_long
from nlm_jax.errors import NlmError, excerpt

BLOCK = 1 << 20
GZIP = b"\x1f\x8b"
BYTE_ORDER_MARKS = {  # UTF-32's come first, because one begins with UTF-16's
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an .xlsx workbook",
    b"\xd0\xcf\x11\xe0": "an .xls workbook",
    GZIP: "compressed twice",
    b"PAR1\x15": "a Parquet file",
}


class TextFile:
    """A file's text, with \\n for every line end. Each pass over its lines reads it again."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._kept = list(_raw_blocks(path)) if is_pipe(path) else None
        self.encoding = _encoding_of(path, self._raw(), encoding)

    @classmethod
    def to_stream(cls, path: Path, encoding: str | None = None) -> Self:
        """Of a file that may not fit in memory."""
        if is_pipe(path):
            raise NlmError(
                f"{path} is a pipe, but a corpus is read several times.\nSave it to a file."
            )
        return cls(path, encoding)

    @cached_property
    def head(self) -> str:
        """The first block that is not blank, if there is one."""
        return next((text for text in self.blocks() if text.strip()), "")

    def read(self) -> str:
        return "".join(self.blocks())

    def __iter__(self) -> Iterator[str]:
        return _lines(self.path, self.blocks())

    def blocks(self) -> Iterator[str]:
        return _decoded(self.path, self._raw(), self.encoding)

    def _raw(self) -> Iterable[bytes]:
        return _raw_blocks(self.path) if self._kept is None else self._kept


def suffix_of(path: Path) -> str:
    """The one that tells the format: .csv for reviews.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pipe(path: Path) -> bool:
    """Or anything else that can be read only once."""
    return path.exists() and not path.is_file()


def begins_with(path: Path, signature: bytes) -> bool:
    if is_pipe(path):
        return False
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def _encoding_of(path: Path, blocks: Iterable[bytes], stated: str | None) -> str:
    head = next(rest := iter(blocks), b"")
    for signature, kind in NOT_TEXT.items():
        if head.startswith(signature):
            raise NlmError(
                f"{path} is {kind}.\nPlain text is needed here: unpack it, or save it as such."
            )
    try:
        b"\0".decode(stated or "utf-8", "ignore")
    except LookupError:
        raise NlmError(f"{stated} is not an encoding.\nTry utf-8, utf-16 or cp1250.") from None
    encoding = stated or _guess_encoding(head, rest)
    if begins_with(path, GZIP):
        deque(rest, 0)  # so that one which is too large is refused before any of it is kept
    return encoding


def _decoded(path: Path, blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    decoder, line, held = codecs.getincrementaldecoder(encoding)(), 1, ""
    for number, raw in enumerate(itertools.chain(blocks, [b""])):
        try:
            text = held + decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line += _unify_line_ends(before.decode(encoding, "replace")).count("\n")
            raise NlmError(
                f"{path}, line {line}: this is not valid {encoding}.\n"
                "Save the file as UTF-8, or name its encoding with --encoding."
            ) from error
        whole = text.rstrip("\r") if raw else text  # the next block may hold the \n of a \r\n
        text, held = (
            _unify_line_ends(whole if number else whole.lstrip("\ufeff")),
            text[len(whole) :],
        )
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise NlmError(
                f"{path}, line {line}: there is a NUL byte, which text does not hold.\n"
                "Remove it, or if the file is UTF-16, pass --encoding utf-16-le."
            )
        line += text.count("\n")
        yield text


def _lines(path: Path, blocks: Iterable[str]) -> Iterator[str]:
    rest, number = "", 1
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        if len(lines[0] if lines else rest) > LONGEST_RECORD:  # the others are within one block
            raise too_long(path, number)
        number += len(lines)
        yield from lines
    if rest:
        yield rest


class _Tidied(str):
    __slots__ = ("written",)
    written: str


def tidy(cell: str) -> str:
    """A cell without the spaces around it, and with its accents composed."""
    if (clean := composed(cell.strip())) == cell:
        return cell
    tidied = _Tidied(clean)
    tidied.written = cell
    return tidied


def verbatim(cell: str) -> str:
    """A tidied cell as the file has it, which is what character offsets count in."""
    return cell.written if isinstance(cell, _Tidied) else cell


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _unify_line_ends(text: str) -> str:
    # Not splitlines: U+2028 and form feeds belong to the text that holds them.
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _raw_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file
        try:
            while raw := stream.read(BLOCK):
                if stream is not file:
                    check_unpacked(path, os.fstat(file.fileno()).st_size, stream.tell())
                yield raw
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise NlmError(
                f"{path} is cut off or damaged ({error}).\nCopy or download it again."
            ) from error


def _guess_encoding(head: bytes, rest: Iterable[bytes]) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    if odd.count(0) > len(odd) / 4 >= even.count(0):
        return "UTF-16-LE"
    if even.count(0) > len(even) / 4 >= odd.count(0):
        return "UTF-16-BE"
    decoder, only_ascii = codecs.getincrementaldecoder("utf-8")(), True
    for raw in itertools.chain([head], rest, [b""]):
        try:
            only_ascii &= decoder.decode(raw, final=not raw).isascii()
        except UnicodeDecodeError as error:
            return "Windows-1252" if only_ascii and _looks_western(error.object) else "UTF-8"
    return "UTF-8"


def _looks_western(raw: bytes) -> bool:
    """Whether bytes that are not UTF-8 are Western text, with an accent here and there.

    Any bytes decode as Windows-1252, so damaged UTF-8 and other alphabets must be told apart.
    """
    text = raw.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(re.findall(r"[^\x00-\x7f]", text)) - invalid
    in_long_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", raw)))
    return valid < invalid / 10 and in_long_runs < invalid / 3


def checked_texts(texts: Iterable[str]) -> list[str]:
    found = list(texts) if isinstance(texts, Iterable) else [texts]
    for number, text in enumerate(found, start=1):
        if not isinstance(text, str):
            raise NlmError(f"Text {number} is {excerpt(repr(text))}, not a string.")
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise NlmError(f"Text {number}, {excerpt(text)}, is not valid Unicode.\nUse UTF-8.")
    return found
