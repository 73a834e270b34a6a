"""A module as its structure and a flat dict of arrays, which is what `jax.jit` and files take."""

import math
from typing import Any, TypeVar

from flax import nnx, traverse_util

Parameters = dict[str, Any]  # by dotted path, such as "head.output.kernel"
ModuleType = TypeVar("ModuleType", bound=nnx.Module)


def split_parameters(module: ModuleType) -> tuple[nnx.GraphDef[ModuleType], Parameters]:
    graph, state = nnx.split(module)
    return graph, traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


def join_parameters(graph: nnx.GraphDef[ModuleType], parameters: Parameters) -> ModuleType:
    return nnx.merge(graph, traverse_util.unflatten_dict(parameters, sep="."))


def count_parameters(module: nnx.Module) -> int:
    """Of a real module, or of the outline that `nnx.eval_shape` gives."""
    return sum(math.prod(array.shape) for array in split_parameters(module)[1].values())
