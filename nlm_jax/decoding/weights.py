"""The weights, arranged so that a step reads each once and copies none.

A step does few FLOPs for each weight, so its time is that of reading them.
"""

from nlm_jax import unstacking
from nlm_jax.config.architecture import Precision
from nlm_jax.parameters import Parameters, is_matrix


def for_steps(parameters: Parameters, precision: Precision) -> Parameters:
    stacks = {n: a.astype(precision) if is_matrix(n) else a for n, a in parameters.items()}
    _kept_meanwhile = unstacking.views_of(stacks)
    return unstacking.arranged(stacks)
