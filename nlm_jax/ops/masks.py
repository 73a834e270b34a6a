"""Which keys each query may see. True is visible; masks combine with `&`."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def segment_mask(
    query_segments: Int[Array, "*batch query"], key_segments: Int[Array, "*batch key"]
) -> Bool[Array, "*batch query key"]:
    """Return a mask in which each token sees only its own segment. Segment 0 is padding.

    With segments of 1 and 0, this is the padding mask. Higher numbers let several texts share a
    row.
    """
    queries, keys = query_segments[..., :, None], key_segments[..., None, :]
    return (queries == keys) & (keys != 0)


def causal_mask(length: int) -> Bool[Array, "length length"]:
    """Return a mask in which each token sees itself and the tokens before it."""
    return jnp.tri(length, dtype=bool)


def distance_mask(
    query_positions: Int[Array, "*batch query"],
    key_positions: Int[Array, "*batch key"],
    *,
    causal: bool = False,
    window: int | None = None,
) -> Bool[Array, "*batch query key"]:
    """Return a mask in which each token sees those fewer than `window` positions away.

    With `causal`, a token also sees none of the tokens after it.
    """
    behind = query_positions[..., :, None] - key_positions[..., None, :]
    near = jnp.full(behind.shape, True) if window is None else jnp.abs(behind) < window
    return near & (behind >= 0) if causal else near
