"""Telling whether a file's texts are in English."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

SAMPLED_ROWS, SAMPLED_CHARACTERS = 300, 300
LIKELY, UNLIKELY = 0.3, 0.002  # the probabilities of English that settle a text's language
FOREIGN = 0.25  # of the characters in those texts
NOT_FOREIGN = ("en", "zxx")  # The second stands for no language.


def foreign_language(texts: Sequence[str]) -> str | None:
    """Return the code of the commonest other language, if much of the text is not English."""
    sample = [text[:SAMPLED_CHARACTERS] for text in texts[:: 1 + len(texts) // SAMPLED_ROWS]]
    english = 0
    foreign = Counter[str]()
    for text in sample:
        ranked = _identifier().rank(text)
        if (probability := dict(ranked)["en"]) > LIKELY:
            english += len(text)
        elif probability < UNLIKELY:
            foreign[ranked[0][0]] += len(text)
    # A few words say little, so short texts are judged together.
    if english + foreign.total() < sum(map(len, sample)) / 2:
        language = _identifier().classify(" ".join(sample))[0]
        return None if language in NOT_FOREIGN else language
    total = english + foreign.total()
    foreign = Counter({code: n for code, n in foreign.items() if code not in NOT_FOREIGN})
    return foreign.most_common(1)[0][0] if foreign.total() > FOREIGN * total else None


@cache
def _identifier() -> Any:
    from py3langid import langid  # slow to import

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
