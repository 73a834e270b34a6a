"""Tokenised examples: end to end to save memory, with their places in the text, or in windows."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Int, Shaped

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.scripts import UNSPACED

compose = partial(unicodedata.normalize, "NFC")
OVERLAP = 128  # tokens, as in BERT's SQuAD recipe; half a window where that is less


@dataclass(frozen=True)
class Encoded:
    ids: Int[np.ndarray, " tokens"]
    types: Int[np.ndarray, " tokens"]  # 1 in the second text of a pair, where the model has types
    lengths: Int[np.ndarray, " examples"]
    truncated: Bool[np.ndarray, " examples"]

    @staticmethod
    def of(
        ids: Sequence[Int[np.ndarray, " length"]],
        types: Sequence[Int[np.ndarray, " length"]],
        truncated: Sequence[bool],
    ) -> "Encoded":
        return Encoded(
            np.concatenate([np.empty(0, np.int32), *ids]),
            np.concatenate([np.empty(0, np.int8), *types]),
            np.array([len(some) for some in ids], np.int32),
            np.array(truncated, bool),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Int[np.ndarray, " examples"]:
        """Return where each example begins in `ids` and `types`."""
        return np.cumsum(self.lengths) - self.lengths


class Located(NamedTuple):
    """This holds a text's or a pair's tokens. The last two fields cover only its last text."""

    ids: Int[np.ndarray, " tokens"]
    types: Int[np.ndarray, " tokens"]
    first: int  # the index of the last text's first token
    spans: Int[np.ndarray, "own 2"]  # in characters, without the spaces around a token
    begins_word: Bool[np.ndarray, " own"]  # a punctuation mark is a word of its own


def locate(encoding: tokenizers.Encoding, texts: tuple[str, ...], closing: int) -> Located:
    """Find the places of the last text's tokens, which `closing` special tokens follow."""
    text = texts[-1]
    ids = encoding.ids
    end = len(ids) - closing
    first = end - encoding.sequence_ids.count(len(texts) - 1)
    spans, begins = [], []
    last_stop, last_word = 0, None
    words = [*encoding.word_ids[first:end], None, None]
    tokens = encoding.tokens[first:end]
    for at, (start, stop) in enumerate(encoding.offsets[first:end]):
        # SentencePiece's lone space gets the next letter's place. It stands for a word, but not
        # for the first of a run of words that has no spaces.
        word = words[at]
        is_run = words[at + 2] == word and _is_unspaced(text[start:stop])
        piece = "" if tokens[at] == "\u2581" and is_run else text[start:stop]
        start += len(piece) - len(piece.lstrip())
        stop = start + len(piece.strip())
        while start < stop < len(text) and unicodedata.combining(text[stop]):
            stop += 1  # an uncased tokenizer drops the accent, which is still the word's
        # Not every tokenizer knows words, so the text is asked too. Bytes may share a character.
        joined = word == last_word and (start < last_stop or _is_inside_word(text, start))
        begins.append(start < stop and not joined)
        spans.append((start, stop))
        if start < stop:
            last_stop, last_word = stop, word
    return Located(
        np.array(ids, np.int32),
        np.array(encoding.type_ids, np.int8),
        first,
        np.array(spans, np.int32).reshape(-1, 2),
        np.array(begins, bool),
    )


def as_written(tokens: Located, text: str) -> Located:
    """Move the tokens' places from the text with composed accents to the text as it is."""
    if unicodedata.is_normalized("NFC", text):
        return tokens
    places, start = [], 0  # for each composed character, where it begins
    for end in range(1, len(text) + 1):
        character = compose(text[start:end])
        after = text[end : end + 1]
        if not after or not (
            unicodedata.combining(after) or len(compose(character + after)) <= len(character)
        ):
            places += [min(start + number, end - 1) for number in range(len(character))]
            start = end
    return tokens._replace(spans=np.array([*places, len(text)], np.int32)[tokens.spans])


