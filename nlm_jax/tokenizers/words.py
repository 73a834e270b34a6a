"""Tokenizers of whole words: word2vec's, with every word that is common enough, and numerals."""

from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.tokenizer import Tokenizer
from nlm_jax.tokenizers.training import SPECIALS, WORDS, numbered, with_specials

FIRST_WORD = len(SPECIALS)  # the ids before it stand for no word


def common_words(texts: Iterable[str], most: int, min_count: int, lowercase: bool) -> list[str]:
    counts = Counter[str]()
    for text in texts:
        pieces = WORDS.pre_tokenize_str(text.lower() if lowercase else text)
        counts.update(word for word, _ in pieces)
    words = [w for w, n in counts.most_common() if n >= min_count and w not in ("\n", "<unk>")]
    if len(words) < 2:
        raise NlmError(
            f"No two words occur {min_count} times each.\n"
            "Give more text, or lower tokenizer.min_count."
        )
    return words[: max(2, most - FIRST_WORD)]


def tokenizer_of(words: Iterable[str]) -> Tokenizer:
    """Build a tokenizer of these words, which lowers a text's letters if none has a capital.

    The start token keeps every text from being empty.
    """
    ids = numbered(words)
    backend = tokenizers.Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = WORDS
    if all(word == word.lower() for word in ids):
        backend.normalizer = normalizers.Lowercase()
    return with_specials(backend, SPECIALS).framed("start")


def numerals(count: int) -> Tokenizer:
    """Build a tokenizer for ids whose own is not known: the text "7 12" is the ids 7 and 12."""
    ids = {str(number): number for number in range(count)} | {"<unk>": count}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return with_specials(backend, {"unk_token": "<unk>"})
