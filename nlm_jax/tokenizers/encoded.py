"""Tokenised examples, stored end to end so that a large data set stays small in memory."""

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

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Int[np.ndarray, " examples"]:
        """Where each example begins in `ids` and `types`."""
        return np.cumsum(self.lengths) - self.lengths
