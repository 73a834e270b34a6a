"""fastText's lines: a text, among words such as __label__bread."""

import json
import re

from nlm_jax.data.table import Row, Table
from nlm_jax.data.text import TextFile, tidy

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*(?:, )?")


def is_fasttext(file: TextFile) -> bool:
    return bool(re.match(r"\s*([^\n\t]* )?__label__[^\s,;|]+( [^\n\t]*)?(\n|$)", file.head))


def read_fasttext(file: TextFile) -> Table:
    lines = [(n, LABEL.sub("", line), LABEL.findall(line)) for n, line in enumerate(file, 1)]
    cell = json.dumps if any(labels[1:] for *_, labels in lines) else "".join
    rows = [Row(n, (tidy(text), tidy(cell(own)))) for n, text, own in lines if own or text.strip()]
    return Table(str(file.path), ("text", "label"), rows, notes=[file.encoding, "fastText"])
