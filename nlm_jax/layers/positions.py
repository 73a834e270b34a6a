"""Where each token of a row stands."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from nlm_jax import ops
from nlm_jax.layers.shapes import Ids, Indices


class Positions(NamedTuple):
    """Where each token of a row stands.

    `segments` numbers the texts of a row from 1, with 0 for padding. `ids` is each token's position
    in its own text.
    """

    segments: Ids
    ids: Ids

    @staticmethod
    def of(segments: Ids, ids: Int[Array, "#batch length"] | None = None) -> "Positions":
        """Return the positions of some rows. Without `ids`, each text counts from 0."""
        ids = ops.segment_positions(segments) if ids is None else ids
        return Positions(segments, jnp.broadcast_to(ids, segments.shape))

    def at(self, indices: Indices | None) -> "Positions":
        """Return the positions of some tokens of each row or, with no indices, of them all."""
        return Positions(tokens_at(self.segments, indices), tokens_at(self.ids, indices))


class Distances(NamedTuple):
    """Disentangled positions: a vector for each bucket of distances, and each score's bucket."""

    vectors: Float[Array, "buckets width"]
    buckets: Int[Array, "*batch query key"]


# What relative positions add to the scores, or what disentangled ones make that from.
Bias = Float[Array, "*batch heads query key"] | Distances


def bias_at(bias: Bias | None, queries: Indices | None) -> Bias | None:
    """Return the bias for some queries of each row or, with no indices, for them all."""
    if bias is None or queries is None:
        return bias
    if isinstance(bias, Distances):
        return Distances(bias.vectors, bias.buckets[queries])
    return bias[:, queries].swapaxes(0, 1)


def tokens_at(
    x: Shaped[Array, "batch length *width"], indices: Indices | None
) -> Shaped[Array, "batch out *width"]:
    """Take some tokens of each row, or with no indices all of them."""
    if indices is None:
        return x
    return jnp.take_along_axis(x, indices if x.ndim == 2 else indices[..., None], axis=1)
