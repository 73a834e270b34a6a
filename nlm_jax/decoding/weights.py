"""The weights, arranged so that a step reads each once and copies none.

A step does few FLOPs for each weight, so its time is that of reading them.
"""

from nlm_jax import unstacking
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
    stacks = rounded({**parameters}, precision)
    _kept_meanwhile = unstacking.views_of(stacks)
    return unstacking.arranged(stacks)
