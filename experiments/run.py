"""Run an experiment file with each seed, and record the results, their means and the curves.

NLM_DATA=... python -m experiments.run experiments/sst2-bert-tiny.toml --seeds 0 1 2
"""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.results import record
from nlm_jax.config.experiment_files import read_experiment
from nlm_jax.config.settings import as_settings
from nlm_jax.training.run_folder import RunFolder

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


def run(experiment: Path, out: Path, **options: Any) -> None:
    record(experiment.stem, over_seeds(experiment, out, **options))


def over_seeds(
    experiment: Path,
    out: Path,
    seeds: Sequence[int] = (0,),
    changes: Mapping[str, Any] | None = None,
    test: Sequence[Path] = (),
    ask: Sequence[str] = (),
    data_root: Path | None = None,
) -> dict[str, Any]:
    """The `test` data is scored, and the texts in `ask` answered, only once training is over."""
    keys = as_settings(read_experiment(experiment))
    scoring = {key: value for key, value in keys.items() if key.startswith(("decode.", "eval."))}
    runs: list[dict[str, Any]] = []
    for seed in seeds:
        folder = out / f"{experiment.stem}-seed-{seed}"
        settings = {**(changes or {}), "train.seed": seed}
        model = nlm_jax.train(experiment, out=folder, settings=settings, data_root=data_root)
        result = {"seed": seed} | (model.results or {})
        if test:
            result["test"] = model.evaluate(test, settings=scoring)
        if ask:
            result["answers"] = dict(zip(ask, model(ask, settings=scoring), strict=True))
        print(result)
        curve = [line for line in RunFolder(folder).metrics.lines() if "eval_loss" in line]
        runs.append(result | {"curve": curve})
    means = {metric: statistics.mean(run[metric] for run in runs) for metric in runs[0]["baseline"]}
    return {"mean": means, "runs": runs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--test", type=Path, nargs="+", default=[], help="a file, or parallel ones")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    parser.add_argument("--epochs", type=int, help="instead of the file's")
    options = vars(parser.parse_args())
    epochs = options.pop("epochs")
    run(**options, changes={"train.epochs": epochs} if epochs else None)
