"""Is a Transformer without positions blind to word order, and do the three kinds mend that?"""

import dataclasses
import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import nlm_jax
from experiments.claims import SEEDS, runs_folder
from experiments.results import record
from nlm_jax.models import PRESETS, Encoder

POSITIONS = ("none", "sinusoidal", "learned", "rotary")
RECIPE = {"model.name": "bert-tiny", "model.width": 64, "tokenizer.name": "word", "optim.lr": 1e-3}
RECIPE |= {"train.steps": 600, "train.eval_every": 1_000_000, "data.max_length": 64}
RECIPE |= {"train.recipe": "plain"}
ANIMALS, PEOPLE = ("dog", "cat", "horse", "wolf"), ("man", "woman", "child", "baker")
VERBS, FILLERS = ("bites", "chases", "sees"), ("old", "small", "quiet", "tired", "young", "happy")


def sentences(path: Path, count: int, fillers: range) -> Path:
    """Each comes in both orders, so its words alone say nothing about who acts."""
    draws, lines = random.Random(path.name), ["text,label"]
    for _ in range(count // 2):
        animal, person = (
            " ".join([*draws.choices(FILLERS, k=draws.choice(fillers)), draws.choice(nouns)])
            for nouns in (ANIMALS, PEOPLE)
        )
        verb = draws.choice(VERBS)
        lines += [f"{animal} {verb} {person},animal", f"{person} {verb} {animal},person"]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def difference(positions: Any) -> float:
    """Between the mean vectors of "dog bites man" and "man bites dog", with random weights."""
    config = dataclasses.replace(PRESETS["bert-tiny"], vocab_size=3, positions=positions)
    ids = np.array([[0, 1, 2], [2, 1, 0]])
    one, other = nnx.jit(lambda: Encoder(config, rngs=nnx.Rngs(0))(ids).mean(1))()
    return float(np.linalg.norm(one - other) / np.linalg.norm(one))


def measure(positions: str, train: Path, tests: dict[str, Path], out: Path) -> dict[str, Any]:
    found: dict[str, list[float]] = {name: [] for name in tests}
    for seed in SEEDS:
        settings = RECIPE | {"model.positions": positions, "train.seed": seed, "data.eval_share": 0}
        model = nlm_jax.train(
            "classify", data=train, out=out / f"{positions}-{seed}", settings=settings
        )
        for name, test in tests.items():
            found[name].append(model.evaluate(test)["accuracy"])
    accuracy = {name: {"mean": statistics.mean(runs), "runs": runs} for name, runs in found.items()}
    return {"difference": difference(positions), "accuracy": accuracy}


if __name__ == "__main__":
    (out := runs_folder(__doc__) / "word-order").mkdir(exist_ok=True)
    train = sentences(out / "train.csv", 8000, range(7))
    tests = {
        "as_long": sentences(out / "as-long.csv", 1000, range(7)),
        "longer": sentences(out / "longer.csv", 1000, range(10, 21)),
    }
    results = {positions: measure(positions, train, tests, out) for positions in POSITIONS}
    record("word-order", {"settings": RECIPE, "seeds": SEEDS, "positions": results})
