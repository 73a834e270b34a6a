"""DPO (Rafailov et al. 2023) with LoRA: python experiments/dpo.py PAIRS.jsonl OUT STEPS"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import nlm_jax
from nlm_jax import ops

path, out, steps = sys.argv[1:]
base = nlm_jax.load("distilbert/distilgpt2")
pairs = [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]
texts = [pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")]
rows = base.tokenizer.batch(texts, max_length=64)
prompts = np.repeat([len(base.tokenizer.encode(pair["prompt"])) for pair in pairs], 2)
rows["is_reply"] = rows["segments"] * (np.arange(rows["ids"].shape[1]) >= prompts[:, None])


def batches(step: int) -> dict[str, np.ndarray]:
    chosen = np.random.default_rng(step).choice(len(pairs), 8)
    return {name: array.reshape(len(pairs), 2, -1)[chosen] for name, array in rows.items()}


def log_probabilities(module: nnx.Module, batch: dict) -> jax.Array:
    ids, segments, is_reply = (jax.lax.collapse(batch[name], 0, 2) for name in rows)
    losses = ops.cross_entropy(module(ids, segments)[:, :-1], ids[:, 1:])
    return -(losses * is_reply[:, 1:]).sum(1).reshape(-1, 2)


def loss(both: nnx.Dict, batch: dict, key: jax.Array) -> tuple[jax.Array, dict]:
    ratios = log_probabilities(both.policy, batch) - log_probabilities(both.reference, batch)
    margins = 0.1 * (ratios[:, 0] - ratios[:, 1])
    return -jax.nn.log_sigmoid(margins).mean(), {"preferred": (margins > 0).mean()}


trained = nlm_jax.fit(
    nnx.Dict(policy=base.module, reference=nnx.clone(base.module)),
    loss,
    batches,
    steps=int(steps),
    trainable=nnx.PathContains("policy"),
    settings={"train.lora_rank": 8, "optim.lr": 5e-4},
    out=out,
)
tuned = base.with_module(trained.policy)
tuned.save_adapter(Path(out, "adapter"))
print(tuned(pairs[0]["prompt"], settings={"decode.max_new_tokens": 20})["text"])
