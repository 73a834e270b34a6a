"""Telling whether a file's texts are in English."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

SAMPLED_ROWS, SAMPLED_CHARACTERS = 300, 300
FOREIGN = 0.25  # of the characters. In English tweets, about 1% are taken for another language.


def foreign_language(texts: Sequence[str]) -> str | None:
    """Return the code of the commonest other language, if much of the text is not English."""
    sample = [text[:SAMPLED_CHARACTERS] for text in texts[:: 1 + len(texts) // SAMPLED_ROWS]]
    characters = Counter[str]()
    for text in sample:
        language, probability = _identifier().classify(text)
        if probability > 0.5:
            characters[language] += len(text)
    # A few words say little, so short texts are judged together.
    if characters.total() < sum(map(len, sample)) / 2:
        characters = Counter([_identifier().classify(" ".join(sample))[0]])
    total = characters.total()
    del characters["en"], characters["zxx"]  # The second stands for no language.
    return characters.most_common(1)[0][0] if characters.total() > FOREIGN * total else None


@cache
def _identifier() -> Any:
    from py3langid import langid  # slow to import

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
