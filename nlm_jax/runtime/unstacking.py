"""Views of the layers of each stack, since a CPU would copy a slice for every call."""

import operator
import re
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from nlm_jax.parameters import (
    LayerViews,
    Parameters,
    is_on_one_cpu,
    join_parameters,
    split_parameters,
)

IN_A_STACK = re.compile(r"(^|\.)(stack|encoder|decoder)\.blocks\.\D")
_KEPT: dict[int, dict[Any, Any]] = {}  # The key is an id, since some modules have no hash.


class Prepared(NamedTuple):
    """A copy of one of the library's models for inference, and what it was made from."""

    module: Any
    arrays: list[Array]
    structure: Any


def prepare(module: nnx.Module, earlier: Prepared | None = None) -> Prepared:
    """Return a copy of a module with its stacks as views, to predict, score or generate with.

    Making the views takes a while, so `earlier` is returned if the module has not changed since.
    """
    arrays, structure = jax.tree.flatten(module)
    has_same_arrays = earlier and all(map(operator.is_, arrays, earlier.arrays))
    if earlier and has_same_arrays and structure == earlier.structure:
        return earlier
    graph, parameters = split_parameters(module)
    copy = join_parameters(graph, unstacked(parameters))
    for _, part in nnx.iter_modules(copy):
        _KEPT[id(part)] = {}
        weakref.finalize(part, _KEPT.pop, id(part), None)
    return Prepared(copy, arrays, structure)


def kept_for(module: nnx.Module) -> dict[Any, Any]:
    """Return a dict for what is worked out from a module.

    Nothing changes a copy from `prepare`, so its dict lasts as long as it does. Any other module
    gets an empty one each time.
    """
    return _KEPT.get(id(module), {})


def unstacked(parameters: Parameters) -> Parameters:
    """Replace each stack that is on one CPU by the views of its layers."""
    return {
        name: _views(array) if IN_A_STACK.search(name) and is_on_one_cpu(array) else array
        for name, array in parameters.items()
    }


def stacked(parameters: Parameters) -> Parameters:
    """Replace any views by the stacks that they look into."""
    return {
        name: array.stack if isinstance(array, LayerViews) else array
        for name, array in parameters.items()
    }


def _views(stack: Array) -> LayerViews:
    (device,) = stack.devices()
    # NumPy's views share the stack's memory, where JAX's slices would be copies.
    layers = tuple(jax.device_put(x, device, may_alias=True) for x in np.asarray(stack))
    return LayerViews(stack, layers)
