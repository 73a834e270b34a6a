"""BERT-tiny in each fine-tuning shape, here and in Transformers, with the same recipe and splits.

NLM_DATA=... python -m experiments.shapes [DATA_SET ...]

Each data set's result is recorded as it ends, and no finished run is repeated.
"""

import argparse
import json
import os
import random
import statistics
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.peer.fine_tune import fine_tuned_score
from experiments.results import record
from experiments.run import BERT_TINY
from nlm_jax.files import read_json, write_json

SEEDS = (0, 1, 2)
# The task, its metric, the epochs, the batch size, the learning rate, and the most tokens.
RECIPES = {
    "mrpc": ("classify", "accuracy", 4, 32, 1e-4, 128),
    "sst2": ("classify", "accuracy", 2, 32, 3e-4, 128),
    "codah": ("choose", "accuracy", 3, 16, 3e-4, 128),
    "conll2003": ("tag", "f1", 2, 32, 5e-4, 256),
    "squad": ("answer", "f1", 1, 16, 5e-4, 384),
}


def write_splits(root: Path, out: Path) -> dict[str, tuple[Path, Path]]:
    """The training and dev files. Of SQuAD only dev is needed, and CODAH has no split."""

    def written(name: str, text: str) -> Path:
        (out / name).write_text(text, encoding="utf-8")
        return out / name

    header, *sst2 = (root / "glue/SST-2/train.tsv").read_text("utf-8").splitlines(keepends=True)
    codah = (root / "codah/full_data.tsv").read_text("utf-8").rstrip("\n").split("\n")
    articles = json.loads((root / "squad_v1.1/dev-v1.1.json").read_text("utf-8"))["data"]
    for rows in (sst2, codah, articles):
        random.Random(0).shuffle(rows)
    return {
        "mrpc": (root / "glue/MRPC/train.tsv", root / "glue/MRPC/dev.tsv"),
        "sst2": (written("sst2.tsv", header + "".join(sst2[:10_000])), root / "glue/SST-2/dev.tsv"),
        "codah": (
            written("codah-train.tsv", "\n".join(codah[776:])),
            written("codah-dev.tsv", "\n".join(codah[:776])),
        ),
        "conll2003": (root / "conll2003/eng.train", root / "conll2003/eng.testa"),
        "squad": (
            written("squad-train.json", json.dumps({"data": articles[10:]})),
            written("squad-dev.json", json.dumps({"data": articles[:10]})),
        ),
    }


def ours(task: str, settings: dict[str, Any], seed: int, out: Path) -> dict[str, Any]:
    last = {"train.seed": seed, "train.eval_every": 1_000_000, "train.precision": "float32"}
    last["train.recipe"] = "plain"
    return nlm_jax.train(task, out=out, settings=settings | last).results or {}


def theirs(task: str, settings: dict[str, Any], seed: int, out: Path) -> float:
    if not out.exists():
        write_json(out, {"score": fine_tuned_score(task, settings, seed)})
    return read_json(out)["score"]


def compare(name: str, files: tuple[Path, Path], out: Path) -> dict[str, Any]:
    task, metric, *recipe = RECIPES[name]
    keys = "train.epochs", "train.batch_size", "optim.lr", "data.max_length"
    result = {"task": task, "metric": metric, "settings": dict(zip(keys, recipe, strict=True))}
    data = {"model.name": BERT_TINY, "data.train": files[0], "data.eval": files[1]}
    settings = result["settings"] | data
    runs = [ours(task, settings, seed, out / f"seed-{seed}") for seed in SEEDS]
    scores = {
        "nlm_jax": [run[metric] for run in runs],
        "transformers": [theirs(task, settings, seed, out / f"peer-{seed}.json") for seed in SEEDS],
    }
    result |= {"seeds": SEEDS, "baseline": runs[0]["baseline"][metric]}
    return result | {who: {"mean": statistics.mean(s), "runs": s} for who, s in scores.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RECIPES), help=", ".join(RECIPES))
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    arguments = parser.parse_args()
    (out := arguments.out / "shapes").mkdir(parents=True, exist_ok=True)
    splits = write_splits(Path(os.environ.get("NLM_DATA", "")), out)
    for name in arguments.names:
        result = compare(name, splits[name], out / name)
        record(f"shape-{name}", result, peers=("torch", "transformers"))
