"""The weights, arranged so that a step reads each once and copies none.

A step does little arithmetic for each weight, so its time is that of reading them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nlm_jax.config.architecture import Precision
from nlm_jax.parameters import Parameters


def for_steps(parameters: Parameters, precision: Precision) -> Parameters:
    """On one CPU, each stack becomes a tuple of its layers. Elsewhere the compiler slices them."""

    def arranged(name: str, array: jax.Array) -> Any:
        (device, *others), is_matrix = array.devices(), name.endswith(("kernel", "tokens"))
        if device.platform != "cpu" or others:
            return array
        parts = [array]
        if ".blocks." in name:  # through NumPy, whose views share the stack's memory
            parts = [jax.device_put(layer, device, may_alias=True) for layer in np.asarray(array)]
        if is_matrix and precision == "bfloat16":
            parts = [part.astype(jnp.bfloat16) for part in parts]
        return tuple(parts) if ".blocks." in name else parts[0]

    return {name: arranged(name, array) for name, array in parameters.items()}
