"""Batches for inference. They come in few shapes, so that calls reuse what is compiled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from nlm_jax.data.batching.packing import (
    EMPTY,
    Lengths,
    Placement,
    place,
    power_of_two,
    tightest_shape,
)

SHORTEST_ROW, USUAL_ROW, SHORTEST_IN_BULK = 16, 128, 64
SLOT = 4  # A row has a slot for every so many tokens.
TOKENS_WORTH_A_SHAPE = 2**15
_warming_to: ContextVar[int] = ContextVar("warming_to", default=0)


class Capacity(NamedTuple):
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
    """Batches that hold each example once, and their row lengths.

    Attention costs by the row's length, so many short texts get short rows of their own.
    """
    sizes, left = np.maximum(lengths, SLOT), np.arange(len(lengths))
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
    if _warming_to.get():
        yield from _empty_batches(power_of_two(max(_warming_to.get(), USUAL_ROW)), capacity)


@contextmanager
def every_shape(longest: int) -> Iterator[None]:
    """Meanwhile, `cover` adds an empty batch of each shape that texts up to so long can get."""
    before = _warming_to.set(longest)
    try:
        yield
    finally:
        _warming_to.reset(before)


def _in_rows(
    sizes: Lengths, examples: Int[np.ndarray, " some"], length: int, capacity: Capacity
) -> Iterator[tuple[Placement, int]]:
    sizes, slots = (
        np.maximum(sizes[examples], capacity.slot(length)),
        length // capacity.slot(length),
    )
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


def _empty_batches(longest: int, capacity: Capacity) -> Iterator[tuple[Placement, int]]:
    shapes = {(capacity.devices, length) for length in _single_rows(longest)}
    for length in _doubling(SHORTEST_IN_BULK, longest):
        shapes |= {(rows, length) for rows in _row_counts(length, capacity)}
    for rows, length in sorted(shapes):
        yield np.full((rows, length // capacity.slot(length)), EMPTY), length


def _row_counts(length: int, capacity: Capacity) -> list[int]:
    """From one on each device to a full batch, each about eight times the last."""
    full = max(1, capacity.tokens // length)
    counts = {1, full, *(full >> shift for shift in range(3, full.bit_length() - 3, 3))}
    return [count * capacity.devices for count in sorted(counts)]


def _single_rows(longest: int) -> list[int]:
    """A lone row has lengths between the powers of two too, since its padding is waited for."""
    lengths = _doubling(SHORTEST_ROW, longest)
    return sorted([*lengths, *(length * 3 // 2 for length in lengths[:-1])])


def _doubling(first: int, last: int) -> list[int]:
    return [first << times for times in range((last // first).bit_length())]
