"""Tokenised examples, stored end to end so that a large data set stays small in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int


@dataclass(frozen=True)
class Encoded:
    ids: Int[np.ndarray, " tokens"]
    types: Int[np.ndarray, " tokens"]  # 1 in the second text of a pair, where the model has types
    lengths: Int[np.ndarray, " examples"]
    truncated: Bool[np.ndarray, " examples"]

    @staticmethod
    def of(
        ids: Sequence[Int[np.ndarray, " length"]],
        types: Sequence[Int[np.ndarray, " length"]],
        truncated: Sequence[bool],
    ) -> "Encoded":
        return Encoded(
            np.concatenate([np.empty(0, np.int32), *ids]),
            np.concatenate([np.empty(0, np.int8), *types]),
            np.array([len(some) for some in ids], np.int32),
            np.array(truncated, bool),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Int[np.ndarray, " examples"]:
        """Return where each example begins in `ids` and `types`."""
        return np.cumsum(self.lengths) - self.lengths
