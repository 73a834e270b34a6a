"""A corpus as documents of sentences, which is what BERT's second objective needs."""

import re
from collections.abc import Iterable, Iterator

from nlm_jax.data.layouts.corpus import Passage
from nlm_jax.tokenizers.parts import PART, parts

END_OF_DOCUMENT = ""
# A full stop may end an abbreviation, so the words on both sides of it are looked at too.
STOP = re.compile(r"""(?<!\w)\w*+(?<![.!?])[.!?]++["'”’)]*(?= +["'“‘(]*(\w\w|[IA] ))|[。！？]+""")  # noqa: RUF001


def sentences(passages: Iterable[Passage], has_records: bool) -> Iterator[str]:
    """Each with the space before it, and END_OF_DOCUMENT after a record, a file or a blank line.

    A line's end also ends a sentence, as in BERT's own format.
    """
    space = ""
    for line in _lines(passages):
        if line is None or not (has_records or line.strip()):
            yield from [END_OF_DOCUMENT] * bool(space)
            space = ""
        elif line.strip():
            for sentence in _split(space + line.strip()):
                yield from parts(sentence, PART)
            space = " "


def _lines(passages: Iterable[Passage]) -> Iterator[str | None]:
    """And None after each record or file."""
    rest = ""
    for text, first in passages:
        if first:
            yield from (rest, None)
            rest = ""
        elif len(rest) > 100 * PART:  # a corpus may be one line
            yield rest
            rest = ""
        *lines, rest = (rest + text).split("\n")
        yield from lines
    yield from (rest, None)


def _split(line: str) -> Iterator[str]:
    start = 0
    for stop in STOP.finditer(line):
        after = stop[1]
        is_title = re.fullmatch(r"[A-Z][a-z]{0,2}\.", stop[0])  # as "Mr." is
        if after is None or (after.istitle() and not is_title):
            yield line[start : stop.end()]
            start = stop.end()
    if start < len(line):
        yield line[start:]
