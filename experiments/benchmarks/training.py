"""Time fine-tuning on SST-2 beside Transformers on PyTorch, and record the result.

    NLM_DATA=... python -m experiments.benchmarks.training [bert-tiny] [bert-base]

Each side runs in a process of its own, in turn, on the same batches of examples.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from experiments.results import record
from nlm_jax.config.run import DataConfig
from nlm_jax.data.examples import read_dataset
from nlm_jax.data.order import Order

BATCH_SIZE = 32
CASES: dict[str, dict[str, Any]] = {
    "bert-tiny": {"model": "google/bert_uncased_L-2_H-128_A-2", "steps": 1000, "lr": 3e-4},
    "bert-base": {"model": "google-bert/bert-base-uncased", "steps": 40, "lr": 3e-5},
}
SIDES = ("nlm_jax", "transformers")


def run_side(side: str, job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """One process's own figures, with its peak memory as the operating system counted it."""
    (scratch / "job.json").write_text(json.dumps(job), encoding="utf-8")
    command = [sys.executable, "-m", f"experiments.benchmarks.train_{side}", scratch / "job.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The {side} side failed.")
    bytes_in_unit = 1 if sys.platform == "darwin" else 1024
    return json.loads(printed) | {"peak_memory_mib": usage.ru_maxrss * bytes_in_unit >> 20}


def precisions_to_try() -> list[str]:
    """Emulated bfloat16 is slower than float32 on both sides, and not worth an hour to show it."""
    ask = "from nlm_jax.hardware import fastest_precision; print(fastest_precision())"
    answer = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    return sorted({"float32", answer})


def compare(case: dict[str, Any], data: Path, rounds: int) -> dict[str, Any]:
    examples = read_dataset(str(data), DataConfig(), "class").examples
    order = Order(len(examples), BATCH_SIZE, seed=0)
    batches = [
        [(examples[index].texts[0], int(examples[index].label)) for index in order.batch(step)]
        for step in range(case["steps"])
    ]
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    precisions = precisions_to_try()
    for _, precision, side in np.ndindex(rounds, len(precisions), len(SIDES)):
        job = case | {"precision": precisions[precision], "batch_size": BATCH_SIZE}
        job |= {"data": str(data)} if SIDES[side] == "nlm_jax" else {"batches": batches}
        with tempfile.TemporaryDirectory() as scratch:
            figures = run_side(SIDES[side], job, Path(scratch))
        print(SIDES[side], precisions[precision], figures, flush=True)
        runs.setdefault((SIDES[side], precisions[precision]), []).append(figures)

    result = case | {"batch_size": BATCH_SIZE, "precisions_tried": precisions}
    for side in SIDES:
        precision = max(precisions, key=lambda tried: _median_speed(runs[side, tried]))
        result[side] = {
            "precision": precision,
            "examples_per_second": _median_speed(runs[side, precision]),
            "peak_memory_mib": max(run["peak_memory_mib"] for run in runs[side, precision]),
            "runs": runs[side, precision],
        }
    ours, theirs = (result[side] for side in SIDES)
    result["speed_ratio"] = ours["examples_per_second"] / theirs["examples_per_second"]
    result["memory_ratio"] = ours["peak_memory_mib"] / theirs["peak_memory_mib"]
    return result


def _median_speed(runs: list[dict[str, Any]]) -> float:
    return statistics.median(run["examples_per_second"] for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--data-root", type=Path, default=Path(os.environ.get("NLM_DATA", "")))
    arguments = parser.parse_args()
    data = arguments.data_root / "glue/SST-2/train.tsv"
    if not data.exists() or not set(arguments.cases) <= set(CASES):
        parser.error(f"needs {data} (set NLM_DATA), and cases from {', '.join(CASES)}")
    for name in arguments.cases or CASES:
        result = compare(CASES[name], data, arguments.rounds)
        print(f"{name}: {result['speed_ratio']:.2f}x speed, {result['memory_ratio']:.2f}x memory")
        record(f"benchmark-training-{name}", result, peers=("torch", "transformers"))


if __name__ == "__main__":
    main()
