"""fastText's lines: a text, among words such as __label__bread."""

import json
import re

from nlm_jax.data.formats.table import Row, Table
from nlm_jax.data.formats.text import TextFile, tidy

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*(?:, )?")


def is_fasttext(file: TextFile) -> bool:
    """With one label and then a tab, it is a TSV file."""
    lines = [line for line in file.head.split("\n")[:100] if line.strip()]
    found = sum(bool(re.fullmatch(r"([^\t]* )?__label__[^\s,;|]+( [^\t]*)?", s)) for s in lines)
    return found > len(lines) / 2 or any(re.match(r"__label__\S+ __label__", s) for s in lines)


def read_fasttext(file: TextFile) -> Table:
    lines = [(n, LABEL.sub("", line), LABEL.findall(line)) for n, line in enumerate(file, 1)]
    cell = json.dumps if any(labels[1:] for *_, labels in lines) else "".join
    rows = [
        Row(n, (tidy(text), tidy(cell(found)))) for n, text, found in lines if found or text.strip()
    ]
    return Table(str(file.path), ("text", "label"), rows, notes=[file.encoding, "fastText"])
