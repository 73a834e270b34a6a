"""Kill a run at random moments, half of them inside a save, and then deny it room to save.

NLM_DATA=... python -m experiments.benchmarks.kills

The room runs out by a limit on the size of a file, which needs Linux but no disk of its own.
"""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from experiments.results import record

KILLS = 20
SETTINGS = {"train.steps": 400, "train.checkpoint_every": 5, "train.log_every": 1}
SETTINGS |= {"model.layers": 1, "model.width": 64, "data.max_length": 32, "train.batch_size": 8}


def start(out: Path) -> subprocess.Popen:
    data = Path(os.environ.get("NLM_DATA", ""), "ptb/ptb.valid.txt")
    command = [sys.executable, "-m", "nlm_jax", "train", "lm", "--data", data, "--out", out]
    command += ["--set=model.dropout=0.1", *(f"--set={k}={v}" for k, v in SETTINGS.items())]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(out.with_name("compiled"))}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | cache, text=True, **pipes)


def latest(out: Path) -> int:
    return max((int(p.name) for p in out.glob("checkpoints/*") if p.name.isdigit()), default=0)


def is_saving(out: Path) -> bool:
    return any(out.glob("checkpoints/*tmp*"))


def wait_until(process: subprocess.Popen, condition: Callable[[], bool]) -> None:
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.001)


def after_a_new_checkpoint(out: Path) -> subprocess.Popen:
    before, process = latest(out), start(out)
    wait_until(process, lambda: latest(out) > before)
    return process


def finished(out: Path) -> list[bytes]:
    process = start(out)
    assert (process.communicate(), process.returncode)[1] == 0
    return [(out / name).read_bytes() for name in ("model/model.safetensors", "metrics.jsonl")]


def main(scratch: Path) -> None:
    expected, out, draws, kills = (
        finished(scratch / "whole"),
        scratch / "parts",
        random.Random(0),
        [],
    )
    for number in range(KILLS):
        process = after_a_new_checkpoint(out)
        if number % 2:
            wait_until(process, lambda: is_saving(out))
        time.sleep(draws.uniform(0, 0.03 if number % 2 else 0.5))
        process.kill()
        process.communicate()
        kills.append({"checkpoint": latest(out), "inside_a_save": is_saving(out)})

    process = after_a_new_checkpoint(out)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    message = process.communicate()[1].rpartition("Error: A checkpoint")[2]
    no_room = {"exit": process.returncode, "says_so": message.startswith(" could not be saved")}
    result = {"kills": kills, "no_room": no_room, "identical": finished(out) == expected}
    record("benchmark-kills", result)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
