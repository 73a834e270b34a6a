"""Learning rates that differ by layer or by group of parameters, and layers that stay frozen."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from nlm_jax.errors import NlmError, listing
from nlm_jax.layers import Embeddings
from nlm_jax.layers.stack import stacks_by_path
from nlm_jax.parameters import Parameters, dotted
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.partition import Partition

Factor = Float[np.ndarray, "*layers"]  # one number, or one for each layer of a stack


@dataclass(frozen=True)
class Rates:
    """The factor on each parameter's updates, where it is not 1.

    A stack's layers are one array, which a filter could only freeze whole. So the factors apply
    within the arrays, after the optimizer, and serve any optimizer.
    """

    factors: dict[str, Factor]

    @classmethod
    def of(cls, parts: Partition, config: TrainerConfig) -> Self:
        """Multiply the factors of a parameter's depth and of each group that it is in."""
        factors: dict[str, Factor] = {}
        for name, factor in (*_by_depth(parts, config), *_by_group(parts, config)):
            factors[name] = factors.get(name, 1) * factor
        if not any(np.any(factors.get(name, 1)) for name in parts.trained):
            raise NlmError(
                "Every parameter has a learning rate of 0.\n"
                "Lower train.freeze_layers, or raise one of optim.lr_factors."
            )
        return cls({name: each for name, each in factors.items() if (each != 1).any()})

    def scaled(self, updates: Parameters) -> Parameters:
        """Scale the updates, and with them their weight decay."""
        return updates | {name: updates[name] * self._of(name, updates) for name in self.factors}

    def holding_still(self, trained: Parameters) -> Parameters:
        """Give no gradient to what has a factor of 0, so that it takes no part in clipping."""
        return trained | {
            name: _held(trained[name], self._of(name, trained) == 0)
            for name, factor in self.factors.items()
            if not factor.all()
        }

    def _of(self, name: str, arrays: Parameters) -> Float[np.ndarray, "..."]:
        """Return a factor with as many axes as its parameter."""
        factor = self.factors[name].astype(np.float32)
        return factor.reshape(factor.shape + (1,) * (arrays[name].ndim - factor.ndim))


def _held(array: jax.Array, is_frozen: np.ndarray) -> jax.Array:
    """Stop the gradient of whole layers, whose backward pass the compiler can then leave out."""
    if is_frozen.all():
        return jax.lax.stop_gradient(array)
    frozen = int(is_frozen.sum())  # Those are the lowest.
    return jnp.concatenate([jax.lax.stop_gradient(array[:frozen]), array[frozen:]])


def _by_group(parts: Partition, config: TrainerConfig) -> Iterator[tuple[str, Factor]]:
    for pattern, factor in (config.optim.lr_factors or {}).items():
        if not (names := [name for name in parts.trained if re.search(pattern, name)]):
            raise NlmError(
                f"optim.lr_factors has {pattern!r}, which matches no parameter that is trained.\n"
                f"Their names are {listing(parts.trained, 40)}."
            )
        yield from ((name, np.array(factor)) for name in names)


def _by_depth(parts: Partition, config: TrainerConfig) -> Iterator[tuple[str, Factor]]:
    """Decay the rate by one step for each block below the head, as Clark et al. (2020) do."""
    decay, frozen = config.optim.layer_decay, config.freeze_layers
    if decay == 1 and not frozen:
        return
    module = parts.outline()
    stacks = stacks_by_path(module).items()
    depths = {f"{path}.".lstrip("."): stack.config.layers for path, stack in stacks}
    if not depths:
        raise NlmError(
            "train.freeze_layers and optim.layer_decay are for a Transformer's stack of blocks, "
            "and this model has none.\nName its layers in optim.lr_factors instead."
        )
    if frozen > (deepest := max(depths.values())):
        raise NlmError(
            f"train.freeze_layers is {frozen}, but the model has {deepest} layers.\nLower it."
        )
    lowest = np.array(0.0 if frozen else decay ** (deepest + 1))
    below = (path for path, each in nnx.iter_modules(module) if isinstance(each, Embeddings))
    factors = {dotted((*path, "")): lowest for path in below}
    for prefix, layers in depths.items():
        index = np.arange(layers)
        factors[f"{prefix}blocks."] = np.where(index < frozen, 0.0, decay ** (layers - index))
        factors[f"{prefix}distance"] = lowest  # Every layer reads the relative positions.
    for name in parts.trained:
        yield from ((name, each) for prefix, each in factors.items() if name.startswith(prefix))
