"""The original Transformer as a Marian model, which differs only in the order of its sinusoids.

The paper alternates sines and cosines, and Marian has all the sines first. No dimension of the
residual stream is special to any layer, so reordering them in every parameter changes no logit.
"""

import numpy as np

from nlm_jax.ops.positions import in_halves
from nlm_jax.parameters import Parameters


def with_sines_first(parameters: Parameters) -> Parameters:
    def reordered(name: str, array: np.ndarray) -> np.ndarray:
        layer, _, leaf = name.rpartition(".")
        if layer.endswith(("query", "key", "value", "up")):  # These read the stream.
            return array.take(in_halves(array.shape[-2]), -2) if leaf == "kernel" else array
        return array.take(in_halves(array.shape[-1]), -1)

    return {name: reordered(name, np.asarray(array)) for name, array in parameters.items()}
