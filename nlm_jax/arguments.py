"""Checking the texts that a Python program passes."""

from collections.abc import Iterable, Mapping

from nlm_jax.errors import NlmError, excerpt


def refuse_table(texts: object) -> None:
    """Iterating over a table or a dict gives its column names, which would pass for texts."""
    if isinstance(texts, Mapping) or hasattr(texts, "columns") or hasattr(texts, "column_names"):
        raise NlmError(
            f"A {type(texts).__name__} is given where texts are needed.\n"
            'Give one of its columns, as in table["text"].'
        )


def checked_texts(texts: Iterable[str]) -> list[str]:
    refuse_table(texts)
    found = list(texts) if isinstance(texts, Iterable) else [texts]
    for number, text in enumerate(found, start=1):
        if not isinstance(text, str):
            raise NlmError(f"Text {number} is {excerpt(repr(text))}, not a string.")
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise NlmError(f"Text {number}, {excerpt(text)}, is not valid Unicode.\nUse UTF-8.")
    return found
