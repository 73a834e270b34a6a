"""Train each recipe, with no other setting, on two large files.

NLM_DATA=... python -m experiments.benchmarks.classifiers.large_files

What is recorded already is not run again.
"""

import itertools
import os
import tempfile
from pathlib import Path

import nlm_jax
from experiments.benchmarks.classifiers.samples import ENCODER
from experiments.results import record, recorded

NAME = "benchmark-large-files"
SEEDS = {"SST-2": 3, "Banking77": 1}  # on SST-2 the recipes are close, and a run is cheap
FILES = {
    "SST-2": ("google/bert_uncased_L-2_H-128_A-2", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
    "Banking77": (ENCODER, "banking77/train.csv", "banking77/test.csv"),
}


def accuracy(name: str, recipe: str, seed: int) -> float:
    encoder, *files = FILES[name]
    train, test = (Path(os.environ["NLM_DATA"], file) for file in files)
    with tempfile.TemporaryDirectory() as out:
        settings = {"train.recipe": recipe, "train.seed": seed}
        model = nlm_jax.train("classify", model=encoder, data=train, out=out, settings=settings)
        return model.evaluate(test)["accuracy"]


if __name__ == "__main__":
    found = recorded(NAME).get("accuracy", {})
    for name, recipe in itertools.product(FILES, ("adaptive", "plain")):
        by_seed = found.setdefault(name, {}).setdefault(recipe, [])
        for seed in range(len(by_seed), SEEDS[name]):
            by_seed.append(accuracy(name, recipe, seed))
            record(NAME, {"accuracy": found})
