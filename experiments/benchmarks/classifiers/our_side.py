"""Train with our defaults on one file, and print the scores on the test set."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import nlm_jax
from experiments.benchmarks.classifiers.samples import read_sample, scores
from nlm_jax import heap


def main(path: Path, settings: dict[str, object]) -> None:
    _, test, classes = read_sample(path)
    heap.tune_for_training()  # as `nlm train` does
    with tempfile.TemporaryDirectory() as out:
        model = nlm_jax.train("classify", data=path, out=out, settings=settings)
        probabilities = [[p["scores"][name] for name in classes] for p in model(test.texts)]
    headline = (model.results or {}).get("headline")
    print(json.dumps(scores(np.array(probabilities), test.targets) | {"headline": headline}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
