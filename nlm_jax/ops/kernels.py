"""The same attention as `multi_head_attention`, without ever holding all of its weights."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax.config.architecture import Kernel
from nlm_jax.ops.attention import multi_head_attention
from nlm_jax.ops.masks import distance_mask, segment_mask
from nlm_jax.ops.noise import split_key
from nlm_jax.sharding import for_each_shard

LONGEST_PLAIN = 512  # up to here, the weights are no larger than the other activations
BLOCK = 256  # queries
SPLASH_TILE = 128


class Sight(NamedTuple):
    """Which keys each query sees, as the rule and not as its mask. Distance counts indices."""

    query_segments: Int[Array, "batch query"]
    key_segments: Int[Array, "batch key"]
    causal: bool = False
    window: int | None = None

    def mask(self, first: Any = 0) -> Bool[Array, "batch query key"]:
        """`first` is the index of the first query."""
        queries, keys = (jnp.arange(segments.shape[1]) for segments in self[:2])
        near = distance_mask(first + queries, keys, causal=self.causal, window=self.window)
        return segment_mask(self.query_segments, self.key_segments) & near


def blockwise_attention(
    queries: Float[Array, "batch query width"],
    keys: Float[Array, "batch key key_width"],
    values: Float[Array, "batch key key_width"],
    sight: Sight,
    *,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> Float[Array, "batch query width"]:
    """A block of queries at a time, computed again going backward (Rabe and Staats 2021)."""
    length = queries.shape[1]
    if length <= LONGEST_PLAIN:
        return multi_head_attention(queries, keys, values, sight.mask(), key=key, **options)
    count = math.ceil(length / BLOCK)

    def blocks(x: Array) -> Array:
        return _padded(x, BLOCK).reshape(len(x), count, BLOCK, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def attend(block: tuple[Any, ...]) -> Array:
        own, segments, first, key = block
        visible = sight._replace(query_segments=segments).mask(first)
        return multi_head_attention(own, keys, values, visible, key=key, **options)

    firsts, draws = BLOCK * jnp.arange(count), None if key is None else split_key(key, count)
    mixed = jax.lax.map(attend, (blocks(queries), blocks(sight.query_segments), firsts, draws))
    return mixed.swapaxes(0, 1).reshape(len(queries), count * BLOCK, -1)[:, :length]


def fused_attention(
    kernel: Kernel,
    queries: Float[Array, "batch query width"],
    keys: Float[Array, "batch key key_width"],
    values: Float[Array, "batch key key_width"],
    sight: Sight,
    *,
    heads: int,
    interpret: bool = False,
) -> Float[Array, "batch query width"]:
    """By cuDNN on a GPU or splash on a TPU, in bfloat16. Neither drops weights."""
    length, head_width = queries.shape[1], queries.shape[2] // heads
    multiple = 2 if kernel == "cudnn" else SPLASH_TILE

    def in_heads(x: Array) -> Float[Array, "batch padded heads head_width"]:
        x = _padded(x, multiple).astype(jnp.bfloat16)
        x = x.reshape(*x.shape[:2], -1, head_width)
        return x.repeat(heads // x.shape[2], axis=2)

    vectors = map(in_heads, (queries / math.sqrt(head_width), keys, values))
    segments = (_padded(some, multiple) for some in sight[:2])
    run: Any = _cudnn if kernel == "cudnn" else partial(_splash, interpret=interpret)

    def on_a_shard(vectors: tuple[Array, ...], segments: tuple[Array, Array]) -> Array:
        return run(*vectors, Sight(*segments, sight.causal, sight.window))

    mixed = for_each_shard(on_a_shard, tuple(vectors), tuple(segments))
    mixed = mixed[:, :length].reshape(queries.shape).astype(jnp.float32)
    return jnp.where(sight.query_segments[..., None] != 0, mixed, 0)


def _cudnn(queries: Array, keys: Array, values: Array, sight: Sight) -> Array:
    # Padding is shown every key, since a query that sees none would give NaN.
    visible = sight.mask() | (sight.query_segments == 0)[..., None]
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=visible[:, None], scale=1.0, implementation="cudnn"
    )


def _splash(queries: Array, keys: Array, values: Array, sight: Sight, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    shape, reach = (queries.shape[1], keys.shape[1]), sight.window and sight.window - 1
    mask: Any = splash.CausalMask(shape) if sight.causal else splash.FullMask(shape)
    if sight.window:
        mask = splash.LocalMask(shape, (reach, 0 if sight.causal else reach), offset=0)
    tile = math.gcd(*shape, 4 * SPLASH_TILE)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    tiles: dict[str, Any] = {f"block_{name}": tile for name in names}
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * queries.shape[2]),
        block_sizes=splash.BlockSizes(**tiles),
        interpret=interpret,
    )
    by_heads = (x.swapaxes(1, 2) for x in (queries, keys, values))
    return jax.vmap(attend)(*by_heads, splash.SegmentIds(*sight[:2])).swapaxes(1, 2)


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)])
