"""Where each token stands, and the vectors that tell a model so."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nlm_jax.ops.linear import embed


def segment_positions(segments: Int[Array, "*batch length"]) -> Int[Array, "*batch length"]:
    """Count from 0 in each segment: [1, 1, 1, 2, 2, 0] gives [0, 1, 2, 0, 1, 0]."""
    index = jnp.arange(segments.shape[-1])
    begins = segments != jnp.roll(segments, 1, axis=-1)
    start = jax.lax.cummax(jnp.where(begins, index, 0), axis=segments.ndim - 1)
    return jnp.where(segments != 0, index - start, 0)


def learned_positions(
    table: Float[Array, "positions width"], positions: Int[Array, "*batch"], *, offset: int = 0
) -> Float[Array, "*batch width"]:
    """PE(pos) is row pos + offset of a trained table."""
    return embed(table, positions + offset)


def sinusoidal_positions(
    positions: Int[Array, "*batch"], width: int, *, base: float = 10_000.0
) -> Float[Array, "*batch width"]:
    """PE(pos, 2i) = sin(pos / base^(2i/d)), and PE(pos, 2i + 1) is the cosine of that angle."""
    dimension = jnp.arange(width)
    # Always float32: bfloat16 cannot tell position 256 from 257.
    angles = positions[..., None].astype(jnp.float32) / base ** (dimension // 2 * 2 / width)
    return jnp.where(dimension % 2 == 0, jnp.sin(angles), jnp.cos(angles))
