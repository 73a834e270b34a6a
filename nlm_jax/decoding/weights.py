"""The weights, arranged so that a step reads each once and copies none.

A step does few FLOPs for each weight, so its time is that of reading them.
"""

import optax

from nlm_jax.config.architecture import Precision
from nlm_jax.parameters import Parameters, is_matrix
from nlm_jax.runtime import unstacking


def for_steps(parameters: Parameters, precision: Precision) -> Parameters:
    stacks = parameters
    if precision == "bfloat16":  # In float32, a matrix that is held in bfloat16 stays so.
        matrices = {name: array for name, array in parameters.items() if is_matrix(name)}
        stacks = parameters | optax.tree.cast(matrices, precision)
    _kept_meanwhile = unstacking.views_of(stacks)
    return unstacking.arranged(stacks)
