"""Several examples in each row, so that a batch holds little padding. This is layout only."""

import heapq
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from nlm_jax.tokenizers.encoded import Encoded

Lengths = Int[np.ndarray, " examples"]
Placement = Int[np.ndarray, "rows slots"]  # the index of the example in each slot, or EMPTY
EMPTY = -1


class Shape(NamedTuple):
    """A shape is a batch's size. Each new one costs a compilation."""

    rows: int
    length: int
    slots: int  # the most examples in a row


def place(lengths: Lengths, shape: Shape) -> Placement | None:
    """Put each example, longest first, in the emptiest row. Return None if they do not fit."""
    placement = np.full((shape.rows, shape.slots), EMPTY)
    open_rows = [(0, row, 0) for row in range(shape.rows)]  # tokens used, row, slots used
    for example in np.argsort(-lengths, kind="stable"):
        if not open_rows:
            return None
        used, row, slot = heapq.heappop(open_rows)
        used += int(lengths[example])
        if used > shape.length:
            return None
        placement[row, slot] = example
        if slot + 1 < shape.slots:
            heapq.heappush(open_rows, (used, row, slot + 1))
    return placement


def shape_for(examples: int, rows: int, length: int) -> Shape:
    """Return a shape with half as many slots again as an even spread of the examples needs."""
    return Shape(rows, length, min(examples, length, math.ceil(1.5 * examples / rows)))


def tightest_shape(lengths: Lengths, length: int, multiple: int, examples: int) -> Shape:
    """Return the shape with about the fewest rows of this length that holds these examples."""
    rows = round_up(lengths.sum() / length, multiple)
    while place(lengths, shape := shape_for(examples, rows, length)) is None:
        rows = round_up(rows * 1.03, multiple)
    return shape


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def lay_out(
    values: Int[np.ndarray, " tokens"],
    starts: Lengths,
    lengths: Lengths,
    placement: Placement,
    length: int,
) -> tuple[Int[np.ndarray, "rows length"], Int[np.ndarray, "rows length"]]:
    """Return each example's span of `values` in its row, and the segments. Padding is 0."""
    places, segments = _places(starts, lengths, placement, length)
    rows = np.zeros_like(segments)
    rows[segments > 0] = values[places[segments > 0]]
    return rows, segments


def _places(
    starts: Lengths, lengths: Lengths, placement: Placement, length: int
) -> tuple[Int[np.ndarray, "rows length"], Int[np.ndarray, "rows length"]]:
    rows, slots = np.nonzero(placement != EMPTY)
    firsts, sizes = starts[placement[rows, slots]], lengths[placement[rows, slots]]
    is_token = np.arange(length) < np.bincount(rows, sizes, len(placement))[:, None]
    places, segments = np.full(is_token.shape, EMPTY), np.zeros(is_token.shape, np.int32)
    places[is_token] = firsts.repeat(sizes) + counting(sizes)
    segments[is_token] = slots.repeat(sizes) + 1
    return places, segments


def counting(counts: Int[np.ndarray, " groups"]) -> Int[np.ndarray, " total"]:
    """Count up within each group, so that [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def fill(encoded: Encoded, placement: Placement, length: int) -> dict[str, np.ndarray]:
    """Return an encoder's inputs: `ids`, `segments` and `types` by token, `starts` by slot."""
    ids, segments = lay_out(encoded.ids, encoded.offsets, encoded.lengths, placement, length)
    types, _ = lay_out(encoded.types, encoded.offsets, encoded.lengths, placement, length)
    sizes = np.zeros_like(placement)
    sizes[placement != EMPTY] = encoded.lengths[placement[placement != EMPTY]]
    starts = np.where(placement == EMPTY, 0, sizes.cumsum(axis=1) - sizes).astype(np.int32)
    return {"ids": ids, "segments": segments, "types": types, "starts": starts}


def fill_tokens(encoded: Encoded, placement: Placement, length: int) -> dict[str, np.ndarray]:
    """Return the inputs of a model that reads every token, and so has no use for `starts`."""
    return {k: v for k, v in fill(encoded, placement, length).items() if k != "starts"}


def token_places(
    encoded: Encoded, placement: Placement, length: int
) -> Int[np.ndarray, "rows length"]:
    """Return each token's index in `encoded.ids`, or EMPTY in the padding."""
    return _places(encoded.offsets, encoded.lengths, placement, length)[0]


def power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()
