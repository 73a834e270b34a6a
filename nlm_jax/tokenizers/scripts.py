"""Where words end, in scripts with spaces and without, and the cutting of a long text there."""

import re
from collections.abc import Iterator

IDEOGRAPHS = "\u3400-\u9fff"
OTHER_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff"  # Thai to Myanmar, Khmer and kana
UNSPACED = IDEOGRAPHS + OTHER_UNSPACED
PUNCTUATION = r"!-/:-@\[-`{-~"  # ASCII's, since \w would cut Hindi's words at their vowel signs
# A word, a punctuation mark, or one character of a script that has no spaces.
WORD = rf"[^\s{PUNCTUATION}{UNSPACED}]+|\S"
PART = 8192  # characters: a size that tokenises quickly, in little memory
# Just before a space or line end that follows a word: no token of a usual tokenizer spans that.
_BOUNDARIES = [
    re.compile(rf".*{last}(?={first})", re.DOTALL)
    for last, first in ((r"\S", r" \S"), (r"\S", r"\n"))
]


def parts(text: str, size: int) -> Iterator[str]:
    """Yield parts of at most `size` characters, cut between words so that no token changes."""
    start = 0
    while len(text) - start > size:
        found = (boundary.match(text, start, start + size) for boundary in _BOUNDARIES)
        end = next((match.end() for match in found if match), start + size)
        yield text[start:end]
        start = end
    yield text[start:]
