"""Starting a side, and reading its time and peak memory off the operating system.

Nothing large is imported here, since a child's peak begins at its parent's size.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from experiments.benchmarks.speed.rows import ROWS

# glibc then keeps freed memory, as it does in our trainer.
KEEPING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Side(NamedTuple):
    ours: bool = False
    tuned: bool = False
    compiled: bool = False
    deployed: bool = False
    precision: str = "float32"


@contextmanager
def prepared(name: str) -> Iterator[Path]:
    with TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", f"{__package__}.jobs", name, scratch], check=True)
        yield Path(scratch, "job.json")


def run(name: str, side: Side, job: Path) -> dict[str, Any]:
    """Run one side with no compiled program in the cache, but for a prediction's second run."""
    with TemporaryDirectory() as scratch:
        options = json.dumps(side._asdict() | {"out": f"{scratch}/out"})
        command = [sys.executable, "-m", f"{__package__}.side", str(job), options]
        environment = {"NLM_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        if side.tuned and "lr" in ROWS[name].job:
            environment |= KEEPING
        for _ in range(1 + (ROWS[name].work == "predict_once")):
            printed, costs = measured(command, environment)
    numbers = {"rate": 1 / costs["seconds"]} if ROWS[name].unit == "processes" else {}
    return json.loads(printed.splitlines()[-1]) | costs | numbers


def measured(command: Sequence[str], environment: dict[str, str]) -> tuple[str, dict[str, float]]:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        assert process.stdout
        printed = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) >> 20
    return printed, {"seconds": time.perf_counter() - began, "peak_memory_mib": peak}


def matmul_rates() -> dict[str, dict[str, float]]:
    command = [sys.executable, "-m", f"{__package__}.matmul"]
    return {s: json.loads(measured([*command, s], KEEPING)[0]) for s in ("nlm_jax", "torch")}


def default_precision() -> str:
    """Return the precision that our training takes on this machine."""
    ask = "from nlm_jax.runtime.hardware import fastest_precision; print(fastest_precision())"
    return subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
