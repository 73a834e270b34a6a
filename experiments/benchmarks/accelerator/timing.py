"""The one clock of every side."""

import time
from collections.abc import Callable
from typing import Any

from experiments.benchmarks.accelerator.cases import TIMED_PASSES, WARM_UP_PASSES, Case

PASSES = WARM_UP_PASSES + TIMED_PASSES


class Clock:
    """Each side ticks it when the device has finished a pass over the examples."""

    def __init__(self, case: Case) -> None:
        self._tokens, self._ticks = case.tokens, [time.perf_counter()]

    def tick(self) -> None:
        self._ticks.append(time.perf_counter())

    @property
    def is_done(self) -> bool:
        return len(self._ticks) > PASSES

    def measured(self) -> dict[str, Any]:
        timed = self._ticks[WARM_UP_PASSES:]
        return {
            "tokens_per_second": TIMED_PASSES * self._tokens / (timed[TIMED_PASSES] - timed[0]),
            "warm_up_seconds": timed[0] - self._ticks[0],
            "pass_seconds": [timed[n + 1] - timed[n] for n in range(TIMED_PASSES)],
        }


def timed(case: Case, one_pass: Callable[[], Any]) -> dict[str, Any]:
    """Time a pass that waits for the device, and keep a `sample` of what the first one gives."""
    clock, results = Clock(case), []
    while not clock.is_done:
        results.append(one_pass())
        clock.tick()
    return clock.measured() | {"sample": results[0]}
