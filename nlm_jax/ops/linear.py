"""Linear maps: matrix products, the look-up that stands for one with one-hot rows, convolution."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int

from nlm_jax.config.architecture import Precision
from nlm_jax.errors import NlmError
from nlm_jax.kernels.bfloat16 import add_bias, bfloat16_matmul
from nlm_jax.parameters import LowRank


def linear(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"] | LowRank,
    bias: Float[Array, " outputs"] | None = None,
    *,
    precision: Precision = "float32",
) -> Float[Array, "*batch outputs"]:
    """Return `y = x W + b`, in the given `precision`."""
    if isinstance(kernel, LowRank):  # LoRA (Hu et al. 2021): y = x W + (x A) B + b
        update = linear(linear(x, kernel.a, precision=precision), kernel.b, precision=precision)
        return linear(x, kernel.base, bias, precision=precision) + update
    y = matmul(x.reshape(-1, x.shape[-1]), kernel, precision, precision)
    if bias is not None:
        y = add_bias(y, bias) if precision == "bfloat16" else y + bias
    return y.reshape(*x.shape[:-1], -1)


def embed(
    table: Float[Array, "entries width"], ids: Int[Array, "*batch"]
) -> Float[Array, "*batch width"]:
    """Return the table's row for each id. An id out of range is an error, or NaN under `jit`."""
    if not isinstance(ids, jax.core.Tracer):
        known = np.asarray(ids)
        outside = known[(known < 0) | (known >= len(table))]
        if outside.size:
            raise NlmError(f"Index {outside[0]} is outside a table of {len(table)} embeddings.")
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)


def matmul(
    a: Float[Array, "*batch rows inner"],
    b: Float[Array, "*batch inner columns"],
    precision: Precision,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*batch rows columns"]:
    """Multiply operands that are rounded to `precision`. Sum in float32, and store in `dtype`."""
    if precision == "bfloat16":
        return bfloat16_matmul(a, b, dtype)
    # By default a GPU or TPU would round float32 operands to fewer bits.
    return jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)


def unembed(
    x: Float[Array, "*batch width"],
    table: Float[Array, "entries width"],
    precision: Precision,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*batch entries"]:
    """Return `x E^T`, which is a score for each row of the table `E`."""
    rows = x.reshape(-1, x.shape[-1])
    if precision == "bfloat16":
        scores = bfloat16_matmul(rows, table, dtype, transposed=(False, True))
    else:
        scores = matmul(rows, table.T, precision)
    return scores.reshape(*x.shape[:-1], -1)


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
