"""The one clock of every side's inference, and the batches of the tuned peers."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

COMPARED = 200  # outputs, from all over the input
TUNED_TOKENS = 1024  # in a batch of like lengths


def timed(run: Callable[[Sequence[str]], Any], job: dict[str, Any], warm_on: int | None) -> Any:
    """Time a pass after a first one over some texts or all, whose extra time is compiling."""
    texts = job["texts"]
    began = time.perf_counter()
    _calls(run, first := texts[:warm_on], job)
    warm = time.perf_counter()
    outputs, waits = _calls(run, texts, job)
    rate = len(texts) / sum(waits)
    numbers = {"rate": rate, "compile_seconds": max(0, warm - began - len(first) / rate)}
    if job.get("singly"):
        numbers |= {"median_ms": 1e3 * statistics.median(waits), "worst_ms": 1e3 * max(waits)}
    compared = outputs[:: max(1, len(texts) // COMPARED)]
    return numbers | {"outputs": [o.tolist() if hasattr(o, "tolist") else o for o in compared]}


def _calls(run: Callable, texts: Sequence[str], job: dict[str, Any]) -> tuple[list, list[float]]:
    outputs, waits = [], []
    for some in [[text] for text in texts] if job.get("singly") else [texts]:
        began = time.perf_counter()
        found = run(some)
        waits.append(time.perf_counter() - began)
        outputs += list(found)
    return outputs, waits


def grouped(lengths: Sequence[int]) -> list[list[int]]:
    batches: list[list[int]] = [[]]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (len(batches[-1]) + 1) * lengths[index] > TUNED_TOKENS:
            batches.append([])
        batches[-1].append(index)
    return batches
