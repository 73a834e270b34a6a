"""Where each token stands, and the vectors that tell a model so."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.config.architecture import RotaryScaling
from nlm_jax.ops.linear import embed


def segment_positions(segments: Int[Array, "*batch length"]) -> Int[Array, "*batch length"]:
    """Return positions that restart in each segment: `[1, 1, 2, 2, 0]` gives `[0, 1, 0, 1, 0]`.

    The count continues across padding inside a segment: `[1, 0, 1]` gives `[0, 0, 2]`.
    """
    index = jnp.arange(segments.shape[-1])
    last = segments.ndim - 1
    latest = jax.lax.cummax(jnp.where(segments != 0, index, 0), axis=last)
    filled = jnp.take_along_axis(segments, latest, axis=last)
    begins = filled != jnp.roll(filled, 1, axis=last)
    return jnp.where(segments != 0, index - jax.lax.cummax(begins * index, axis=last), 0)


def without_padding(
    positions: Int[Array, "*batch length"], is_padding: Bool[Array, "*batch length"]
) -> Int[Array, "*batch length"]:
    """Count positions as RoBERTa does, which skips each padding token and gives it -1."""
    before = jnp.cumsum(is_padding, axis=-1)
    first = jnp.arange(positions.shape[-1]) - positions
    skipped = before - jnp.take_along_axis(before - is_padding, first.clip(0), axis=-1)
    return jnp.where(is_padding, -1, positions - skipped)


def segment_edges(
    segments: Int[Array, "*batch length"],
) -> tuple[Bool[Array, "*batch length"], Bool[Array, "*batch length"]]:
    """Say whether each token is the first of its segment, and whether it is the last."""
    changes = jnp.diff(segments, prepend=-1, append=-1) != 0
    return changes[..., :-1], changes[..., 1:]


def learned_positions(
    table: Float[Array, "positions width"], positions: Int[Array, "*batch"], *, offset: int = 0
) -> Float[Array, "*batch width"]:
    """Return learned position embeddings: `PE(pos)` is row `pos + offset` of the table."""
    return embed(table, positions + offset)


def sinusoidal_positions(
    positions: Int[Array, "*batch"], width: int, *, base: float = 10_000.0
) -> Float[Array, "*batch width"]:
    """Return sinusoidal position embeddings, `PE(pos, 2i) = sin(pos / base^(2i/d))`.

    `PE(pos, 2i + 1)` is the cosine of the same angle.
    """
    dimension = jnp.arange(width)
    # Always float32: bfloat16 cannot tell position 256 from 257.
    angles = positions[..., None].astype(jnp.float32) / base ** (dimension // 2 * 2 / width)
    return jnp.where(dimension % 2 == 0, jnp.sin(angles), jnp.cos(angles))


def in_halves(width: int) -> Int[np.ndarray, " width"]:
    """Return the order of the dimensions that puts all the sines first, as Marian has them."""
    return np.argsort(np.arange(width) % 2, kind="stable")


def rotary_positions(
    x: Float[Array, "*batch heads width"],
    positions: Int[Array, "*#batch"],
    *,
    base: float = 10_000.0,
    scaling: RotaryScaling | None = None,
    width: int | None = None,
) -> Float[Array, "*batch heads width"]:
    """Apply RoPE: rotate each pair `(x_i, x_(i + d/2))` by the angle `pos / base^(2i/d)`.

    The dot product of a rotated query and a rotated key then depends on their positions only
    through the distance between them (Su et al. 2021). With `width`, only so many of the first
    dimensions are rotated, and `d` is that width.
    """
    if width not in (None, x.shape[-1]):
        turned = rotary_positions(x[..., :width], positions, base=base, scaling=scaling)
        return jnp.concatenate([turned, x[..., width:]], axis=-1)
    speeds = base ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1])
    amplitude = scaling.amplitude if scaling else 1.0
    if scaling and scaling.kind == "longrope":  # Ding et al. 2024
        speeds /= scaling.wave_factors
    elif scaling:
        slowed = slowed_shares(speeds, base, scaling)
        speeds *= 1 - slowed + slowed / scaling.factor
    angles = positions[..., None, None].astype(jnp.float32) * speeds.astype(np.float32)
    cos, sin = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def slowed_shares(
    speeds: Float[np.ndarray, " pairs"], base: float, scaling: RotaryScaling
) -> Float[np.ndarray, " pairs"]:
    """Return how far each wave's speed goes from w toward w / factor, from 0 to 1.

    Linear scaling (Chen et al. 2023) slows them all. Llama 3 and YaRN (Peng et al. 2023) spare the
    fast ones, which tell neighbours apart. Between, one ramps by turns and the other by dimension.
    """
    if scaling.kind == "linear":
        return np.ones_like(speeds)
    turns = scaling.first_positions * speeds / (2 * np.pi)
    if scaling.kind == "llama3":
        return np.interp(turns, [scaling.few_turns, scaling.many_turns], [1, 0])
    limits = scaling.many_turns, scaling.few_turns
    fast, slow = (len(speeds) * math.log(turns[0] / limit, base) for limit in limits)
    fast, slow = (math.floor(fast), math.ceil(slow)) if scaling.whole_pairs else (fast, slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(speeds) - 1)
    return np.clip((np.arange(len(speeds)) - fast) / (slow - fast or 1e-3), 0, 1)


def distance_buckets(
    distances: Int[np.ndarray, "*shape"], buckets: int, max_distance: int
) -> Int[np.ndarray, "*shape"]:
    """Return DeBERTa's bucket `delta(i, j)` for each distance `i - j`.

    There are `buckets` buckets in each direction. Half of them hold one distance each, and the rest
    widen logarithmically.
    """
    exact = buckets // 2
    size = np.abs(distances)
    far = np.log(np.maximum(size, exact) / exact) / np.log((max_distance - 1) / exact)
    # The 1e-9 keeps rounding from moving a distance that lies on a bucket's edge.
    bucket = np.where(size <= exact, size, exact + np.ceil(far * (exact - 1) - 1e-9).astype(int))
    return np.clip(buckets + np.sign(distances) * bucket, 0, 2 * buckets - 1)


def relative_position_bias(
    table: Float[Array, "buckets heads"],
    query_positions: Int[Array, " query"],
    key_positions: Int[Array, " key"],
    *,
    causal: bool = False,
    max_distance: int = 128,
) -> Float[Array, "heads query key"]:
    """Return T5's learned bias for each score, by the key's distance (Raffel et al. 2020).

    Short distances have a bucket each, and longer ones share buckets that widen logarithmically.
    Unless `causal` is set, the second half of the buckets is for keys after the query.
    """
    buckets = len(table) if causal else len(table) // 2
    exact = buckets // 2
    distances = np.arange(max_distance + 1)
    far = np.log(np.maximum(distances, exact) / exact) / np.log(max_distance / exact)
    # The 1e-9 keeps rounding from moving a distance that lies on a bucket's edge.
    shared = np.minimum(exact + (far * (buckets - exact) + 1e-9).astype(int), buckets - 1)
    bucket_of = jnp.asarray(np.where(distances < exact, distances, shared))

    behind = query_positions[:, None] - key_positions[None, :]
    bucket = bucket_of[jnp.clip(behind if causal else jnp.abs(behind), 0, max_distance)]
    return table[bucket if causal else bucket + buckets * (behind < 0)].transpose(2, 0, 1)
