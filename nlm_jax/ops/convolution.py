"""A convolution along a row."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nlm_jax.config.architecture import Precision
from nlm_jax.ops.linear import linear


def convolution(
    x: Float[Array, "*batch length inputs"],
    kernel: Float[Array, "size inputs outputs"],
    segments: Int[Array, "*batch length"] | None = None,
    *,
    dilation: int = 1,
    precision: Precision = "float32",
) -> Float[Array, "*batch length outputs"]:
    """Convolve along a row: `y_t = sum_j x_(t + dilation (j - size // 2)) W_j`.

    The input counts as 0 outside the segment of token `t`.
    """
    size = len(kernel)
    length = x.shape[-2]
    read = jnp.arange(length)[:, None] + dilation * (jnp.arange(size) - size // 2)
    inside = (read >= 0) & (read < length)
    read = read.clip(0, length - 1)
    if segments is not None:
        inside &= segments[..., read] == segments[..., None]
    taps = jnp.where(inside[..., None], x[..., read, :], 0).reshape(*x.shape[:-1], -1)
    return linear(taps, kernel.reshape(-1, kernel.shape[-1]), precision=precision)
