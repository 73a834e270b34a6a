"""An attention mask as its rule, which a kernel can follow without building the whole mask."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

# The plain op: it takes queries, keys, values, a dense mask and dropout's `key`.
Attend = Callable[..., Array]


class MaskSpec(NamedTuple):
    """It stands for `ops.segment_mask` & `ops.distance_mask`. Distances are in indices."""

    query_segments: Int[Array, "*batch query"]
    key_segments: Int[Array, "*batch key"]
    causal: bool = False
    window: int | None = None
    query_indices: Int[Array, "*#batch query"] | None = None  # where they are not 0, 1, 2, ...
    key_indices: Int[Array, "*#batch key"] | None = None

    @property
    def is_whole_row(self) -> bool:
        """The kernels need this. A decoding step, or a few chosen queries, takes the plain op."""
        return self.query_indices is None and self.key_indices is None

    def dense(self) -> Bool[Array, "*batch query key"]:
        queries, keys = (
            jnp.arange(segments.shape[-1]) if indices is None else indices
            for segments, indices in zip(self[:2], self[4:], strict=True)
        )
        behind = queries[..., :, None] - keys[..., None, :]
        segments = self.key_segments[..., None, :]
        visible = (self.query_segments[..., :, None] == segments) & (segments != 0)
        if self.window:
            visible &= jnp.abs(behind) < self.window
        return visible & (behind >= 0) if self.causal else visible
