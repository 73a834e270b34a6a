"""Fused attention: cuDNN's flash attention on a GPU, and splash attention on a TPU."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nlm_jax.config.architecture import Kernel
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.kernels.padding import padded
from nlm_jax.sharding import for_each_shard

SPLASH_TILE = 128


def fused_attention(
    kernel: Kernel,
    queries: Float[Array, "batch query width"],
    keys: Float[Array, "batch key key_width"],
    values: Float[Array, "batch key key_width"],
    mask: MaskSpec,
    *,
    heads: int,
    interpret: bool = False,
) -> Float[Array, "batch query width"]:
    """Both kernels compute in bfloat16, and neither has dropout."""
    length, head_width = queries.shape[1], queries.shape[2] // heads
    multiple = 2 if kernel == "cudnn" else SPLASH_TILE

    def in_heads(x: Array) -> Float[Array, "batch padded heads head_width"]:
        x = padded(x, multiple).astype(jnp.bfloat16)
        x = x.reshape(*x.shape[:2], -1, head_width)
        return x.repeat(heads // x.shape[2], axis=2)

    vectors = map(in_heads, (queries / math.sqrt(head_width), keys, values))
    segments = (padded(some, multiple) for some in mask[:2])
    run: Any = _cudnn if kernel == "cudnn" else partial(_splash, interpret=interpret)

    def on_a_shard(vectors: tuple[Array, ...], segments: tuple[Array, Array]) -> Array:
        return run(*vectors, MaskSpec(*segments, mask.causal, mask.window))

    mixed = for_each_shard(on_a_shard, tuple(vectors), tuple(segments))
    mixed = mixed[:, :length].reshape(queries.shape).astype(jnp.float32)
    return jnp.where(mask.query_segments[..., None] != 0, mixed, 0)


def _cudnn(queries: Array, keys: Array, values: Array, mask: MaskSpec) -> Array:
    # Padding is shown every key, since a query that sees none would give NaN.
    visible = mask.dense() | (mask.query_segments == 0)[..., None]
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=visible[:, None], scale=1.0, implementation="cudnn"
    )


def _splash(queries: Array, keys: Array, values: Array, mask: MaskSpec, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    shape, reach = (queries.shape[1], keys.shape[1]), mask.window and mask.window - 1
    pattern: Any = splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)
    if mask.window:
        pattern = splash.LocalMask(shape, (reach, 0 if mask.causal else reach), offset=0)
    tile = math.gcd(*shape, 4 * SPLASH_TILE)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    tiles: dict[str, Any] = {f"block_{name}": tile for name in names}
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * queries.shape[2]),
        block_sizes=splash.BlockSizes(**tiles),
        interpret=interpret,
    )
    by_heads = (x.swapaxes(1, 2) for x in (queries, keys, values))
    return jax.vmap(attend)(*by_heads, splash.SegmentIds(*mask[:2])).swapaxes(1, 2)
