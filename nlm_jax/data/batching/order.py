"""Which examples each step trains on: a pure function of the seed and the step."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nlm_jax.data.batching.packing import Lengths

Counts = Int[np.ndarray, " sources"]
Shares = Float[np.ndarray, " sources"]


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
        self._dealt = lru_cache(maxsize=1)(self._deal)

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        epoch, index = divmod(step, self.steps_per_epoch)
        if index >= self.examples // self.batch_size:
            return super().batch(step)
        return self._dealt(epoch)[index]

    def _deal(self, epoch: int) -> Int[np.ndarray, "batches size"]:
        """Give the longest examples that are left to the lightest batches, round by round."""
        count = self.examples // self.batch_size
        shuffled = _shuffled(self.examples, self.seed, epoch)[: count * self.batch_size]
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


class _Stream:
    def __init__(self, sizes: Lengths, seed: list[int]) -> None:
        self._sizes = sizes
        self._seed = seed
        self._total = int(sizes.sum())
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[Lengths, Lengths]:
        """Return an epoch's examples, and the tokens before each and after the last."""
        shuffled = np.random.RandomState([*self._seed, epoch]).permutation(len(self._sizes))
        return shuffled, np.concatenate([[0], self._sizes[shuffled].cumsum(dtype=np.int64)])

    def examples_within(self, tokens: int) -> int:
        epoch, rest = divmod(tokens, self._total)
        return epoch * len(self._sizes) + int(self._epoch(epoch)[1].searchsorted(rest, "right")) - 1

    def tokens_in(self, examples: int) -> int:
        epoch, rest = divmod(examples, len(self._sizes))
        return epoch * self._total + int(self._epoch(epoch)[1][rest])

    def example(self, number: int) -> int:
        epoch, rest = divmod(number, len(self._sizes))
        return int(self._epoch(epoch)[0][rest])


class _Stage(NamedTuple):
    shares: Shares
    taken: Counts  # before it


class MixedOrder(Order):
    """A mixture's order gives each source a share of the tokens. Every batch is full.

    Each source is an endless stream of its own shuffled epochs. One clock counts tokens, and moves
    each stream on at the rate of its weight. The examples are taken in the order in which it passes
    them, and the sources' examples are numbered on from each other's.
    """

    def __init__(
        self,
        sizes: Sequence[Lengths],
        stages: Sequence[tuple[int, Shares]],
        batch_size: int,
        seed: int,
    ) -> None:
        """Take each stage as the step at which it begins, and its shares. A branch may add one."""
        super().__init__(sum(map(len, sizes)), batch_size, seed)
        self._streams = [_Stream(some, [seed, number]) for number, some in enumerate(sizes)]
        self._firsts = np.cumsum([0, *map(len, sizes[:-1])])
        self._means = np.array([some.mean() for some in sizes])
        self._taken = lru_cache(maxsize=2)(self._count)
        self._stages = [_Stage(stages[0][1], np.zeros(len(sizes), int))]
        for step, shares in stages[1:]:
            if not np.array_equal(shares, self._stages[-1].shares):
                self._stages.append(_Stage(shares, self._count(step * batch_size)))

    def batch(self, step: int) -> Int[np.ndarray, " examples"]:
        before, after = (self._taken(n * self.batch_size) for n in (step, step + 1))
        each = zip(self._streams, self._firsts, map(range, before, after), strict=True)
        return np.array([first + stream.example(n) for stream, first, some in each for n in some])

    def tokens_in(self, examples: int) -> list[int]:
        """Count each source's tokens in the first so many examples."""
        taken = zip(self._streams, self._taken(examples).tolist(), strict=True)
        return [stream.tokens_in(count) for stream, count in taken]

    def _count(self, examples: int) -> Counts:
        """Count how many of the first so many examples each source gives."""
        shares, taken = next(s for s in reversed(self._stages) if s.taken.sum() <= examples)
        starts = [s.tokens_in(n) for s, n in zip(self._streams, taken.tolist(), strict=True)]

        def at(clock: int) -> Counts:
            each = zip(self._streams, starts, shares, strict=True)
            return np.array([s.examples_within(start + int(w * clock)) for s, start, w in each])

        # The search begins at the expected time, so that it shuffles no distant epoch.
        early = late = int((examples - taken.sum()) / (shares / self._means).sum())
        reach = int(self._means.min())
        while at(early).sum() > examples:
            early, reach = max(0, early - reach), 2 * reach
        while at(late).sum() <= examples:
            late, reach = late + reach, 2 * reach
        while late - early > 1:
            middle = (early + late) // 2
            early, late = (middle, late) if at(middle).sum() <= examples else (early, middle)
        # Of the sources whose examples end at the very same time, the earlier ones go first.
        counts = at(early)
        tied = at(late) - counts
        return counts + np.diff(np.minimum(tied.cumsum(), examples - counts.sum()), prepend=0)