def _is_inside_word(text: str, at: int) -> bool:
    return at > 0 and all(map(_is_letter, text[at - 1 : at + 1]))


def _is_letter(character: str) -> bool:
    """Recognise a letter of a script with spaces. In the others, any token may begin a word."""
    is_wide = unicodedata.east_asian_width(character) == "W"
    return unicodedata.category(character)[0] in "LMN" and not (is_wide or _is_unspaced(character))


def _is_unspaced(text: str) -> bool:
    return bool(re.match(f"[{UNSPACED}]", text))


class Window(NamedTuple):
    covered: range  # which tokens of the example's last text it holds
    at: int  # where the first of them is among the tokens of all windows
    start: int  # and where the window's own first token, its [CLS], is

    @property
    def flat(self) -> slice:
        return slice(self.at, self.at + len(self.covered))


@dataclass(frozen=True)
class Windowed:
    located: Sequence[Located]  # for each example
    windows: list[list[Window]]  # for each example
    encoded: Encoded  # of all the windows; `truncated` says that a pair's first text was cut

    @property
    def owners(self) -> Int[np.ndarray, " windows"]:
        """Return the example that each window is of."""
        return np.repeat(np.arange(len(self.windows)), list(map(len, self.windows)))

    def central(self, example: int) -> Int[np.ndarray, " own"]:
        """Return each token's place among all, in the window that gives it the most context."""
        count = len(self.located[example].spans)
        places = np.zeros(count, int)
        context = np.full(count, -1)
        for window in self.windows[example]:
            steps = np.arange(len(window.covered))
            covered = window.covered.start + steps
            margins = np.minimum(steps, steps[::-1])
            better = margins > context[covered]
            places[covered[better]] = window.at + steps[better]
            context[covered[better]] = margins[better]
        return places

    def spread(
        self, values: Sequence[Shaped[np.ndarray, " own"]], elsewhere: int
    ) -> Int[np.ndarray, " tokens"]:
        """Put a value for each token of each example's last text in every window that has it."""
        flat = np.full(len(self.encoded.ids), elsewhere, np.int32)
        for own_values, windows in zip(values, self.windows, strict=True):
            for window in windows:
                flat[window.flat] = own_values[window.covered.start : window.covered.stop]
        return flat


def in_windows(
    located: Sequence[Located], max_length: int, separators: int, most_overlap: int = OVERLAP
) -> Windowed:
    """Cut examples into overlapping windows. Each repeats a pair's first text and its `separators`.

    That text is cut only where it would take more than half of a window.
    """
    ids, types, cut = [], [], []
    windows: list[list[Window]] = []
    start = 0
    for example in located:
        count = len(example.spans)
        before = np.arange(example.first)
        after = np.arange(example.first + count, len(example.ids))
        most = max(max_length // 2, max_length - len(after) - count, separators + 1)
        if len(before) > most:
            before = np.delete(before, np.s_[most - separators : len(before) - separators])
        capacity = max_length - len(before) - len(after)
        if capacity < 2:
            raise no_room(max_length)
        overlap = overlap_for(capacity, most_overlap)
        windows.append([])
        for first in range(0, max(1, count - overlap), capacity - overlap):
            covered = range(first, min(first + capacity, count))
            kept = np.concatenate([before, example.first + np.array(covered, int), after])
            windows[-1].append(Window(covered, start + len(before), start))
            ids.append(example.ids[kept])
            types.append(example.types[kept])
            cut.append(len(before) < example.first)
            start += len(kept)
    return Windowed(located, windows, Encoded.of(ids, types, cut))


def overlap_for(capacity: int, most: int = OVERLAP) -> int:
    """Return how many tokens two windows share, if each holds so many of the text."""
    return min(most, capacity // 2)


def no_room(max_length: int, least: int = 16) -> NlmError:
    return NlmError(
        f"data.max_length is {max_length}, which leaves no room beside the special tokens.\n"
        f"Set it to at least {least}."
    )
