"""Long inputs as overlapping windows, each of which a model can read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.located import Located

OVERLAP = 128  # tokens, as in BERT's SQuAD recipe; half a window where that is less


class Window(NamedTuple):
    covered: range  # which tokens of the example's last text it holds
    at: int  # where the first of them is among the tokens of all windows
    start: int  # and where the window's own first token, its [CLS], is

    @property
    def flat(self) -> slice:
        return slice(self.at, self.at + len(self.covered))


@dataclass(frozen=True)
class Windowed:
    located: Sequence[Located]  # for each example
    windows: list[list[Window]]  # for each example
    encoded: Encoded  # of all the windows; `truncated` says that a pair's first text was cut

    @property
    def owners(self) -> Int[np.ndarray, " windows"]:
        """Return the example that each window is of."""
        return np.repeat(np.arange(len(self.windows)), list(map(len, self.windows)))

    def central(self, example: int) -> Int[np.ndarray, " own"]:
        """Return each token's place among all, in the window that gives it the most context."""
        count = len(self.located[example].spans)
        places = np.zeros(count, int)
        context = np.full(count, -1)
        for window in self.windows[example]:
            steps = np.arange(len(window.covered))
            covered = window.covered.start + steps
            margins = np.minimum(steps, steps[::-1])
            better = margins > context[covered]
            places[covered[better]] = window.at + steps[better]
            context[covered[better]] = margins[better]
        return places

    def spread(
        self, values: Sequence[Shaped[np.ndarray, " own"]], elsewhere: int
    ) -> Int[np.ndarray, " tokens"]:
        """Put a value for each token of each example's last text in every window that has it."""
        flat = np.full(len(self.encoded.ids), elsewhere, np.int32)
        for own_values, windows in zip(values, self.windows, strict=True):
            for window in windows:
                flat[window.flat] = own_values[window.covered.start : window.covered.stop]
        return flat


def in_windows(
    located: Sequence[Located], max_length: int, separators: int, most_overlap: int = OVERLAP
) -> Windowed:
    """Cut examples into windows. Each repeats a pair's first text and its `separators`.

    That text is cut only where it would take more than half of a window.
    """
    ids, types, cut = [], [], []
    windows: list[list[Window]] = []
    start = 0
    for example in located:
        count = len(example.spans)
        before = np.arange(example.first)
        after = np.arange(example.first + count, len(example.ids))
        most = max(max_length // 2, max_length - len(after) - count, separators + 1)
        if len(before) > most:
            before = np.delete(before, np.s_[most - separators : len(before) - separators])
        capacity = max_length - len(before) - len(after)
        if capacity < 2:
            raise no_room(max_length)
        overlap = overlap_for(capacity, most_overlap)
        windows.append([])
        for first in range(0, max(1, count - overlap), capacity - overlap):
            covered = range(first, min(first + capacity, count))
            kept = np.concatenate([before, example.first + np.array(covered, int), after])
            windows[-1].append(Window(covered, start + len(before), start))
            ids.append(example.ids[kept])
            types.append(example.types[kept])
            cut.append(len(before) < example.first)
            start += len(kept)
    return Windowed(located, windows, Encoded.of(ids, types, cut))


def overlap_for(capacity: int, most: int = OVERLAP) -> int:
    """Return how many tokens two windows share, if each holds so many of the text."""
    return min(most, capacity // 2)


def no_room(max_length: int) -> NlmError:
    return NlmError(
        f"data.max_length is {max_length}, which leaves no room beside the special tokens.\n"
        "Set it to at least 16."
    )
