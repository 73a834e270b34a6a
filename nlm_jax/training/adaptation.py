"""Training only a part of a model: some of its parameters, and low-rank updates of others."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from nlm_jax.config.run import TrainConfig
from nlm_jax.errors import NlmError
from nlm_jax.parameters import LowRank, Parameters

MATRICES = {name: f"attention.{name}.kernel" for name in ("query", "key", "value", "output")}
MATRICES |= {name: f"feed_forward.{name}.kernel" for name in ("gate", "up", "down")}


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """LoRA (Hu et al. 2021) trains a frozen W as W + (alpha / rank) A B."""

    trained: tuple[str, ...] = ("",)  # the beginnings of the names of those trained as they are
    adapted: tuple[str, ...] = ()  # the endings of the names of those that get an A and a B
    rank: int = 0
    alpha: float | None = None  # by default the rank
    new: frozenset[str] = frozenset()  # The parameters that a user's class adds are always trained.

    @classmethod
    def of(cls, train: TrainConfig, new: frozenset[str] = frozenset()) -> Self:
        if train.lora_rank:  # The paper adapts the queries and values.
            names = train.lora_targets or ("query", "value")
            return cls(
                trained=("head.", "word_head."),
                adapted=tuple(MATRICES[n] for n in (MATRICES if "all" in names else names)),
                rank=train.lora_rank,
                alpha=train.lora_alpha,
                new=new,
            )
        return cls(trained=("head.", "encoder.mix."), new=new) if train.freeze else cls()

    def split(self, parameters: Parameters, seed: int) -> tuple[Parameters, Parameters]:
        """What is trained, and what is frozen. B is zero, so the model starts as it was."""
        trained = {
            name: p
            for name, p in parameters.items()
            if name.startswith(self.trained) or name in self.new
        }
        frozen = {name: p for name, p in parameters.items() if name not in trained}
        # A stack of experts has a fourth axis, and stays as it is.
        adapted = sorted(n for n, p in frozen.items() if n.endswith(self.adapted) and p.ndim < 4)
        if self.rank and not adapted:
            raise NlmError(
                "The model has none of the matrices in train.lora_targets.\nChoose others, or all."
            )
        for number, name in enumerate(adapted):
            *layers, inputs, outputs = frozen[name].shape
            key = jax.random.fold_in(jax.random.key(seed), number)
            a = jax.random.normal(key, (*layers, inputs, self.rank)) / math.sqrt(inputs)
            trained |= {f"{name}.a": a, f"{name}.b": jnp.zeros((*layers, self.rank, outputs))}
        return trained, frozen

    def updates(self, trained: Parameters, frozen: Parameters) -> dict[str, LowRank]:
        scale = self.alpha / self.rank if self.alpha else 1
        return {
            name: LowRank(frozen[name], trained[f"{name}.a"], scale * trained[f"{name}.b"])
            for name in frozen
            if f"{name}.a" in trained
        }

    def joined(self, trained: Parameters, frozen: Parameters) -> Parameters:
        """Return a whole model's parameters, with each adapted matrix as its three terms.

        Their sum would be a float32 copy of W, and would have a gradient as large.
        """
        return frozen | trained | self.updates(trained, frozen)
