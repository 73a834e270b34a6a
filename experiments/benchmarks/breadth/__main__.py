"""Time each feature's whole process through the command, through Python and with its peer.

NLM_DATA=... python -m experiments.benchmarks.breadth [ROW]...

Nothing else may run meanwhile. Each process of ours starts with no compiled program.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from experiments.benchmarks.breadth import commands, inputs
from experiments.benchmarks.breadth.rows import ROWS, Job, Row
from experiments.benchmarks.speed.running import KEEPING, default_precision, measured
from experiments.results import cpu, record, recorded

NAME = "benchmark-breadth"
SIZES = {"small": 1, "large": 10}
PEERS = ("torch", "transformers", "sentence-transformers", "gensim", "captum", "tokenizers")
FETCH = "import nlm_jax, sys; nlm_jax.load(sys.argv[1])"


class Bench:
    """The scratch folder, with the models that the small training runs have saved in it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._precision = scratch, default_precision()

    def time(self, row: Row, size: str, side: str) -> dict[str, float]:
        model = row.large_model if size == "large" and row.large_model else row.model
        model = self._trained(row.task) if model is None else model
        keeps = row.work == "train" and (size, side) == ("small", "command")
        with TemporaryDirectory() as folder:
            out = self._scratch / row.task if keeps else Path(folder, "out")
            files = _files(row, row.rows * SIZES[size], Path(folder))
            job = Job(row.work, row.task, model, *files, str(out), self._precision)
            if side == "command":
                arguments = ["nlm_jax", *commands.arguments(job)]
            else:
                arguments = [f"{__package__}.{side}", *job]
            environment = {"NLM_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
            if (side, row.work) == ("peer", "train"):
                environment |= KEEPING
            return measured([sys.executable, "-m", *arguments], environment)[1]

    def _trained(self, task: str) -> str:
        if not (self._scratch / task).exists():
            self.time(ROWS[f"{task}-train"], "small", "command")
        return str(self._scratch / task / "model")


def _files(row: Row, count: int, folder: Path) -> tuple[str, str]:
    """Write the rows, and a tenth as many to hold out."""
    parts = {"data": slice(count), "held-out": slice(count, count + count // 10 + 1)}
    data, held_out = (inputs.write(row.source, part, folder / name) for name, part in parts.items())
    return data, held_out


def main(names: list[str]) -> None:
    models = {model for row in ROWS.values() for model in (row.model, row.large_model)}
    for model in sorted(model for model in models if model and "/" in model):
        measured([sys.executable, "-c", FETCH, model], {})
    with TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        for name in (name for name in ROWS if name in names or not names):
            row = ROWS[name]
            found: dict[str, Any] = {"rows": row.rows, "cpu": cpu()}
            for size in SIZES:
                found[size] = {side: bench.time(row, size, side) for side in row.sides}
                print(name, size, {s: round(c["seconds"], 1) for s, c in found[size].items()})
            record(NAME, {"rows": recorded(NAME).get("rows", {}) | {name: found}}, PEERS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    names = parser.parse_args().names
    if unknown := {*names} - {*ROWS}:
        parser.error(f"there is no row {min(unknown)}")
    main(names)
