"""Run a sweep as `nlm sweep` does, and record its table and any scaling law.

NLM_DATA=... python -m experiments.sweep experiments/sweeps/scaling.toml --fit flops
"""

import argparse
from pathlib import Path

from experiments.results import record
from nlm_jax import heap
from nlm_jax.api.comparison import compare
from nlm_jax.api.sweeping import sweep


def run(experiment: Path, out: Path, fit: str | None) -> None:
    heap.tune_for_training()
    folder = out / experiment.stem
    result = {"rows": sweep(experiment, folder, {}, None)}
    runs, _, _, law = compare([folder], None, fit=fit)
    losses = {row["run"]: row["results"].get("loss") for row in runs}
    result |= {"losses": losses} | ({"law": law} if law else {})
    record(experiment.stem, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--fit", choices=("parameters", "tokens", "flops"))
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    run(**vars(parser.parse_args()))
