"""Find a text's entities with an exported tagger, exactly as `nlm predict` does.

`nlm export` copies this file beside the model. It needs only onnxruntime and tokenizers.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

UNSPACED = re.compile("[\u3400-\u9fff\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")
Token = tuple[str, int | None, tuple[int, int], str]  # its text, word, characters and tag


class Tagger:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        self.tags = json.loads(Path(folder, "tags.json").read_text(encoding="utf-8"))

    def __call__(self, text: str) -> list[dict[str, Any]]:
        """Return each entity's text, label and offsets. These count in the text's NFC form."""
        text = unicodedata.normalize("NFC", text)
        found: list[dict[str, Any]] = []
        open_label = None
        for start, end, tag in _words(text, self._tokens(text)):
            letter, _, label = tag.partition("-")
            if letter in "IE" and label == open_label:
                found[-1]["end"] = end
            elif tag != "O":
                found.append({"label": label, "start": start, "end": end})
            open_label = label if letter in "BI" else None
        return [{"text": text[entity["start"] : entity["end"]]} | entity for entity in found]

    def _tokens(self, text: str) -> list[Token]:
        """Read a long text in windows, and tag each token where it has the most context."""
        first = self.tokenizer.encode(text)
        best: dict[int, tuple[int, Token]] = {}
        start = 0
        for row in (first, *first.overflowing):
            names = "input_ids", "attention_mask", "token_type_ids"
            arrays = np.array([[row.ids], [row.attention_mask], [row.type_ids]], np.int64)
            chosen = self.session.run(None, dict(zip(names, arrays, strict=True)))[0][0].argmax(-1)
            tags = (self.tags[index] for index in chosen)
            tokens = zip(row.tokens, row.word_ids, row.offsets, tags, strict=True)
            own = [token for token, of in zip(tokens, row.sequence_ids, strict=True) if of == 0]
            for at, token in enumerate(own):
                if (margin := min(at, len(own) - 1 - at)) > best.get(start + at, (-1,))[0]:
                    best[start + at] = margin, token
            start += len(own) - (self.tokenizer.truncation or {})["stride"]
        return [best[index][1] for index in sorted(best)]


def _words(text: str, tokens: list[Token]) -> Iterator[tuple[int, int, str]]:
    """Give a word its first token's tag. Chinese, Japanese, Korean and Thai go token by token."""
    word = last = None
    numbers = [*(number for _, number, *_ in tokens), None, None]
    for at, (token, number, (start, end), tag) in enumerate(tokens):
        piece = text[start:end]
        if token == "\u2581" and numbers[at + 2] == number and UNSPACED.match(piece):
            continue
        start += len(piece) - len(piece.lstrip())
        if (end := start + len(piece.strip())) == start:
            continue
        while end < len(text) and unicodedata.combining(text[end]):
            end += 1
        if word and number == last and (start < word[1] or _is_inside_word(text, start)):
            word = word[0], max(end, word[1]), word[2]
        else:
            if word:
                yield word
            word = start, end, tag
        last = number
    if word:
        yield word


def _is_inside_word(text: str, at: int) -> bool:
    def is_letter(character: str) -> bool:
        is_wide = unicodedata.east_asian_width(character) == "W" or UNSPACED.match(character)
        return unicodedata.category(character)[0] in "LMN" and not is_wide

    return at > 0 and all(map(is_letter, text[at - 1 : at + 1]))
