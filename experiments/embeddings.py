"""Does `nlm train embed`, with its defaults, raise an encoder's Spearman on STS-B's dev set?

NLM_DATA=... python -m experiments.embeddings
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.results import record
from experiments.run import BERT_TINY

MODELS = (BERT_TINY, "sentence-transformers/all-MiniLM-L6-v2")
SEEDS = (0, 1, 2)
A_MATCH = 4.0  # On STS-B's scale this is "mostly equivalent".


def matches(train: Path) -> dict[str, list[str]]:
    rows = [line.split("\t")[7:10] for line in train.read_text(encoding="utf-8").splitlines()[1:]]
    kept = [row for row in rows if float(row[2]) >= A_MATCH]
    return {"anchor": [row[0] for row in kept], "positive": [row[1] for row in kept]}


def before_and_after(model: str, stsb: Path, out: Path) -> dict[str, Any]:
    pairs, runs = matches(stsb / "train.tsv"), []
    for seed in SEEDS:
        trained = nlm_jax.train(
            "embed",
            model=model,
            data=pairs,
            eval_data=stsb / "dev.tsv",
            out=out / f"{Path(model).name}-seed-{seed}",
            settings={"train.seed": seed, "train.precision": "float32"},
        )
        runs.append(trained.results or {})
    after = [run["spearman"] for run in runs]
    return {
        "model": model,
        "pairs": len(pairs["anchor"]),
        "steps": runs[0]["steps"],
        "before": runs[0]["baseline"]["spearman"],
        "after": statistics.mean(after),
        "after_by_seed": after,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    out = parser.parse_args().out / "embeddings"
    stsb = Path(os.environ.get("NLM_DATA", ""), "glue/STS-B")
    record("embeddings", {"results": [before_and_after(model, stsb, out) for model in MODELS]})
