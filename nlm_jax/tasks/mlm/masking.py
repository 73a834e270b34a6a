"""Which tokens BERT must guess, and what it is shown in their place."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

Ids = Int[np.ndarray, " tokens"]
MASKED, REPLACED = 0.8, 0.1  # of the chosen tokens. The rest are shown as they are


@dataclass(frozen=True)
class Masking:
    share: float
    mask_id: int
    special_ids: tuple[int, ...]  # never chosen, and never put in
    vocab_size: int

    @cached_property
    def _is_ordinary(self) -> Bool[np.ndarray, " vocabulary"]:
        return ~np.isin(np.arange(self.vocab_size), (*self.special_ids, self.mask_id))

    @cached_property
    def _ordinary(self) -> Int[np.ndarray, " some"]:
        return np.flatnonzero(self._is_ordinary)

    def most(self, tokens: int, examples: int) -> int:
        """That can be chosen among so many tokens of so many examples."""
        return min(tokens, math.floor(self.share * tokens) + examples)

    def draw(
        self, ids: Ids, begins_word: Bool[np.ndarray, " tokens"], generator: np.random.RandomState
    ) -> tuple[Ids, Bool[np.ndarray, " tokens"]]:
        """The ids as they are shown, and which are chosen. A word is chosen whole or not at all."""
        ordinary, words = self._is_ordinary[ids], begins_word.cumsum()
        sizes = np.bincount(words, ordinary).astype(int).tolist()
        # Rounded up or down by chance, so that a short text has its share too, on average.
        left = math.floor(self.share * ordinary.sum() + generator.rand())
        picked = np.zeros(len(sizes), bool)
        for word in generator.permutation(len(sizes)).tolist():
            if not left:
                break
            if sizes[word] <= left:
                picked[word], left = True, left - sizes[word]
        chosen, fate = picked[words] & ordinary, generator.rand(len(ids))
        others = self._ordinary[generator.randint(len(self._ordinary), size=len(ids))]
        shown = np.where(chosen & (fate < MASKED + REPLACED), others, ids)
        return np.where(chosen & (fate < MASKED), self.mask_id, shown).astype(np.int32), chosen
