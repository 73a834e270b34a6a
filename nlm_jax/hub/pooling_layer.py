"""Mean pooling, stored as one more block, since Transformers' heads read only the first token.

With zero queries and keys, attention is uniform, and so takes the mean of its values. With a
zero feed-forward network, the block then computes `models.classifier.mean_pooled` exactly.
"""

import numpy as np

from nlm_jax.models.classifier import MEAN_WEIGHT
from nlm_jax.parameters import Parameters

KEY = "nlm_pooling_layer"  # in config.json, where the last block is such a one


def pooling_weights(parameter: str, shape: tuple[int, ...]) -> np.ndarray:
    """One parameter of that block."""
    if parameter.endswith("attention.value.kernel"):
        return MEAN_WEIGHT * np.eye(*shape, dtype=np.float32)
    if parameter.endswith("attention.output.kernel"):
        return np.eye(*shape, dtype=np.float32)
    return np.full(shape, parameter.endswith("scale"), np.float32)


def with_pooling_layer(parameters: Parameters) -> Parameters:
    return parameters | {
        name: np.concatenate([stack, pooling_weights(name, stack.shape[1:])[None]])
        for name, stack in parameters.items()
        if ".blocks." in name
    }
