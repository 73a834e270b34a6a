"""Batches for inference. They come in few shapes, so that calls reuse what is compiled."""

import math
from collections.abc import Iterator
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

SHORTEST_ROW = 16
SHORTEST_IN_BULK = 64
USUAL_ROW = 128
SLOT = 4  # A row has a slot for every so many tokens.
TOKENS_WORTH_A_SHAPE = 2**15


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
