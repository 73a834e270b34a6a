"""Time each row beside Transformers on PyTorch, and record the result.

NLM_DATA=... python -m experiments.benchmarks.speed [ROW]... [--rounds N] [--precision P]
"""

import argparse
import os
import statistics
import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from experiments.benchmarks.speed.rows import ROWS
from experiments.benchmarks.speed.running import (
    Side,
    default_precision,
    matmul_rates,
    prepared,
    run,
)
from experiments.results import cpu, record, recorded

RESULT = "benchmark-speed"
Numbers = dict[str, Any]


def compare(name: str, precision: str, rounds: int) -> Numbers:
    """Run the sides in turns. In training, `precision` is ours, and the tuned peer has its best."""
    row, runs, tried, matmul = ROWS[name], defaultdict(list), {}, matmul_rates()
    usual, best = precision, precision
    if "lr" in row.job:
        usual, best = "float32", max(matmul["torch"], key=matmul["torch"].__getitem__)
    sides = {"nlm_jax": Side(ours=True, precision=precision), "defaults": Side(precision=usual)}
    with prepared(name) as job:
        if len(row.targets) > 1:
            tuned = _tuned(name, best, job)
            sides["tuned"] = max(tuned, key=lambda side: tuned[side]["rate"])
            runs["tuned"].append(tuned[sides["tuned"]])
            tried = {"compiled" if s.compiled else "eager": _summary([tuned[s]]) for s in tuned}
        if len(row.targets) > 2 and precision == "float32":
            sides["deployed"] = Side(deployed=True)
        for number in range(rounds):
            for side in (side for side in sides if len(runs[side]) == number):
                runs[side].append(run(name, sides[side], job))
    result = {side: _summary(runs[side]) | {"side": sides[side]._asdict()} for side in sides}
    for peer, target in zip(list(sides)[1:], row.targets, strict=False):
        ratio = result["nlm_jax"]["rate"] / result[peer]["rate"]
        result[peer] |= {"ratio": ratio, "target": target}
        if "outputs" in runs[peer][0]:
            result[peer] |= _agreement(runs["nlm_jax"][0]["outputs"], runs[peer][0]["outputs"])
    return {"job": row.job, "unit": row.unit, "matmul_gflops": matmul, "tried": tried} | result


def _tuned(name: str, precision: str, job: Path) -> dict[Side, Numbers]:
    """Run the tuned peer once without torch.compile, and once with it if that works."""
    eager = Side(tuned=True, precision=precision)
    found, compiled = {eager: run(name, eager, job)}, eager._replace(compiled=True)
    with suppress(subprocess.CalledProcessError):
        found[compiled] = run(name, compiled, job)
    return found


def _summary(runs: list[Numbers]) -> Numbers:
    """Take medians, but the largest peak. The spread is the rates' range over their median."""
    numbers = (key for key, value in runs[0].items() if isinstance(value, int | float))
    found = {key: statistics.median(run[key] for run in runs) for key in numbers}
    rates = [run["rate"] for run in runs]
    return found | {
        "rates": rates,
        "spread": (max(rates) - min(rates)) / found["rate"],
        "peak_memory_mib": max(run["peak_memory_mib"] for run in runs),
        "score": runs[0].get("score"),
    }


def _agreement(ours: list[Any], theirs: list[Any]) -> Numbers:
    pairs = list(zip(ours, theirs, strict=True))
    if isinstance(ours[0], str):
        return {"share_of_equal_texts": sum(a == b for a, b in pairs) / len(pairs)}
    differences = (abs(x - y) for a, b in pairs for x, y in zip(a, b, strict=True))
    return {"largest_difference": max(differences)}


def _in_words(name: str, result: Numbers) -> str:
    lines = [f"{name}, in {result['unit']} a second"]
    for side in filter(result.__contains__, ("nlm_jax", "defaults", "tuned", "deployed")):
        own = result[side]
        ratio = f"  ratio {own['ratio']:.2f} (target {own['target']})" if "ratio" in own else ""
        lines.append(
            f"  {side:<9}{own['rate']:>9.4g}  spread {own['spread']:>4.0%}  "
            f"{own['peak_memory_mib']:>5} MiB  "
            f"compiling {own.get('compile_seconds', 0):>3.0f} s{ratio}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        help="of inference. Without it: float32, and bfloat16 too where that is the faster",
    )
    arguments = parser.parse_args()
    if not Path(os.environ.get("NLM_DATA", ""), "glue").is_dir() or {*arguments.rows} - {*ROWS}:
        parser.error(f"needs the public data under NLM_DATA, and rows from {', '.join(ROWS)}")
    fastest = default_precision()
    inference = [arguments.precision] if arguments.precision else sorted({"float32", fastest})
    for name in arguments.rows or ROWS:
        is_training, is_process = "lr" in ROWS[name].job, len(ROWS[name].targets) == 1
        for precision in [fastest] if is_training else ["float32"] if is_process else inference:
            title = name if precision == "float32" else f"{name}-{precision}"
            result = compare(name, precision, arguments.rounds)
            print(_in_words(title, result), flush=True)
            # The other rows may be from another machine.
            rows = recorded(RESULT).get("rows", {}) | {title: result | {"cpu": cpu()}}
            record(
                RESULT,
                {"rows": rows},
                peers=("torch", "transformers", "onnxruntime", "ctranslate2"),
            )


if __name__ == "__main__":
    main()
