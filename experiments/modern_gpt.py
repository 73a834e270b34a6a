"""What each part of `lm`'s default model and recipe is worth, within nanoGPT's budget for a CPU.

NLM_DATA=... python -m experiments.modern_gpt

The ablation trains on the first nine tenths of Shakespeare's training text, and is scored on the
rest of it. Only the final runs see the validation text, which is the last tenth of the whole.
"""

import os
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.results import record
from experiments.run import over_seeds
from nlm_jax import heap
from nlm_jax.files import write_text

EXPERIMENT = Path(__file__).with_name("shakespeare.toml")
RUNS = Path("runs/modern-gpt")
LLAMA = {"model.name": "llama-tiny", "optim.name": "muon"}
RECIPE = {"optim.lr": 5.5e-3, "optim.warmup": 0.02, "optim.weight_decay": 0.1}
RECIPE |= {"optim.lr_factors": {"embeddings.tokens|scale": 3}}
ABLATION: dict[str, dict[str, Any]] = {
    "default": {},
    "without-qk-norm": {"model.qk_norm": False},
    "without-zero-projections": {"model.zero_projections": False},
    "tied-output": {"model.tied_output": True},
    "muon": RECIPE | {"optim.name": "muon"},
    # Two matrices of 504 have the FLOPs of three of 336.
    "relu2": {"model.activation": "relu2", "model.gated": False, "model.feed_forward_width": 504},
    "logit-cap": {"model.logit_cap": 15},
    "z-loss": {"model.z_loss": 1e-4},
    "llama-and-muon": LLAMA,
}
ON_PTB = {"default": {}, "llama-and-muon": LLAMA}


def ablated(name: str) -> float:
    text = Path(os.environ["NLM_DATA"], "tinyshakespeare/input.txt").read_text(encoding="utf-8")
    RUNS.mkdir(parents=True, exist_ok=True)
    write_text(part := RUNS / "training-text.txt", text[: int(0.9 * len(text))])
    settings = ABLATION[name] | {"train.eval_every": 2000}
    return nlm_jax.train(EXPERIMENT, data=part, out=RUNS / name, settings=settings).results["loss"]


def on_ptb(name: str) -> dict[str, float]:
    ptb = Path(os.environ["NLM_DATA"], "ptb")
    data = {"data": ptb / "ptb.train.txt", "eval_data": ptb / "ptb.valid.txt"}
    found = nlm_jax.train("lm", **data, out=RUNS / f"ptb-{name}", settings=ON_PTB[name]).results
    return {key: found[key] for key in ("perplexity", "bits_per_byte", "parameters", "flops")}


if __name__ == "__main__":
    heap.tune_for_training()
    ablation = {name: {"settings": own, "loss": ablated(name)} for name, own in ABLATION.items()}
    record("modern-gpt", {"ablation": ablation, "ptb": {name: on_ptb(name) for name in ON_PTB}})
    record("shakespeare", over_seeds(EXPERIMENT, RUNS, seeds=(0, 1, 2)))
