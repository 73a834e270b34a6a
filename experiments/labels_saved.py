"""Does pre-training save labelled data? BERT-tiny against its own shape with random weights.

NLM_DATA=... python -m experiments.labels_saved
"""

import argparse
import os
import random
import statistics
from pathlib import Path

import nlm_jax
from experiments.results import record
from experiments.run import BERT_TINY

EPOCHS = {100: 30, 1000: 10, 10_000: 3}  # by the number of examples
SEEDS = (0, 1, 2)  # each draws its own examples too
STARTS = {
    "pretrained": {"model.name": BERT_TINY},
    "random": {"model.name": "bert-tiny", "tokenizer.name": BERT_TINY},
}
RECIPE = {"train.batch_size": 32, "train.eval_every": 1_000_000, "optim.lr": 3e-4}
RECIPE |= {"train.recipe": "plain"}


def accuracy(start: str, size: int, seed: int, sst2: Path, out: Path) -> float:
    """Of the last model, on dev."""
    header, *rows = (sst2 / "train.tsv").read_text(encoding="utf-8").splitlines(keepends=True)
    sample = out / f"sst2-{size}-seed-{seed}.tsv"
    sample.write_text("".join([header, *random.Random(seed).sample(rows, size)]), encoding="utf-8")
    model = nlm_jax.train(
        "classify",
        data=sample,
        eval_data=sst2 / "dev.tsv",
        out=out / f"{start}-{size}-seed-{seed}",
        settings=STARTS[start] | RECIPE | {"train.epochs": EPOCHS[size], "train.seed": seed},
    )
    return (model.results or {})["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    out, results = parser.parse_args().out / "labels-saved", []
    out.mkdir(parents=True, exist_ok=True)
    sst2 = Path(os.environ.get("NLM_DATA", ""), "glue/SST-2")
    for size, epochs in EPOCHS.items():
        for start in STARTS:
            runs = [accuracy(start, size, seed, sst2, out) for seed in SEEDS]
            scores = {"mean": statistics.mean(runs), "accuracies": runs}
            results.append({"examples": size, "epochs": epochs, "start": start} | scores)
    record("labels-saved", {"settings": RECIPE, "seeds": SEEDS, "results": results})
