"""Run an experiment file with several seeds, and record each result and their means.

NLM_DATA=... python -m experiments.seeds experiments/sst2-bert-tiny.toml
"""

import argparse
import statistics
from pathlib import Path

import nlm_jax
from experiments.results import record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    arguments = parser.parse_args()

    name, runs = arguments.experiment.stem, []
    for seed in arguments.seeds:
        out = arguments.out / f"{name}-seed-{seed}"
        model = nlm_jax.train(arguments.experiment, out=out, settings={"train.seed": seed})
        runs.append({"seed": seed} | (model.results or {}))
    means = {metric: statistics.mean(run[metric] for run in runs) for metric in runs[0]["baseline"]}
    print(means)
    record(name, {"mean": means, "runs": runs})


if __name__ == "__main__":
    main()
