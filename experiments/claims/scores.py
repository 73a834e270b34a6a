"""Do the six score functions differ? And what does dividing by sqrt(d) do to the softmax?"""

import statistics
from pathlib import Path
from typing import Any, get_args

import numpy as np

from experiments.claims import runs_folder
from experiments.claims.translation import translator
from experiments.results import record
from nlm_jax import ops
from nlm_jax.config.architecture import Score

SEEDS = (0,)
RECIPE = {"model.name": "rnn-luong", "model.cell": "gru", "model.bidirectional": True}
RECIPE |= {"model.width": 128, "model.dropout": 0.1, "tokenizer.vocab_size": 2000}
RECIPE |= {"train.epochs": 2, "train.eval_every": 1_000_000}
KEYS, QUERIES = 16, 2000


def trained(score: str, out: Path) -> dict[str, Any]:
    """The last model's greedy BLEU and loss, on the validation set."""
    runs = [
        translator(out / f"{score}-{seed}", RECIPE | {"model.score": score, "train.seed": seed})
        for seed in SEEDS
    ]
    each = {name: [(run.results or {})[name] for run in runs] for name in ("bleu", "loss")}
    return {name: {"mean": statistics.mean(runs), "runs": runs} for name, runs in each.items()}


def sharpness(width: int) -> dict[str, Any]:
    """Of the weights over keys that are drawn, like the query, from the standard normal."""
    draws = np.random.default_rng(0)
    queries, keys = (draws.standard_normal((QUERIES, n, width), np.float32) for n in (1, KEYS))
    found: dict[str, Any] = {"width": width}
    for name, score in {"dot": ops.dot_scores, "scaled_dot": ops.scaled_dot_scores}.items():
        p = np.asarray(ops.attention_weights(scores := score(queries, keys)))[:, 0]
        jacobians = p[:, :, None] * (np.eye(KEYS) - p[:, None, :])
        found[name] = {
            "deviation_of_scores": float(scores.std()),
            "largest_weight": float(p.max(-1).mean()),
            "median_norm_of_jacobian": float(np.median(np.linalg.norm(jacobians, axis=(1, 2)))),
        }
    return found


if __name__ == "__main__":
    out = runs_folder(__doc__) / "scores"
    scaling = [sharpness(4**power) for power in range(6)]
    results = {score: trained(score, out) for score in get_args(Score)}
    record("scores", {"settings": RECIPE, "seeds": SEEDS, "scores": results, "scaling": scaling})
