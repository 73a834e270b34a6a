"""Time each side's whole process on files of a few thousand rows, and score what it saved.

NLM_DATA=... python -m experiments.benchmarks.start_to_exit

Nothing else may run meanwhile. The sides take turns, and ours starts with no compiled program.
"""

import argparse
import csv
import json
import os
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from experiments.benchmarks.speed.running import KEEPING, default_precision, measured
from experiments.results import cpu, record, recorded

NAME = "benchmark-start-to-exit"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MOST_ROWS = {"customer_reviews": None, "trec": None, "banking77": 2500}
SIDES = ("nlm_jax", "tuned", "defaults")
PEER = [sys.executable, "-m", f"{__package__}.peer"]


def sampled(source: Path, count: int | None, scratch: Path) -> tuple[Path, int]:
    with source.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    if count is None:
        return source, len(rows)
    with (scratch / source.name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *random.Random(0).sample(rows, count)])
    return scratch / source.name, count


def measure(side: str, train: Path, test: Path) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        environment = {"NLM_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        if side == "nlm_jax":
            command = [sys.executable, "-m", "nlm_jax", "train", "classify", "--json"]
            command += ["--model", ENCODER, "--data", str(train), "--out", str(out)]
        else:
            command = [*PEER, "train", ENCODER, str(train), str(out / "model"), side]
            command.append(default_precision())
        printed, costs = measured(command, environment | (KEEPING if side == "tuned" else {}))
        accuracy, _ = measured([*PEER, "score", str(out / "model"), str(test)], environment)
    parts = {"seconds_by_activity": json.loads(printed)["seconds"]} if side == "nlm_jax" else {}
    return costs | {"accuracy": float(accuracy)} | parts


def main(files: list[str]) -> None:
    measured([*PEER, "fetch", ENCODER], {})
    found = recorded(NAME).get("files", {})
    for name in files:
        folder = Path(os.environ["NLM_DATA"], name)
        with TemporaryDirectory() as scratch:
            train, rows = sampled(folder / "train.csv", MOST_ROWS[name], Path(scratch))
            found[name] = {"rows": rows, "cpu": cpu()}
            for side in SIDES:
                found[name][side] = measure(side, train, folder / "test.csv")
                print(name, side, found[name][side], flush=True)
        record(NAME, {"files": found}, ("torch", "transformers"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="+", choices=MOST_ROWS, default=MOST_ROWS)
    main(**vars(parser.parse_args()))
