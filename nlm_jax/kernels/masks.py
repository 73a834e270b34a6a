"""Which keys each query may see. True is visible, and masks combine with `&`.

`nlm_jax.ops` exports the functions. A kernel follows a `MaskSpec` without building the whole mask.
"""

from typing import NamedTuple

import jax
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
    if window is None:
        return behind >= 0 if causal else jnp.ones(behind.shape, bool)
    near = jnp.abs(behind) < window
    return near & (behind >= 0) if causal else near


class MaskSpec(NamedTuple):
    """An attention mask as its rule, `segment_mask(...) & distance_mask(...)`.

    Distances are between the tokens' indices, which are 0, 1, 2, ... unless they are given.
    """

    query_segments: Int[Array, "*batch query"]
    key_segments: Int[Array, "*batch key"]
    causal: bool = False
    window: int | None = None
    query_indices: Int[Array, "*#batch query"] | None = None
    key_indices: Int[Array, "*#batch key"] | None = None

    @property
    def is_whole_row(self) -> bool:
        """Say whether the indices are those of a whole row, as the kernels need."""
        return self.query_indices is None and self.key_indices is None

    def dense(self) -> Bool[Array, "*batch query key"]:
        """Return the whole mask, with an entry for each pair of a query and a key."""
        visible = segment_mask(self.query_segments, self.key_segments)
        if not (self.causal or self.window):
            return visible
        queries = _indices(self.query_indices, self.query_segments)
        keys = _indices(self.key_indices, self.key_segments)
        near = distance_mask(queries, keys, causal=self.causal, window=self.window or None)
        return visible & near


def _indices(given: Array | None, segments: Array) -> Int[Array, "*#batch length"]:
    return jax.lax.iota(jnp.int32, segments.shape[-1]) if given is None else given
