"""Can a deep Transformer be trained without residual connections? On Shakespeare's characters."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nlm_jax
from experiments.claims import DATA, SEEDS, runs_folder
from experiments.results import record
from nlm_jax import layers, ops
from nlm_jax.models import TransformerConfig
from nlm_jax.training.run_folder import RunFolder

DEPTHS, WIDTH, LENGTH, BATCH, STEPS = (1, 4, 16), 64, 32, 16, 600
RECIPE = {"optim.lr": 2e-3, "optim.schedule": "constant", "train.log_every": 20}


class LanguageModel(nnx.Module):
    """The slide's block, LayerNorm(x + Sublayer(x)), or the same without the x."""

    def __init__(self, config: TransformerConfig, residuals: bool, rngs: nnx.Rngs) -> None:
        self.residuals = residuals
        self.embeddings = layers.Embeddings(config, rngs=rngs)
        self.stack = layers.Stack(config, rngs=rngs)
        self.output = nnx.Linear(WIDTH, config.vocab_size, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        graph, parameters = nnx.split(self.stack.blocks)
        mask = ops.causal_mask(LENGTH)[None]

        def run(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            block = nnx.merge(graph, own)
            x = block.attention_norm(self.residuals * x + block.attention(x, x, mask))
            return block.feed_forward_norm(self.residuals * x + block.feed_forward(x)), None

        x = self.embeddings(ids, jnp.arange(LENGTH)[None])
        return self.output(jax.lax.scan(run, x, parameters)[0])


def loss(module: LanguageModel, ids: jax.Array, key: jax.Array) -> jax.Array:
    return ops.cross_entropy(module(ids[:, :-1]), ids[:, 1:]).mean()


def windows(text: np.ndarray, seed: int, step: int) -> np.ndarray:
    starts = np.random.default_rng([seed, step]).integers(len(text) - LENGTH, size=(BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)]


def curves(text: np.ndarray, depth: int, residuals: bool, out: Path) -> list[list[float]]:
    """The training loss for each seed. A run reads a quarter of the text, so it cannot overfit."""
    shape = {"layers": depth, "width": WIDTH, "heads": 4, "feed_forward_width": 4 * WIDTH}
    config = TransformerConfig(vocab_size=int(text.max()) + 1, token_types=0, **shape)
    found = []
    for seed in SEEDS:
        run = out / f"{depth}-{residuals}-{seed}"
        module, batches = (
            LanguageModel(config, residuals, nnx.Rngs(seed)),
            partial(windows, text, seed),
        )
        nlm_jax.fit(module, loss, batches, steps=STEPS, out=run, settings=RECIPE)
        lines = RunFolder(run).metrics.lines()
        found.append([line["loss"] for line in lines if line["step"] > 1])
    return found


if __name__ == "__main__":
    out = runs_folder(__doc__) / "residuals"
    characters = np.frombuffer((DATA / "tinyshakespeare/input.txt").read_bytes(), np.uint8)
    _, text, counts = np.unique(characters, return_inverse=True, return_counts=True)
    shares = counts / counts.sum()
    losses = {
        name: {depth: curves(text, depth, residuals, out) for depth in DEPTHS}
        for name, residuals in {"with residuals": True, "without residuals": False}.items()
    }
    every = RECIPE["train.log_every"]
    about = {"settings": RECIPE, "seeds": SEEDS, "steps": list(range(every, STEPS + 1, every))}
    record("residuals", about | {"unigram": float(-shares @ np.log(shares)), "losses": losses})
