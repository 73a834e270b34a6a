"""Which examples each step trains on: a pure function of the seed and the step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Int


@dataclass(frozen=True)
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


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> Int[np.ndarray, " count"]:
    # NumPy freezes RandomState's stream but not Generator's, and a run may resume after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(count)
