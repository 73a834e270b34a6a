"""A module as its structure and a flat dict of arrays, which is what `jax.jit` and files take."""

import math
from typing import Any, TypeVar

import jax
from flax import nnx, traverse_util

from nlm_jax.errors import NlmError

Parameters = dict[str, Any]  # by dotted path, such as "head.output.kernel"
Axes = tuple[str | None, ...]  # of an array, by the names that sharding.RULES knows
ModuleType = TypeVar("ModuleType", bound=nnx.Module)


def check_all_are_parameters(module: nnx.Module) -> None:
    """All of a module's state is trained and stored by its name, and a user's may not suit that."""
    for path, state in nnx.to_flat_state(nnx.state(module)):
        if not isinstance(state, nnx.Param) or not all(isinstance(key, str) for key in path):
            raise NlmError(
                f"{'.'.join(map(str, path))} is not an nnx.Param that has a name.\n"
                "Hold layers in attributes, not lists. Compute constants where they are used, "
                "and use ops.dropout with the key that is passed in."
            )


def split_parameters(module: ModuleType) -> tuple[nnx.GraphDef[ModuleType], Parameters]:
    graph, state = nnx.split(module)
    return graph, traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


def join_parameters(graph: nnx.GraphDef[ModuleType], parameters: Parameters) -> ModuleType:
    return nnx.merge(graph, traverse_util.unflatten_dict(parameters, sep="."))


def of_layer(layers: Any, index: Any) -> Any:
    """From parameters that are each a stack of all the layers, or a tuple of them."""
    return jax.tree.map(lambda p: p[index], layers, is_leaf=lambda p: isinstance(p, tuple))


def parameter_axes(module: nnx.Module) -> dict[str, Axes]:
    """A name, or None, for each axis of each parameter. A stack's first axis has none."""
    found = {}
    for path, parameter in nnx.to_flat_state(nnx.state(module)):
        named = parameter.get_metadata().get("axes", ())
        unnamed = len(parameter.get_value().shape) - len(named)
        found[".".join(map(str, path))] = (None,) * unnamed + named
    return found


def count_parameters(module: nnx.Module) -> int:
    """Of a real module, or of the outline that `nnx.eval_shape` gives."""
    return sum(math.prod(array.shape) for array in split_parameters(module)[1].values())
