"""Does training in bfloat16 end where float32 does, within the noise between seeds?

NLM_DATA=... python -m experiments.precision
"""

import argparse
from pathlib import Path

from experiments.results import record
from experiments.run import over_seeds

METRICS = {"sst2-bert-tiny": "accuracy", "shakespeare": "loss"}
SEEDS = {"sst2-bert-tiny": range(8), "shakespeare": range(3)}


def scores(name: str, precision: str, out: Path) -> list[float]:
    experiment = Path(__file__).with_name(f"{name}.toml")
    changes = {"train.precision": precision, "optim.name": "adamw"}
    found = over_seeds(experiment, out / precision, SEEDS[name], changes)
    return [run[METRICS[name]] for run in found["runs"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    out = parser.parse_args().out / "precision"
    results = {
        name: {"metric": metric} | {p: scores(name, p, out) for p in ("float32", "bfloat16")}
        for name, metric in METRICS.items()
    }
    record("precision", {"results": results})
