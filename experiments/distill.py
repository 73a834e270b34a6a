"""MiniLM into a student of half its depth: python experiments/distill.py LINES OUT STEPS"""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import nlm_jax
from nlm_jax import models

lines, out, steps = sys.argv[1:]
minilm = nlm_jax.load("sentence-transformers/all-MiniLM-L6-v2")
texts = Path(lines).read_text("utf-8").splitlines()
held_out = texts[::20]
rows = minilm.tokenizer.batch(sorted({*texts} - {*held_out}), max_length=48)


class Distillation(nnx.Module):
    def __init__(self, teacher: models.Encoder) -> None:
        config = dataclasses.replace(teacher.config, layers=teacher.config.layers // 2)
        self.teacher = teacher
        self.student = models.Encoder(config, rngs=nnx.Rngs(0))
        # The student starts from every other block. Blocks are stacked along the first axis.
        every_other = jax.tree.map(lambda stack: stack[1::2], nnx.state(teacher.stack.blocks))
        nnx.update(self.student.stack.blocks, every_other)
        nnx.update(self.student.embeddings, nnx.state(teacher.embeddings))


def batches(step: int) -> dict[str, np.ndarray]:
    chosen = np.random.default_rng(step).choice(len(rows["ids"]), 32)
    return {name: array[chosen] for name, array in rows.items()}


def loss(pair: Distillation, batch: dict, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    errors = ((pair.student(**batch, key=key) - pair.teacher(**batch)) ** 2).mean(-1)
    return (errors * batch["segments"]).sum(), batch["segments"].sum()


trained = nlm_jax.fit(
    Distillation(minilm.encoder),
    loss,
    batches,
    steps=int(steps),
    trainable=nnx.PathContains("student"),
    settings={"optim.lr": 3e-4},
)
student = nlm_jax.Model.of(trained.student, minilm.tokenizer, task="embed")
student.save(out)
unit = {"embed.normalize": True}
cosines = (student.embed(held_out, settings=unit) * minilm.embed(held_out, settings=unit)).sum(1)
print(f"On held-out texts, the mean cosine with the teacher's vectors is {cosines.mean():.3f}.")
