"""A convolutional layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops


class Convolution(nnx.Module):
    """A one-dimensional convolution over `size` tokens, `dilation` apart, followed by a ReLU."""

    def __init__(self, width: int, size: int = 3, *, dilation: int = 1, rngs: nnx.Rngs) -> None:
        self.dilation = dilation
        deviation = (2 / (size * width)) ** 0.5
        self.kernel = nnx.Param(deviation * jax.random.normal(rngs.params(), (size, width, width)))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(
        self,
        x: Float[Array, "*batch length width"],
        segments: Int[Array, "*batch length"] | None = None,
    ) -> Float[Array, "*batch length width"]:
        """Return a new vector for each token, computed from its neighbours in the same segment."""
        y = ops.convolution(x, self.kernel[...], segments, dilation=self.dilation)
        return jax.nn.relu(y + self.bias[...])
