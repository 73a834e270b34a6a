"""Fused attention: cuDNN's flash attention on a GPU, and splash attention on a TPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nlm_jax.config.architecture import Kernel
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.kernels.padding import padded
from nlm_jax.sharding import for_each_shard

# Splash needs whole tiles. With a mask, some cuDNNs give NaN without them (PyTorch issue 196678).
TILE = 128


def fused_attention(
    kernel: Kernel,
    queries: Float[Array, "batch query width"],
    keys: Float[Array, "batch key key_width"],
    values: Float[Array, "batch key key_width"],
    mask: MaskSpec,
    *,
    heads: int,
    packed: bool = True,
    interpret: bool = False,
) -> Float[Array, "batch query width"]:
    """Both kernels compute in bfloat16, and neither has dropout. Padding's results are arbitrary.

    Unless the rows are `packed`, each is one text with any padding after it.
    """
    length, head_width = queries.shape[1], queries.shape[2] // heads
    # Otherwise cuDNN follows the rule itself, and no mask is built.
    needs_mask = packed or bool(mask.window and not mask.causal)
    multiple = TILE if kernel == "splash" or needs_mask else 1

    def in_heads(x: Array) -> Float[Array, "batch padded heads head_width"]:
        x = padded(x, multiple).astype(jnp.bfloat16)
        return x.reshape(*x.shape[:2], -1, head_width)

    def on_a_shard(vectors: tuple[Array, Array, Array], segments: tuple[Array, Array]) -> Array:
        rule = MaskSpec(*segments, mask.causal, mask.window)
        if kernel == "splash":
            return _splash(*vectors, rule, interpret)
        return _cudnn(*vectors, rule, needs_mask)

    vectors = tuple(map(in_heads, (queries, keys, values)))
    mixed = for_each_shard(on_a_shard, vectors, tuple(padded(some, multiple) for some in mask[:2]))
    return mixed[:, :length].reshape(queries.shape)


def _cudnn(queries: Array, keys: Array, values: Array, mask: MaskSpec, needs_mask: bool) -> Array:
    options: dict[str, Any] = {"is_causal": mask.causal}
    if mask.window and not needs_mask:  # Older cuDNNs refuse a window together with a mask.
        options["local_window_size"] = mask.window - 1, 0
    if needs_mask:  # Padding is shown every key, since a query that sees none would give NaN.
        options["mask"] = (mask.dense() | (mask.query_segments == 0)[..., None])[:, None]
    elif not mask.causal:  # A causal query never looks as far as the padding.
        is_text = mask.key_segments != 0
        options["key_value_seq_lengths"] = jnp.maximum(is_text.sum(1, dtype=jnp.int32), 1)
        # cuDNN need not write the gradients beyond a length, so this zeroes them.
        keys, values = (jnp.where(is_text[..., None, None], x, 0) for x in (keys, values))
    return jax.nn.dot_product_attention(queries, keys, values, implementation="cudnn", **options)


def _splash(queries: Array, keys: Array, values: Array, mask: MaskSpec, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    shape, reach = (queries.shape[1], keys.shape[1]), mask.window and mask.window - 1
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
