"""A run's speeds, and the form of a user's tracker."""

from collections.abc import Callable
from typing import NamedTuple

Tracker = Callable[[dict[str, float]], None]  # is given each line of the log, `step` among its keys


class Work(NamedTuple):
    """Of an average example, without padding."""

    tokens: float
    flops: float  # of the matrix products, forward and backward


class Meter(NamedTuple):
    work: Work | None = None  # which is not known of a user's module
    peak_flops: float = 0.0  # of all the devices

    def costs(self, examples: int, seconds: float) -> dict[str, float]:
        spent = {"seconds": seconds, "examples": examples}
        if self.work is None:
            return spent
        tokens, flops = (examples * each for each in self.work)
        return spent | {"tokens": round(tokens), "flops": flops}

    def speeds(self, examples_per_second: float) -> dict[str, float]:
        """`mfu` is the model FLOPs utilisation (Chowdhery et al. 2022)."""
        if self.work is None:
            return {"examples_per_second": examples_per_second}
        return {
            "examples_per_second": examples_per_second,
            "tokens_per_second": examples_per_second * self.work.tokens,
            "mfu": examples_per_second * self.work.flops / self.peak_flops,
        }
