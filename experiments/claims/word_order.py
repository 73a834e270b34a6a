"""Is a Transformer without positions blind to word order, and which kinds work on longer texts?

A text is "dog bites man" or "man bites dog" at a random place among other words. So in training
a noun's position does not give its role away. Longer texts are tested with the clause anywhere,
and with it among the positions that training has seen.
"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nlm_jax
from experiments.claims import SEEDS, runs_folder
from experiments.results import record
from nlm_jax import ops
from nlm_jax.models import PRESETS, Encoder

POSITIONS = ("none", "sinusoidal", "learned", "rotary")
TRAINED, TESTED = 16, (16, 24, 32, 48, 64)  # tokens in a text
STEPS, BATCH, TESTS, RECIPE = 1500, 32, 1000, {"optim.lr": 1e-3}
ANIMALS, PEOPLE, VERBS, OTHERS = range(4), range(4, 8), range(8, 11), range(11, 20)
SHAPE = {"width": 64, "feed_forward_width": 256, "vocab_size": OTHERS.stop, "dropout": 0.0}
# The original Transformer's scale, without which the sinusoids would drown the embeddings.
CONFIG = dataclasses.replace(PRESETS["bert-tiny"], scale_embeddings=True, **SHAPE)


class WhoActs(nnx.Module):
    def __init__(self, positions: Any, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(dataclasses.replace(CONFIG, positions=positions), rngs=rngs)
        self.head = nnx.Linear(CONFIG.width, 2, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """The verb's vector decides, since a mean over the text would shrink with its length."""
        is_verb = (ids >= VERBS.start) & (ids < VERBS.stop)
        return self.head(jnp.where(is_verb[..., None], self.encoder(ids), 0).sum(1))


def texts(count: int, length: int, within: int, *seeds: int) -> dict[str, np.ndarray]:
    """Each comes in both orders, with its clause among the first `within` tokens."""
    draws, half = np.random.default_rng(seeds), count // 2
    clause = np.stack([draws.choice(words, half) for words in (ANIMALS, VERBS, PEOPLE)], axis=1)
    ids = np.tile(draws.choice(OTHERS, (half, length)), (2, 1))
    places = np.tile(draws.integers(within - 2, size=(half, 1)) + np.arange(3), (2, 1))
    np.put_along_axis(ids, places, np.concatenate([clause, clause[:, ::-1]]), axis=1)
    return {"ids": ids, "labels": np.repeat([0, 1], half)}


def loss(module: WhoActs, batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    return ops.cross_entropy(module(batch["ids"]), batch["labels"]).mean()


predict = nnx.jit(lambda module, ids: module(ids).argmax(-1))


def trained(positions: str, seed: int, out: Path) -> WhoActs:
    module, run = WhoActs(positions, nnx.Rngs(seed)), out / f"{positions}-{seed}"
    batches = partial(texts, BATCH, TRAINED, TRAINED, 0, seed)
    return nlm_jax.fit(module, loss, batches, steps=STEPS, out=run, settings=RECIPE)


def accuracies(module: WhoActs, within: int) -> list[float]:
    """At each length."""
    tests = (texts(TESTS, length, min(length, within), 1) for length in TESTED)
    return [float((predict(module, test["ids"]) == test["labels"]).mean()) for test in tests]


if __name__ == "__main__":
    out = runs_folder(__doc__) / "word-order"
    modules = {kind: [trained(kind, seed, out) for seed in SEEDS] for kind in POSITIONS}
    found = {
        name: {
            kind: [accuracies(module, within) for module in own] for kind, own in modules.items()
        }
        for name, within in {"accuracy": max(TESTED), "at_trained_positions": TRAINED}.items()
    }
    about = {"settings": RECIPE, "steps": STEPS, "seeds": SEEDS, "trained_length": TRAINED}
    record("word-order", about | {"lengths": TESTED} | found)
