"""Stacks of layers as tuples of views, since a CPU would copy a layer's slice for every call."""

from weakref import WeakValueDictionary

import jax
import numpy as np
from jaxtyping import Array

from nlm_jax.parameters import LowRank, Parameters


class Views:
    def __init__(self, stack: Array) -> None:
        (device,) = stack.devices()
        self.stack = stack  # so that no other array can take its id
        # Through NumPy, whose views share the stack's memory.
        self.layers = tuple(jax.device_put(x, device, may_alias=True) for x in np.asarray(stack))


_by_stack: WeakValueDictionary[int, Views] = WeakValueDictionary()


def views_of(parameters: Parameters) -> list[Views]:
    """`arranged` uses them for as long as they are kept. Only one CPU needs any."""

    def needs_views(name: str, array: Array) -> bool:
        if ".blocks." not in name or isinstance(array, LowRank):
            return False
        device, *others = array.devices()
        return device.platform == "cpu" and not others

    stacks = (array for name, array in parameters.items() if needs_views(name, array))
    return [_by_stack.get(id(s)) or _by_stack.setdefault(id(s), Views(s)) for s in stacks]


def arranged(parameters: Parameters) -> Parameters:
    found = {name: _by_stack.get(id(array)) for name, array in parameters.items()}
    return parameters | {name: views.layers for name, views in found.items() if views}
