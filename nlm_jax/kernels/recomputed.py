"""An elementwise function whose terms are too wide to keep for the backward pass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nlm_jax.runtime.sharding import platform


def recomputed(f: Callable[..., Array], *inputs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Apply f in float32, and again in the backward pass. The result has the inputs' dtype."""

    def widened(*inputs: Array) -> Array:
        return f(*(x.astype(jnp.float32) for x in inputs)).astype(inputs[0].dtype)

    # Where the layers are unrolled, the compiler would merge the two passes' terms again.
    return jax.checkpoint(widened, prevent_cse=platform() == "gpu")(*inputs)
