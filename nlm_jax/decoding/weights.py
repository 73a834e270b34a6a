"""The weights, arranged so that a step reads each once and copies none.

A step does few FLOPs for each weight, so its time is that of reading them.
"""

from typing import Any

import jax
import numpy as np

from nlm_jax.config.architecture import Precision
from nlm_jax.parameters import Parameters


def rounded(parameters: Parameters, precision: Precision) -> Parameters:
    """With the matrices as the products take them. It empties `parameters`, to free each early."""
    kept = {}
    for name in list(parameters):
        array = parameters.pop(name)
        kept[name] = array.astype(precision) if name.endswith(("kernel", "tokens")) else array
    return kept


def for_steps(parameters: Parameters, precision: Precision) -> Parameters:
    """On one CPU, each stack becomes a tuple of its layers. Elsewhere the compiler slices them."""

    def arranged(name: str, array: jax.Array) -> Any:
        device, *others = array.devices()
        if ".blocks." not in name or device.platform != "cpu" or others:
            return array
        # Through NumPy, whose views share the stack's memory.
        return tuple(jax.device_put(layer, device, may_alias=True) for layer in np.asarray(array))

    return {name: arranged(name, a) for name, a in rounded({**parameters}, precision).items()}
