"""The one clock of both sides' inference."""

import time
from collections.abc import Callable, Sequence
from typing import Any

COMPARED = 200  # outputs, from all over the input


def timed(run: Callable[[Sequence[str]], Any], texts: Sequence[str], warm_on: int | None) -> Any:
    """After a first call on so many texts, or on all. What that takes longer is compiling."""
    began = time.perf_counter()
    run(first := texts[:warm_on])
    warm = time.perf_counter()
    outputs = run(texts)[:: max(1, len(texts) // COMPARED)]
    rate = len(texts) / (time.perf_counter() - warm)
    return {
        "rate": rate,
        "compile_seconds": max(0, warm - began - len(first) / rate),
        "outputs": outputs.tolist() if hasattr(outputs, "tolist") else outputs,
    }
