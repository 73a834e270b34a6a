"""A module's arrays, sharded and divided into the trained, the frozen and the buffers."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.filterlib import Filter, to_predicate
from jax.sharding import Mesh

from nlm_jax.config.run import TrainConfig
from nlm_jax.errors import NlmError
from nlm_jax.layers import Attention, Block, Embeddings, Stack
from nlm_jax.layers.embeddings import Logits
from nlm_jax.layers.kernel_choice import stacks_of_any
from nlm_jax.parameters import (
    Graph,
    LowRank,
    Parameters,
    buffer_names,
    checksum,
    dotted,
    in_float32,
    join_parameters,
    split_parameters,
)
from nlm_jax.runtime.sharding import replicated, shardings_of_any
from nlm_jax.training.interface import Optimizer

MATRICES = {name: f"attention.{name}.kernel" for name in ("query", "key", "value", "output")}
MATRICES |= {name: f"feed_forward.{name}.kernel" for name in ("gate", "up", "down")}
FROZEN_BY_LORA = (Stack, Block, Attention, Embeddings, Logits)


@dataclass(frozen=True)
class Partition:
    """With LoRA (Hu et al. 2021), a frozen W is used as W + scale A B, and A and B are trained."""

    graph: Graph
    trained: Parameters
    frozen: Parameters
    buffers: Parameters  # the module's other state, such as batch statistics
    lora_scale: float = 1

    @classmethod
    def of(
        cls, module: nnx.Module, trainable: Filter, unfrozen: Filter, config: TrainConfig
    ) -> Self:
        """Divide a module whose arrays may be abstract. B is zero, so it starts as it was."""
        graph, arrays = split_parameters(module)
        buffers = {name: arrays.pop(name) for name in buffer_names(module)}
        chosen = _names(module, trainable)
        if not chosen:
            raise NlmError(
                f"{type(module).__name__} has nothing to train.\n"
                "Give an nnx.Module with an nnx.Param that `trainable` selects."
            )
        _check_sharing(module, trainable)
        factors: Parameters = {}
        if rank := config.lora_rank:
            layers = (p for p, m in nnx.iter_modules(module) if isinstance(m, FROZEN_BY_LORA))
            body = tuple(dotted((*path, "")) for path in layers)
            base = {name for name in chosen if name.startswith(body)} - _names(module, unfrozen)
            factors = _factors({name: arrays[name] for name in base}, rank, config)
            chosen -= base
        trained = {name: array for name, array in arrays.items() if name in chosen}
        frozen = {name: array for name, array in arrays.items() if name not in chosen}
        scale = config.lora_alpha / rank if rank and config.lora_alpha else 1
        return cls(graph, trained | factors, frozen, buffers, scale)

    def module(self, weights: Parameters | None = None) -> Any:
        """Join the frozen arrays with these trained ones and buffers, or with the initial ones.

        An adapted matrix stays as its three terms. Their sum would be a float32 copy of W, and
        would have a gradient as large.
        """
        arrays = self.frozen | (self.trained | self.buffers if weights is None else weights)
        adapted = {
            name: LowRank(arrays[name], arrays[f"{name}.a"], self.lora_scale * arrays[f"{name}.b"])
            for name in self.frozen
            if f"{name}.a" in arrays
        }
        return join_parameters(self.graph, arrays | adapted)

    def outline(self) -> Any:
        """Join the module without its adapters, which works even if the arrays are abstract."""
        return join_parameters(self.graph, self.frozen | self.trained | self.buffers)

    def widened(self) -> Self:
        """Widen the trained matrices that `load` held in bfloat16, which would round steps away."""
        if not any(stack.matrix_dtype == "bfloat16" for stack in stacks_of_any(self.module())):
            return self
        return replace(self, trained=in_float32(self.trained))

    @property
    def vocabulary(self) -> int | None:
        """The rows of the largest table of token embeddings, if the module has one."""
        arrays = (self.trained | self.frozen).items()
        return max((len(a) for n, a in arrays if n.endswith(("tokens", "embedding"))), default=None)

    def digest_of_shapes(self, optimizer: Optimizer) -> str:
        """Digest the shapes and dtypes of the module's arrays and of the optimizer's."""
        state = jax.tree.leaves(jax.eval_shape(optimizer.init, self.trained))
        named = [*sorted((self.trained | self.frozen | self.buffers).items()), *enumerate(state)]
        shapes = [(name, array.shape, str(array.dtype)) for name, array in named]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()

    def digest_of_frozen(self) -> str | None:
        """Digest the frozen values, which a resumed run must be given again."""
        return str(checksum(self.frozen)) if self.frozen else None


def partitioned(
    module: nnx.Module | Callable[[], nnx.Module],
    mesh: Mesh,
    trainable: Filter,
    unfrozen: Filter,
    config: TrainConfig,
    donate: bool,
) -> Partition:
    """Shard a module, or create it in its shards, and divide its arrays."""
    if callable(module) and not isinstance(module, nnx.Module):
        module, donate = _created(module, mesh), True
    if not isinstance(module, nnx.Module):
        raise NlmError(f"{type(module).__name__} has nothing to train.\nGive an nnx.Module.")
    graph, arrays = split_parameters(module)
    for name, sharding in shardings_of_any(module, mesh).items():
        is_placed = getattr(getattr(arrays[name], "sharding", None), "mesh", None) == mesh
        if isinstance(arrays[name], LowRank):  # An earlier run's update is now part of the base.
            arrays[name] = arrays[name].__jax_array__()
        if not (donate and is_placed):
            arrays[name] = jax.device_put(arrays[name], sharding)
    parts = Partition.of(join_parameters(graph, arrays), trainable, unfrozen, config)
    factors = {name: array for name, array in parts.trained.items() if name not in arrays}
    parts = replace(parts, trained=parts.trained | jax.device_put(factors, replicated(mesh)))
    # A step uses up the trained arrays, which may be the caller's or the same as frozen ones.
    return parts if donate else replace(parts, trained=jax.tree.map(jnp.copy, parts.trained))


def _created(build: Callable[[], nnx.Module], mesh: Mesh) -> Any:
    """Draw each new array in its shards, and copy any that the function had already."""
    graph: Any = None
    existing: Parameters = {}

    def new_arrays() -> Parameters:
        nonlocal graph
        if not isinstance(module := build(), nnx.Module):
            raise NlmError(f"The function builds a {type(module).__name__}.\nReturn an nnx.Module.")
        graph, arrays = split_parameters(module)
        new = {name: a for name, a in arrays.items() if isinstance(a, jax.core.Tracer)}
        existing.update({name: a for name, a in arrays.items() if name not in new})
        shardings = shardings_of_any(module, mesh)
        return {n: jax.lax.with_sharding_constraint(a, shardings[n]) for n, a in new.items()}

    drawn = jax.jit(new_arrays)()
    module = join_parameters(graph, drawn | jax.tree.map(jnp.copy, existing))
    placed = jax.device_put(split_parameters(module)[1], shardings_of_any(module, mesh))
    return join_parameters(graph, placed)


def check_lora(config: TrainConfig) -> None:
    if (config.lora_alpha or config.lora_targets) and not config.lora_rank:
        raise NlmError("LoRA needs a rank.\nSet train.lora_rank, as to 8.")


def _names(module: nnx.Module, wanted: Filter) -> set[str]:
    state = nnx.state(module, nnx.All(nnx.Param, wanted))
    return {dotted(path) for path, _ in nnx.to_flat_state(state)}


def _check_sharing(module: nnx.Module, trainable: Filter) -> None:
    """Refuse a part that is shared across the filter, as a policy that is its own reference is."""
    selects = to_predicate(trainable)
    for first, *others in nnx.find_duplicates(module):
        for path, variable in nnx.to_flat_state(nnx.state(module, nnx.Param)):
            if path[: len(first)] != first:
                continue
            aliases = [(*other, *path[len(first) :]) for other in others]
            for alias in (a for a in aliases if selects(a, variable) != selects(path, variable)):
                raise NlmError(
                    f"{dotted(path)} and {dotted(alias)} are one parameter, but only one of them "
                    "is trainable.\nGive the frozen part its own copy, with nnx.clone."
                )


def _factors(base: Parameters, rank: int, config: TrainConfig) -> Parameters:
    """Draw A, and a zero B, for each matrix that is to be adapted."""
    targets = config.lora_targets or ("query", "value")  # The paper adapts these.
    endings = tuple(MATRICES[name] for name in (MATRICES if "all" in targets else targets))
    # A stack of experts has a fourth axis, and stays as it is.
    adapted = sorted(name for name, p in base.items() if name.endswith(endings) and p.ndim < 4)
    if not adapted:
        raise NlmError(
            "The model has none of the matrices in train.lora_targets.\nChoose others, or all."
        )

    def draw() -> Parameters:
        factors = {}
        for number, name in enumerate(adapted):
            *layers, inputs, outputs = base[name].shape
            key = jax.random.fold_in(jax.random.key(config.seed), number)
            factors[f"{name}.a"] = jax.random.normal(key, (*layers, inputs, rank))
            factors[f"{name}.a"] /= math.sqrt(inputs)
            factors[f"{name}.b"] = jnp.zeros((*layers, rank, outputs))
        return factors

    return jax.eval_shape(draw) if isinstance(base[adapted[0]], jax.ShapeDtypeStruct) else draw()
