"""The sets that word vectors are scored on: pairs with their similarity, or analogies."""

import re
from dataclasses import dataclass, field

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats.locations import find_files, only
from nlm_jax.data.formats.text import TextFile, composed
from nlm_jax.data.formats.values import parse_number
from nlm_jax.data.reading import BadRow, Reading
from nlm_jax.errors import NlmError

NEITHER = "it is neither two words and a score, nor four words"


@dataclass
class WordSet(Reading):
    pairs: list[tuple[str, str, float]] = field(default_factory=list)
    analogies: list[tuple[str, ...]] = field(default_factory=list)  # a is to b as c is to d

    def amount(self) -> str:
        return f"{len(self.pairs):,} scored pairs and {len(self.analogies):,} analogies"


def read_word_set(source: Source, config: DataConfig) -> WordSet:
    """Read pairs or analogies. Comments start with # or :, and pairs may have a header."""
    found = WordSet(only(source))
    for path in find_files(found.source):
        lines = enumerate(map(composed, TextFile(path, config.encoding)), start=1)
        rows = [(n, _cells(line)) for n, line in lines if not line.startswith(("#", ":", "sep="))]
        for place, (line, cells) in enumerate(row for row in rows if row[1]):
            scores = [parse_number(cell, "comma" if "," in cell else "point") for cell in cells]
            if len(cells) == 3 and all(cells) and scores[2] is not None:
                found.pairs.append((cells[0], cells[1], scores[2]))
            elif len(cells) == 4 and all(cells) and scores[2:] == [None, None]:
                found.analogies.append(tuple(cells))
            elif place or len(cells) != 3:
                found.skipped.append(BadRow(str(path), line, NEITHER))
    found.rows = len(found.pairs) + len(found.analogies)
    found.check_rows(config.skip_bad_rows)
    if not found.rows:
        raise NlmError(f"{found.source} has no pairs or analogies.\nGive a file that has some.")
    return found


def _cells(line: str) -> list[str]:
    delimiter = next((mark for mark in "\t;," if line.count(mark) > 1), r"\s+")
    cells = [cell.strip(' "') for cell in re.split(delimiter, line.strip())]
    while cells and not cells[-1]:  # a spreadsheet's empty columns
        cells.pop()
    return cells
