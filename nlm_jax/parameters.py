"""A module as its structure and a flat dict of arrays, which is what `jax.jit` and files take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, UInt32

from nlm_jax.errors import NlmError

Parameters = dict[str, Any]  # by dotted path, such as "head.output.kernel"
Axes = tuple[str | None, ...]  # of an array, by the names that sharding.RULES knows
AttributePath = tuple[Any, ...]  # of names and indices
ModuleType = TypeVar("ModuleType", bound=nnx.Module)


@dataclass(frozen=True)
class Graph(Generic[ModuleType]):
    """A module without its arrays. It keeps their paths, in which a list's index is a number."""

    definition: nnx.GraphDef[ModuleType]
    paths: tuple[AttributePath, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Keep the hash, since `jax.jit` asks in every call and the definition is large."""
        return hash((self.definition, self.paths))


class AuxiliaryLoss(nnx.Intermediate):
    """The variable type for a layer's own loss, such as a load-balancing loss.

    A module records a value with `self.sow(AuxiliaryLoss, name, value)`, and the trainer adds it to
    the mean loss.
    """


def with_sown(call: Any, *arguments: Any, **options: Any) -> tuple[Array, dict[str, Any]]:
    """Call a module or its method, and give the result with the variables that were sown."""
    kinds: Any = (*nnx.Intermediate.__subclasses__(), nnx.Intermediate)
    result, *states = nnx.capture(call, *kinds)(*arguments, **options)
    sown = (item for state in states for item in nnx.to_flat_state(state))
    return result, {"_".join(map(str, path)): variable for path, variable in sown}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """The matrix `W + A B` of LoRA, as its terms. `ops.linear` takes it without adding them up."""

    base: Float[Array, "*layers inputs outputs"]
    a: Float[Array, "*layers inputs rank"]
    b: Float[Array, "*layers rank outputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the whole matrix."""
        return self.base.shape

    @property
    def ndim(self) -> int:
        """Return the number of axes of the whole matrix."""
        return len(self.shape)

    def __getitem__(self, index: Any) -> Any:
        """Add up only the layer that is asked for. A layer reads a parameter as `kernel[...]`."""
        if index is ...:
            return self
        first, *rest = index if isinstance(index, tuple) else (index,)
        if self.ndim == 2 or first is ...:
            return self.__jax_array__()[index]
        layers = LowRank(self.base[first], self.a[first], self.b[first]).__jax_array__()
        return layers[(slice(None),) * (layers.ndim - self.ndim + 1) + tuple(rest)]

    def __jax_array__(self) -> Float[Array, "*layers inputs outputs"]:
        return self.base + jnp.matmul(self.a, self.b, precision="highest")

    def __array__(self, *_: Any, **__: Any) -> Float[np.ndarray, "layers inputs outputs"]:
        """Add up a layer at a time, so that no device holds the whole sum."""
        return np.stack([np.asarray(self[layer]) for layer in range(self.shape[0])])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerViews:
    """A stacked parameter, with each of its layers as an array that shares its memory."""

    stack: Float[Array, "layers ..."]
    layers: tuple[Float[Array, "..."], ...]

    def __getitem__(self, index: Any) -> Array:
        return self.layers[index] if isinstance(index, int) else self.stack[index]


def dotted(path: AttributePath) -> str:
    """Return a path as a name, such as "head.output.kernel"."""
    return ".".join(map(str, path))


def split_parameters(module: ModuleType) -> tuple[Graph[ModuleType], Parameters]:
    """Split a module into its structure and its arrays, without anything that was sown."""
    definition, state = nnx.split(module)
    if any(isinstance(variable, nnx.Intermediate) for _, variable in nnx.to_flat_state(state)):
        module = nnx.clone(module)
        nnx.pop(module, nnx.Intermediate)
        definition, state = nnx.split(module)
    arrays = traverse_util.flatten_dict(nnx.to_pure_dict(state))
    return Graph(definition, tuple(arrays)), {dotted(path): arrays[path] for path in arrays}


def join_parameters(graph: Graph[ModuleType], parameters: Parameters) -> ModuleType:
    """Build a module from its structure and its arrays."""
    arrays = {path: parameters[dotted(path)] for path in graph.paths}
    return nnx.merge(graph.definition, traverse_util.unflatten_dict(arrays))


def in_float32(parameters: Parameters) -> Parameters:
    """Widen a loaded model's matrices, since bfloat16 would round away the steps of training."""
    return {n: a.astype(jnp.float32) if is_matrix(n) else a for n, a in parameters.items()}


def buffer_names(module: nnx.Module) -> list[str]:
    """Name the state that is not trained, such as batch statistics and random streams."""
    state = nnx.to_flat_state(nnx.state(module))
    return [
        dotted(path)
        for path, variable in state
        if not isinstance(variable, (nnx.Param, nnx.Intermediate))
    ]


def check_all_are_parameters(module: nnx.Module) -> None:
    """Refuse a module that has state other than parameters, which a model folder cannot store."""
    if others := buffer_names(module):
        raise NlmError(
            f"{others[0]} is not an nnx.Param.\nCompute constants where they are used, "
            "and use ops.dropout with the key that is passed in."
        )


def of_layer(layers: Any, index: Any) -> Any:
    """Take one layer of parameters that are each a stack of all the layers, or views of one."""
    return jax.tree.map(lambda p: p[index], layers, is_leaf=is_unstacked)


def is_matrix(name: str) -> bool:
    """Say whether a parameter is an operand of matmuls, which round it to their precision."""
    return name.endswith(("kernel", "tokens"))


def is_unstacked(parameter: Any) -> bool:
    """Say whether a parameter has an array for each layer."""
    return isinstance(parameter, LayerViews)


def parameter_axes(module: nnx.Module) -> dict[str, Axes]:
    """Return a name or `None` for each axis of each parameter. A stack's first axis has none."""
    found = {}
    for path, parameter in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        metadata = parameter.get_metadata()  # Flax's own annotations have the other two names.
        stated = (metadata.get(key) for key in ("axes", "out_sharding", "sharding_names"))
        named = tuple(next((names for names in stated if isinstance(names, Sequence | P)), ()))
        unnamed = len(parameter.get_value().shape) - len(named)
        found[dotted(path)] = (None,) * unnamed + named
    return found


def count_parameters(module: nnx.Module) -> int:
    """Count the parameters of a real module, or of an abstract one from `nnx.eval_shape`."""
    return sum(math.prod(array.shape) for array in split_parameters(module)[1].values())


def checksum(arrays: Parameters) -> int:
    """Sum the arrays' bits as 32-bit words, which gives the same number on any mesh."""
    # Each sum is read before the next begins, or hosts might wait for each other.
    return sum(map(_sum_of_words, jax.tree.leaves(arrays))) % 2**32


def is_on_one_cpu(array: Any) -> bool:
    """Say whether NumPy can look into an array of JAX without a copy."""
    if not isinstance(array, jax.Array):
        return False
    device, *others = array.devices()
    return device.platform == "cpu" and not others


def _sum_of_words(array: Array) -> int:
    words = f"uint{8 * min(array.itemsize, 4)}"
    if is_on_one_cpu(array):  # JAX would compile a program for each shape.
        return int(np.asarray(array).reshape(-1).view(words).sum(dtype=np.uint32))
    return int(_sum_on_devices(array, words))


@jax.jit(static_argnums=1)
def _sum_on_devices(array: Array, words: str) -> UInt32[Array, ""]:
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    return jax.lax.bitcast_convert_type(array, words).sum(dtype=jnp.uint32)
