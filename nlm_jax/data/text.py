"""From a file's bytes to text, in whichever encoding it was saved."""

import codecs
import re
import unicodedata
from pathlib import Path

from nlm_jax.errors import NlmError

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
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
}


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The file's text, with \\n for every line end, and the name of its encoding."""
    raw = path.read_bytes()
    for signature, kind in NOT_TEXT.items():
        if raw.startswith(signature):
            raise NlmError(f"{path} is {kind}.\nSave its table as CSV, TSV, JSON or JSON Lines.")
    encoding = encoding or _guess_encoding(raw)
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise NlmError(f"{encoding} is not an encoding.\nTry utf-8, utf-16 or cp1250.") from None
    except UnicodeDecodeError as error:
        line = _unify_line_ends(raw[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise NlmError(
            f"{path}, line {line}: this is not valid {encoding}.\n"
            "Save the file as UTF-8, or name its encoding with --encoding."
        ) from error
    text = _unify_line_ends(text.lstrip("\ufeff"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NlmError(
            f"{path}, line {line}: there is a NUL byte, which text does not hold.\n"
            "Remove it, or if the file is UTF-16, pass --encoding utf-16-le."
        )
    return text, encoding


def tidy(cell: str) -> str:
    """A cell without the spaces around it, and with its accents composed."""
    return unicodedata.normalize("NFC", cell.strip())


def _unify_line_ends(text: str) -> str:
    # Not splitlines: U+2028 and form feeds belong to the text that holds them.
    return re.sub(r"\r+\n|\r", "\n", text)


def _guess_encoding(raw: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return encoding
    even, odd = raw[0:4096:2], raw[1:4096:2]
    if odd.count(0) > len(odd) / 4 >= even.count(0):
        return "UTF-16-LE"
    if even.count(0) > len(even) / 4 >= odd.count(0):
        return "UTF-16-BE"
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError:
        return "Windows-1252" if _looks_western(raw) else "UTF-8"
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
