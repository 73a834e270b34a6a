"""The order of a mixture, in which each source's share of the tokens is its weight.

Each source is an endless stream of its own shuffled epochs. One clock counts tokens, and moves each
stream on at the rate of its weight. The examples are taken in the order in which it passes them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nlm_jax.data.batching.order import Order
from nlm_jax.data.batching.packing import Lengths

Counts = Int[np.ndarray, " sources"]
Shares = Float[np.ndarray, " sources"]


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
    """The sources' examples are numbered on from each other's. Every batch is full."""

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
