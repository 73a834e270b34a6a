"""Changes to a published tokenizer that let it read a file. They need no new embeddings.

Each is a step in tokenizer.json, so Transformers and an export tokenise as training did.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, normalizers, pre_tokenizers

from nlm_jax.tokenizers.scripts import UNSPACED
from nlm_jax.tokenizers.tokenizer import Tokenizer

MOST_SYMBOLS = 200  # since each costs a pass over every text
MOST_AFFIXES = 500
BY_SYLLABLES = f"{UNSPACED}\uac00-\ud7a3"  # Korean's words are cut between their tokens too.


def unknown_symbols(tokenizer: Tokenizer, texts: Iterable[str]) -> list[str]:
    """Return the emoji and other symbols that are not in the vocabulary, commonest first."""
    counts = Counter(c for text in texts if not text.isascii() for c in sorted(set(text)))
    symbols = [c for c, _ in counts.most_common() if unicodedata.category(c)[0] == "S"]
    encoded = zip(symbols, tokenizer.encode_bare(symbols), strict=True)
    return [symbol for symbol, ids in encoded if tokenizer.unknown_id in ids][:MOST_SYMBOLS]


def naming(tokenizer: Tokenizer, symbols: Iterable[str]) -> Tokenizer:
    """Read each symbol as its Unicode name, such as "pouting face". A skin tone is dropped."""

    def name(symbol: str) -> str:
        is_modifier = unicodedata.category(symbol) == "Sk"
        return " " if is_modifier else f" {unicodedata.name(symbol).lower()} "

    return tokenizer.preceded_by(normalizing=[normalizers.Replace(s, name(s)) for s in symbols])


def cutting(tokenizer: Tokenizer, prefixes: Iterable[str], suffixes: Iterable[str]) -> Tokenizer:
    """Make a word of its own of each of these beginnings and endings, such as Finnish's -ssa."""

    def any_of(affixes: Iterable[str], before: str, after: str) -> str:
        return "|".join(
            pattern if _is_by_syllables(affix) else f"{before}{pattern}{after}"
            for affix in sorted(affixes, key=lambda affix: (-len(affix), affix))
            if (pattern := "".join(map(_literal, tokenizer.normalized(affix).strip(" \u2581"))))
        )

    steps = []
    if pattern := any_of(suffixes, "", r"(?!\w)"):
        steps.append(pre_tokenizers.Split(Regex(rf"(?<=\w)(?={pattern})."), "merged_with_next"))
    # A look-behind finds every cut, also where one prefix begins another.
    if pattern := any_of(prefixes, r"\b", ""):
        steps.append(pre_tokenizers.Split(Regex(rf"(?<={pattern})\w"), "merged_with_next"))
    return tokenizer.preceded_by(splitting=steps)


def by_characters(tokenizer: Tokenizer) -> Tokenizer:
    """Read a script that has no spaces as a file with one character in each row teaches it."""
    step = pre_tokenizers.Split(Regex(f"[{UNSPACED}]"), "isolated")
    return tokenizer.preceded_by(splitting=[step])


def _literal(character: str) -> str:
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


def _is_by_syllables(affix: str) -> bool:
    return bool(re.match(f"[{BY_SYLLABLES}]", affix))
