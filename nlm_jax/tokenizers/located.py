"""Tokens with their places in the text."""

import re
import unicodedata
from functools import partial
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from nlm_jax.tokenizers.scripts import UNSPACED

compose = partial(unicodedata.normalize, "NFC")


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
