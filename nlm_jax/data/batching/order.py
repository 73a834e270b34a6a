"""Which examples each step trains on: a pure function of the seed and the step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


@dataclass
class Order:
    """Each epoch is a fresh shuffle of all the examples. Its last batch may be short."""

    examples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        epoch, index = divmod(step, self.steps_per_epoch)
        shuffled = _shuffled(self.examples, self.seed, epoch)
        return shuffled[index * self.batch_size : (index + 1) * self.batch_size]


class EvenOrder(Order):
    """Each epoch's shuffle is dealt out so that the full batches have like numbers of tokens.

    One tight shape then holds them all. Batches of like lengths would save as much padding, but
    each would be a biased sample. Here each has its share of long and of short examples.
    """

    def __init__(self, lengths: Int[np.ndarray, " examples"], batch_size: int, seed: int) -> None:
        super().__init__(len(lengths), batch_size, seed)
        self._lengths = lengths
        self._dealt = -1, np.empty((0, batch_size), int)  # an epoch, and its batches

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        epoch, index = divmod(step, self.steps_per_epoch)
        if index >= self.examples // self.batch_size:
            return super().batch(step)
        if self._dealt[0] != epoch:
            self._dealt = epoch, self._deal(_shuffled(self.examples, self.seed, epoch))
        return self._dealt[1][index]

    def _deal(self, shuffled: Int[np.ndarray, " examples"]) -> Int[np.ndarray, "batches size"]:
        """Give the longest examples that are left to the lightest batches, round by round."""
        count = self.examples // self.batch_size
        shuffled = shuffled[: count * self.batch_size]
        rounds = np.argsort(-self._lengths[shuffled], kind="stable").reshape(-1, count)
        places = np.empty((count, self.batch_size), int)
        totals = np.zeros(count, int)
        for number, some in enumerate(rounds):
            places[np.argsort(totals, kind="stable"), number] = some
            totals += self._lengths[shuffled[places[:, number]]]
        # The batches come in the shuffled order of their longest examples, and not by length.
        return shuffled[places[np.argsort(places[:, 0])]]


class TokenOrder(Order):
    """Each epoch's shuffle is cut into batches with as nearly equal numbers of tokens as can be."""

    def __init__(self, lengths: Int[np.ndarray, " examples"], batch_tokens: int, seed: int) -> None:
        self._lengths = lengths
        self._cuts = -1, np.empty(0, int)  # an epoch, and where its batches begin
        # No batch is left empty, so long as none is to be shorter than an example.
        self._steps = max(1, int(lengths.sum()) // max(batch_tokens, int(lengths.max())))
        super().__init__(len(lengths), math.ceil(len(lengths) / self._steps), seed)

    @property
    def steps_per_epoch(self) -> int:
        return self._steps

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        epoch, index = divmod(step, self._steps)
        shuffled = _shuffled(self.examples, self.seed, epoch)
        if self._cuts[0] != epoch:
            totals = np.cumsum(self._lengths[shuffled])
            marks = np.arange(self._steps + 1) * totals[-1] // self._steps
            self._cuts = epoch, np.searchsorted(totals, marks, side="right")
        return shuffled[self._cuts[1][index] : self._cuts[1][index + 1]]


class FoldRun(NamedTuple):
    """A fold trains for so many steps on some of the examples, in an order of their own."""

    examples: Int[np.ndarray, " some"]
    order: Order
    steps: int

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        return self.examples[self.order.batch(step)]


class ChainedOrder(Order):
    """Several runs go end to end, so that one plan finds shapes that hold all their batches."""

    def __init__(self, runs: Sequence[FoldRun]) -> None:
        first = runs[0].order
        super().__init__(first.examples, first.batch_size, first.seed)
        self._runs = runs
        self.starts = [0, *accumulate(run.steps for run in runs)]

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        number = bisect_right(self.starts, step) - 1
        return self._runs[number].batch(step - self.starts[number])


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> Int[np.ndarray, " count"]:
    # NumPy freezes RandomState's stream but not Generator's, and a run may resume after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(count)
