"""Train each recipe, with no other setting, on two large files.

NLM_DATA=... python -m experiments.benchmarks.classifiers.large_files
"""

import os
import tempfile
from pathlib import Path

import nlm_jax
from experiments.benchmarks.classifiers.samples import ENCODER
from experiments.results import record

FILES = {
    "SST-2": ("google/bert_uncased_L-2_H-128_A-2", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
    "Banking77": (ENCODER, "banking77/train.csv", "banking77/test.csv"),
}


def accuracy(name: str, recipe: str) -> float:
    encoder, *files = FILES[name]
    train, test = (Path(os.environ["NLM_DATA"], file) for file in files)
    with tempfile.TemporaryDirectory() as out:
        settings = {"train.recipe": recipe}
        model = nlm_jax.train("classify", model=encoder, data=train, out=out, settings=settings)
        return model.evaluate(test)["accuracy"]


if __name__ == "__main__":
    found = {name: {r: accuracy(name, r) for r in ("adaptive", "plain")} for name in FILES}
    record("benchmark-large-files", {"accuracy": found})
