"""Fused attention: cuDNN's flash attention on a GPU, and splash attention on a TPU."""

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nlm_jax.config.architecture import Kernel
from nlm_jax.kernels import cudnn
from nlm_jax.kernels.blockwise import TILE, Keys, Queries, padded
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.runtime.sharding import for_each_shard


def fused_attention(
    kernel: Kernel,
    queries: Queries,
    keys: Keys,
    values: Keys,
    mask: MaskSpec,
    *,
    heads: int,
    packed: bool = True,
    most_texts: int | None = None,
    interpret: bool = False,
) -> Queries:
    """Attend in bfloat16, without dropout. The results for padding are arbitrary.

    `packed` and `most_texts` are the promises about the rows that `TransformerConfig` describes.
    """
    length = queries.shape[1]
    head_width = queries.shape[2] // heads
    way = way_of(kernel, mask.causal, mask.window, packed, most_texts)
    # Splash needs whole tiles. With a mask, cuDNN up to 9.25 can give NaN without them.
    multiple = TILE if way in ("splash", "mask") else 1
    attend: Any = {
        "splash": partial(_splash, interpret=interpret),
        "lengths": cudnn.by_lengths,
        "offsets": partial(cudnn.by_offsets, texts=most_texts or 0),
        "mask": cudnn.by_mask,
    }[way]

    def in_heads(x: Array) -> Float[Array, "batch padded heads head_width"]:
        x = padded(x, multiple).astype(jnp.bfloat16)
        return x.reshape(*x.shape[:2], -1, head_width)

    def on_a_shard(vectors: tuple[Array, Array, Array], segments: tuple[Array, Array]) -> Array:
        return attend(*vectors, MaskSpec(*segments, mask.causal, mask.window))

    vectors = tuple(map(in_heads, (queries, keys, values)))
    mixed = for_each_shard(on_a_shard, vectors, tuple(padded(some, multiple) for some in mask[:2]))
    return mixed[:, :length].reshape(queries.shape)


def way_of(
    kernel: Kernel, causal: bool, window: int | None, packed: bool, most_texts: int | None
) -> Literal["splash", "lengths", "offsets", "mask"]:
    """Say how a kernel learns which keys a query sees."""
    if kernel == "splash":
        return "splash"
    if kernel == "blockwise" or (window and not causal):  # cuDNN's own window only looks back.
        return "mask"
    if not packed:
        return "lengths"
    has_room = most_texts is not None and most_texts <= cudnn.MOST_TEXTS
    return "offsets" if kernel == "cudnn" and has_room else "mask"


def _splash(queries: Array, keys: Array, values: Array, mask: MaskSpec, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    shape = (queries.shape[1], keys.shape[1])
    reach = mask.window and mask.window - 1
    pattern: Any = splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)
    if mask.window:
        pattern = splash.LocalMask(shape, (reach, 0 if mask.causal else reach), offset=0)
    tile = math.gcd(*shape, 4 * TILE)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    tiles: dict[str, Any] = {f"block_{name}": tile for name in names}
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * queries.shape[2]),
        block_sizes=splash.BlockSizes(**tiles),
        interpret=interpret,
    )
    queries = (queries.astype(jnp.float32) / math.sqrt(queries.shape[-1])).astype(queries.dtype)
    by_heads = (x.swapaxes(1, 2) for x in (queries, keys, values))
    return jax.vmap(attend)(*by_heads, splash.SegmentIds(*mask[:2])).swapaxes(1, 2)
