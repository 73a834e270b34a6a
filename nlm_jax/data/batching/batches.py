"""Batches in few shapes, since each costs a compilation.

Training chooses its shapes from the examples' lengths. Inference takes them from a fixed series, so
that calls reuse what is compiled.
"""

import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
SHORTEST_ROW = 16
SHORTEST_IN_BULK = 64
USUAL_ROW = 128
SLOT = 4  # A row has a slot for every so many tokens.
TOKENS_WORTH_A_SHAPE = 2**15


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


class Capacity(NamedTuple):
    """What a batch may hold, on some devices and for some model."""

    devices: int = 1  # over which the rows are split
    tokens: int = 1024  # of a full batch on each
    calls: int = 1  # So many small batches are run, rather than a larger one that is part empty.
    texts: int | None = None  # the most in a row, where a kernel has a limit

    def slot(self, length: int) -> int:
        """Return the fewest tokens that a text takes in a row of this length."""
        return max(SLOT, math.ceil(length / (self.texts or length)))


ONE_SMALL_DEVICE = Capacity()


def inference_batches(
    lengths: Lengths, capacity: Capacity = ONE_SMALL_DEVICE
) -> Iterator[tuple[Placement, int]]:
    """Yield batches that hold each example once, each with the length of its rows.

    Attention costs by the row's length, so many short texts get short rows of their own.
    """
    sizes = np.maximum(lengths, SLOT)
    left = np.arange(len(lengths))
    longest = power_of_two(max(sizes.max(), USUAL_ROW))
    for length in _doubling(SHORTEST_IN_BULK, longest // 2):
        short = sizes[left] <= length
        tokens = sizes[left[short]].sum()
        if tokens >= TOKENS_WORTH_A_SHAPE * capacity.devices and 3 * tokens <= length * short.sum():
            yield from _in_rows(sizes, left[short], length, capacity)
            left = left[~short]
    if left.size:
        fitting = (
            n for n in _single_rows(longest) if n >= sizes[left].clip(capacity.slot(n)).sum()
        )
        yield from _in_rows(sizes, left, next(fitting, longest), capacity)


def unpacked_batches(
    lengths: Lengths, max_length: int, capacity: Capacity
) -> Iterator[tuple[Placement, int]]:
    """Yield batches with one example in each row, and no padding beyond `max_length` tokens."""
    waiting = np.argsort(lengths)[::-1]
    while waiting.size:
        longest = int(lengths[waiting[0]])
        length = max(longest, min(power_of_two(max(longest, SHORTEST_ROW)), max_length))
        on_a_device = min(max(1, capacity.tokens // length), power_of_two(len(lengths)))
        rows = on_a_device * capacity.devices
        taken, waiting = np.split(waiting, [rows])
        yield np.pad(taken, (0, rows - len(taken)), constant_values=EMPTY)[:, None], length


def every_shape(longest: int, capacity: Capacity) -> Iterator[tuple[Placement, int]]:
    """Yield an empty batch of each shape that texts of up to so many tokens can get."""
    longest = power_of_two(max(longest, USUAL_ROW))
    shapes = {(capacity.devices, length) for length in _single_rows(longest)}
    for length in _doubling(SHORTEST_IN_BULK, longest):
        shapes |= {(rows, length) for rows in _row_counts(length, capacity)}
    for rows, length in sorted(shapes):
        yield np.full((rows, length // capacity.slot(length)), EMPTY), length


def _in_rows(
    sizes: Lengths, examples: Int[np.ndarray, " some"], length: int, capacity: Capacity
) -> Iterator[tuple[Placement, int]]:
    """Pack these examples into rows of one length, and yield those in batches of one shape."""
    sizes = np.maximum(sizes[examples], capacity.slot(length))
    slots = length // capacity.slot(length)
    shape = tightest_shape(sizes, length, 1, len(examples))
    placement = place(sizes, shape)
    assert placement is not None
    placement = np.where(placement == EMPTY, EMPTY, examples[placement])[:, :slots]
    counts = _row_counts(length, capacity)
    rows = next((rows for rows in counts if shape.rows <= capacity.calls * rows), counts[-1])
    padding = (0, -shape.rows % rows), (0, slots - placement.shape[1])
    placement = np.pad(placement, padding, constant_values=EMPTY)
    for start in range(0, len(placement), rows):
        yield placement[start : start + rows], length


def _row_counts(length: int, capacity: Capacity) -> list[int]:
    """List row counts from one on each device to a full batch, each about eight times the last."""
    full = max(1, capacity.tokens // length)
    counts = {1, full, *(full >> shift for shift in range(3, full.bit_length() - 3, 3))}
    return [count * capacity.devices for count in sorted(counts)]


def _single_rows(longest: int) -> list[int]:
    """List a lone row's lengths, with some between powers of two, since padding is waited for."""
    lengths = _doubling(SHORTEST_ROW, longest)
    return sorted([*lengths, *(length * 3 // 2 for length in lengths[:-1])])


def _doubling(first: int, last: int) -> list[int]:
    return [first << times for times in range((last // first).bit_length())]
