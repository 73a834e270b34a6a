"""Training only a part of a model: some of its parameters, and low-rank updates of others."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from nlm_jax.config.run import TrainConfig
from nlm_jax.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """LoRA (Hu et al. 2021) trains a frozen W as W + A B, where A and B are `rank` wide inside."""

    trained: tuple[str, ...] = ("",)  # the beginnings of the names of those trained as they are
    adapted: tuple[str, ...] = ()  # the endings of the names of those that get an A and a B
    rank: int = 0
    new: frozenset[str] = frozenset()  # The parameters that a user's class adds are always trained.

    @classmethod
    def of(cls, train: TrainConfig, new: frozenset[str] = frozenset()) -> Self:
        if train.lora_rank:  # The paper adapts the queries and values.
            adapted = "attention.query.kernel", "attention.value.kernel"
            return cls(
                trained=("head.", "word_head."), adapted=adapted, rank=train.lora_rank, new=new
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
        for number, name in enumerate(sorted(n for n in frozen if n.endswith(self.adapted))):
            *layers, inputs, outputs = frozen[name].shape
            key = jax.random.fold_in(jax.random.key(seed), number)
            a = jax.random.normal(key, (*layers, inputs, self.rank)) / math.sqrt(inputs)
            trained |= {f"{name}.a": a, f"{name}.b": jnp.zeros((*layers, self.rank, outputs))}
        return trained, frozen

    def merged(self, trained: Parameters, frozen: Parameters) -> Parameters:
        """The parameters of an ordinary model."""
        parameters = frozen | trained
        for name in frozen:
            if name.endswith(self.adapted):
                a, b = parameters.pop(f"{name}.a"), parameters.pop(f"{name}.b")
                parameters[name] = frozen[name] + jnp.matmul(a, b, precision="highest")
        return parameters
