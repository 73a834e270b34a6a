"""Which encoder should be the default? Accuracy beside time, on three small files.

NLM_DATA=... python -m experiments.encoders

Each is scored on rows of the full training set that its sample lacks, since a test set must not
choose a default. Nothing else may run meanwhile. What is recorded already is not run again.
"""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import nlm_jax
from experiments.results import record, recorded
from nlm_jax import heap
from nlm_jax.config.run import DataConfig
from nlm_jax.hub.opening import find_model
from nlm_jax.tasks import task_named

ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
)
SAMPLES = ("trec/k16_s0.csv", "customer_reviews/k64_s0.csv", "banking77/k10_s0.csv")
SCORED_ROWS = 1000
# The folds only score and calibrate, and would take four times as long again.
ONE_TRAINING = {"train.folds": 0, "data.eval_share": 0}


def unused_rows(sample: Path) -> list[dict[str, str]]:
    used, every = (
        task_named("classify").read(str(path), DataConfig()).examples
        for path in (sample, sample.with_name("train.csv"))
    )
    seen = {example.texts for example in used}
    rows = [{"text": e.texts[0], "label": e.label} for e in every if e.texts not in seen]
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:SCORED_ROWS]]


def measure(encoder: str, sample: Path) -> dict[str, Any]:
    heap.tune_for_training()  # as `nlm train` does
    find_model(encoder)  # so that no download is timed
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        model = nlm_jax.train(
            "classify", model=encoder, data=sample, out=out, settings=ONE_TRAINING
        )
        seconds = time.perf_counter() - began
        return {"accuracy": model.evaluate(unused_rows(sample))["accuracy"], "seconds": seconds}


if __name__ == "__main__":
    results = recorded("encoders").get("encoders", {})
    for encoder in ENCODERS:
        for sample in SAMPLES:
            if sample not in results.setdefault(encoder, {}):
                path = Path(os.environ["NLM_DATA"], sample)
                with ProcessPoolExecutor(max_tasks_per_child=1) as fresh:  # with nothing compiled
                    results[encoder][sample] = fresh.submit(measure, encoder, path).result()
                record("encoders", {"encoders": results})
