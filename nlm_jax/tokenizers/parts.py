"""A long text in parts, which are tokenised one at a time to the same ids as the whole."""

import re
from collections.abc import Iterator

PART = 8192  # characters: a size that tokenises quickly, in little memory
# Just before a space or line end that follows a word: no token of a usual tokenizer spans that.
_BOUNDARIES = [
    re.compile(rf".*{last}(?={first})", re.DOTALL)
    for last, first in ((r"\S", r" \S"), (r"\S", r"\n"))
]


def parts(text: str, size: int) -> Iterator[str]:
    """Yield parts of at most `size` characters, cut between words wherever there are any."""
    start = 0
    while len(text) - start > size:
        found = (boundary.match(text, start, start + size) for boundary in _BOUNDARIES)
        end = next((match.end() for match in found if match), start + size)
        yield text[start:end]
        start = end
    yield text[start:]
