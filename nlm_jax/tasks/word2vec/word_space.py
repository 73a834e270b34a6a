"""What word vectors are asked: neighbours, analogies, and how alike two words are."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from nlm_jax.data.layouts.word_sets import WordSet
from nlm_jax.errors import NlmError, did_you_mean, excerpt
from nlm_jax.evaluation.metrics import spearman
from nlm_jax.inference.embedding import normalized

NEIGHBOURS = 10
COSINES_AT_ONCE = 2**25
SUGGESTED_FROM = 50_000  # the commonest words


class WordSpace:
    """Words are compared by the cosine of their vectors."""

    def __init__(self, words: Sequence[str], vectors: Float[np.ndarray, "words width"]) -> None:
        self.words = words
        self.units = normalized(vectors)
        # A word that is not there as typed is taken in its commonest letter case.
        self._places = {word.lower(): place for place, word in reversed(list(enumerate(words)))}
        self._exact = {word: place for place, word in enumerate(words)}

    def find(self, word: str) -> int | None:
        return self._exact.get(word, self._places.get(word.lower()))

    def neighbours(self, query: str) -> list[dict[str, Any]]:
        """List the other words nearest to a word, or to a sum such as king - man + woman."""
        places, signs = np.array(list(self._terms(query)), int).reshape(-1, 2).T
        if not places.size:
            raise NlmError(f"{excerpt(query)} has no word.\nGive one, or: king - man + woman")
        if not np.bincount(places, signs).any():
            raise NlmError(f"The words of {excerpt(query)} cancel out.\nAdd another.")
        cosines = self.units @ normalized(signs.astype(np.float32) @ self.units[places])
        cosines[places] = -np.inf
        best = np.argsort(-cosines, kind="stable")[: min(NEIGHBOURS, len(cosines) - len({*places}))]
        return [{"word": self.words[place], "score": float(cosines[place])} for place in best]

    def _terms(self, query: str) -> Iterator[tuple[int, int]]:
        sign = 1
        for piece in query.replace("\N{MINUS SIGN}", " - ").split():
            # t-shirt is a word, if an unknown one, where king-man+woman is a sum.
            is_word = self.find(piece) is not None or re.fullmatch(r"[^+-]+(-[^+-]+)+", piece)
            for term in [piece] if is_word else filter(None, re.split(r"([+-])", piece)):
                if term in ("+", "-"):
                    sign = -1 if term == "-" else 1
                    continue
                if (place := self.find(term)) is None:
                    near = did_you_mean(term.lower(), self.words[:SUGGESTED_FROM])
                    if "-" in term:
                        near += " To subtract, put spaces around the minus."
                    raise NlmError(
                        f"{excerpt(term)} is not among the {len(self.words):,} words that have a "
                        f"vector. {near}\nTry another, or train on text that has it more often."
                    )
                yield place, sign
                sign = 1

    def scores(self, questions: WordSet) -> dict[str, Any]:
        """Score the rows whose words all have a vector. `unknown` counts the rest."""
        pairs: list[Any] = [(*map(self.find, pair), score) for *pair, score in questions.pairs]
        pairs = [pair for pair in pairs if None not in pair]
        analogies = [tuple(map(self.find, words)) for words in questions.analogies]
        analogies = [places for places in analogies if None not in places]
        if not (rows := len(pairs) + len(analogies)):
            raise NlmError(
                f"Every row of {questions.source} has a word with no vector.\n"
                "Train on more text, or on text of the same language."
            )
        results = {}
        if pairs:
            cosines = [self.units[first] @ self.units[second] for first, second, _ in pairs]
            results["spearman"] = spearman(np.array(cosines), np.array([p[2] for p in pairs]))
        if analogies:
            results["accuracy"] = self._solved(np.array(analogies))
        return results | {"rows": rows, "unknown": questions.rows - rows}

    def _solved(self, analogies: np.ndarray) -> float:
        """Return the share in which d is the word nearest to b - a + c, apart from those three.

        As in gensim, words that differ only in letter case count as one.
        """
        same = np.array([self._places[word.lower()] for word in self.words])
        right = 0
        at_once = max(1, COSINES_AT_ONCE // len(self.units))
        for some in np.split(analogies, range(at_once, len(analogies), at_once)):
            a, b, c, d = some.T
            cosines = (self.units[b] - self.units[a] + self.units[c]) @ self.units.T
            for given in (a, b, c):
                cosines[same[given, None] == same] = -np.inf
            right += int((same[cosines.argmax(1)] == same[d]).sum())
        return right / len(analogies)
