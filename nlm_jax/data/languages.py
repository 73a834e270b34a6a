"""Telling whether a file's texts are in English."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

SAMPLED_ROWS, SAMPLED_CHARACTERS = 300, 300
LIKELY, UNLIKELY = 0.3, 0.002  # the probabilities of English that settle a text's language
FOREIGN = 0.25  # of the characters in those texts


def foreign_language(texts: Sequence[str]) -> str | None:
    """Return the code of the commonest other language, if much of the text is not English."""
    sample = [text[:SAMPLED_CHARACTERS] for text in texts[:: 1 + len(texts) // SAMPLED_ROWS]]
    english, foreign = 0, Counter[str]()
    for text in sample:
        ranked = _identifier().rank(text)
        if (probability := dict(ranked)["en"]) > LIKELY:
            english += len(text)
        elif probability < UNLIKELY:
            foreign[ranked[0][0]] += len(text)
    # A few words say little, so short texts are judged together.
    if english + foreign.total() < sum(map(len, sample)) / 2:
        english, foreign = 0, Counter([_identifier().classify(" ".join(sample))[0]])
    total = english + foreign.total()
    del foreign["en"], foreign["zxx"]  # The second stands for no language.
    return foreign.most_common(1)[0][0] if foreign.total() > FOREIGN * total else None


@cache
def _identifier() -> Any:
    from py3langid import langid  # slow to import

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
