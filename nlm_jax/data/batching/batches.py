"""Training batches, packed into a few shapes that are chosen from the examples' lengths."""

import sys
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from nlm_jax.data.batching.order import Order
from nlm_jax.data.batching.packing import (
    EMPTY,
    Lengths,
    Placement,
    Shape,
    place,
    power_of_two,
    round_up,
    shape_for,
    tightest_shape,
)

MOST_SHAPES = 4
SAMPLED_STEPS = 96
ROUND_LENGTH = 64  # at least
# A compilation takes about as long as this many operations, on a small CPU and on an accelerator.
COMPILATION_FLOPS, ON_AN_ACCELERATOR = 5e11, 1e16


class BatchPlan:
    """A plan says where each step's examples go. It depends on nothing but its arguments."""

    def __init__(
        self,
        lengths: Lengths,
        order: Order,
        steps: int,
        row_multiple: int,
        flops: Callable[[Shape], float],
        compilation: float = COMPILATION_FLOPS,
        sampled: Order | None = None,
        longest_row: int | None = None,
    ) -> None:
        """Choose shapes for so many steps of the `sampled` order, which is usually `order`."""
        self._sampled = sampled or order
        self._lengths, self._order, self._multiple = lengths, order, row_multiple
        self._compilation = compilation
        self._longest_row = max(longest_row, int(lengths.max())) if longest_row else sys.maxsize
        self.batch_size = order.batch_size
        self.shapes = sorted(self._choose_shapes(steps, flops), key=flops)

    def use_one_round_shape(self) -> None:
        """Use one shape that has more padding, but that other samples of the data share."""
        length = min(power_of_two(max(self._lengths.max(), ROUND_LENGTH)), self._longest_row)
        tokens = self.batch_size * self._lengths.mean() + length / 2
        most = power_of_two(tokens / length)
        rows = most * 3 // 4 if most > 2 and most * 3 // 4 * length >= tokens else most
        self.shapes = [shape_for(self.batch_size, round_up(rows, self._multiple), length)]

    def placement(self, examples: Int[np.ndarray, " examples"]) -> tuple[Placement, Shape]:
        """Place a batch's examples in the cheapest shape that holds them."""
        lengths = self._lengths[examples]
        for shape in self.shapes:
            if (placement := place(lengths, shape)) is not None:
                break
        while placement is None:  # rare: a batch more awkward than any in the sample
            length = min(max(shape.length, round_up(self._lengths.max(), 8)), self._longest_row)
            rows = round_up(shape.rows * 1.25, self._multiple)
            shape = shape_for(self._order.batch_size, rows, length)
            placement = place(lengths, shape)
        return np.where(placement == EMPTY, EMPTY, examples[placement]), shape

    def _choose_shapes(self, steps: int, flops: Callable[[Shape], float]) -> list[Shape]:
        """Choose a shape that holds every batch, then each that is worth its compilation."""
        sample, extremes = self._sample(steps)
        longest = max(int(batch.max()) for batch in extremes)
        row_lengths = {min(length, self._longest_row) for length in _row_lengths(longest)}
        tightest = [
            {
                length: tightest_shape(batch, length, self._multiple, self._order.batch_size)
                for length in row_lengths
                if length >= batch.max()
            }
            for batch in sample + extremes
        ]
        candidates = sorted({shape for shapes in tightest for shape in shapes.values()})
        # costs[c, b] is that of batch b in candidate c, or infinite if it does not fit.
        costs = np.array(
            [
                [
                    flops(c) if c.length in needs and needs[c.length].rows <= c.rows else np.inf
                    for needs in tightest
                ]
                for c in candidates
            ]
        )
        chosen = [int(costs.max(axis=1).argmin())]
        costs = costs[:, : len(sample)]
        while len(chosen) < MOST_SHAPES:
            now = costs[chosen].min(axis=0)
            savings = steps * (now - np.minimum(now, costs)).mean(axis=1)
            if savings.max() <= self._compilation:
                break
            chosen.append(int(savings.argmax()))
        return [candidates[index] for index in chosen]

    def _sample(self, steps: int) -> tuple[list[Lengths], list[Lengths]]:
        """Return the lengths in typical batches, in the fullest, and in that of the longest."""
        looked_at = range(min(steps, 100 * SAMPLED_STEPS))
        batches = [self._lengths[self._sampled.batch(step)] for step in looked_at]
        return batches[:SAMPLED_STEPS], [max(batches, key=np.sum), max(batches, key=np.max)]


def _row_lengths(longest: int) -> list[int]:
    """Return multiples of 8, about a sixth apart, up to a row that holds two long examples."""
    two = round_up(2 * longest, 8)
    ladder = {round_up(16 * 2 ** (rung / 4), 8) for rung in range(64)} | {round_up(longest, 8), two}
    return sorted(length for length in ladder if length <= max(two, 64))
