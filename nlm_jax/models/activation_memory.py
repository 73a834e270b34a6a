"""The bytes that a model's activations take for each token, from its config alone.

The terms follow what XLA stores. experiments/benchmarks/plans.py compares them with its figures.
"""

from typing import NamedTuple

import jax.numpy as jnp

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.networks import Seq2SeqConfig
from nlm_jax.kernels.blockwise import BLOCK, LONGEST_PLAIN
from nlm_jax.kernels.fused import way_of
from nlm_jax.kernels.layer_loop import is_unrolled
from nlm_jax.models.cost import hidden_units

FLOAT32 = 4  # bytes


class Rows(NamedTuple):
    """How tokens are laid out, and on what."""

    length: int
    platform: str = "gpu"
    tensor: int = 1  # the devices that share a row's heads and hidden units
    texts: int = 1  # in a row, at most


def kept_by_block(config: NetworkConfig, rows: Rows, is_frozen: bool = False) -> float:
    """Return what a block, or a recurrent layer, keeps for the backward pass.

    A block whose matrices are frozen, as under LoRA, need not keep their inputs.
    """
    if not isinstance(config, TransformerConfig):
        return _of_a_recurrent_layer(config, rows)
    size, stream = item_size(config, rows.platform), _stream_size(config, rows) * config.width
    if config.rematerialize is True:
        return stream
    # Without a loop, the compiler merges what would be computed again with its first result.
    is_in_a_loop = not is_unrolled(config, rows.platform)
    is_plain = config.attention_kernel == "blockwise" and rows.length <= LONGEST_PLAIN
    if config.rematerialize and is_plain and is_in_a_loop:
        split = _of_projections(config) + (1 + config.gated) * hidden_units(config)
        return stream + size * (_sublayers(config) * config.width + split / rows.tensor)
    kept = _of_a_whole_block(config, rows) - is_frozen * size * hidden_units(config) / rows.tensor
    if is_in_a_loop:  # It stores two further terms of each norm.
        kept += 2 * FLOAT32 * _sublayers(config) * config.width
    if _keeps_weights(config, rows):
        kept += (FLOAT32 + size) * _weights_at_once(config, rows)
    return kept


def in_one_block(config: NetworkConfig, rows: Rows, copies: int = 1) -> float:
    """Return what a block needs only while it runs, with so many `copies` of its activations."""
    if not isinstance(config, TransformerConfig):
        return _of_a_recurrent_layer(config, rows)
    return copies * _of_a_whole_block(config, rows) + _inside_attention(config, rows)


def item_size(config: NetworkConfig, platform: str) -> int:
    """Return the bytes of one activation. A CPU's compiler widens most of them to float32."""
    return FLOAT32 if platform == "cpu" else jnp.dtype(config.precision).itemsize


def _stream_size(config: TransformerConfig, rows: Rows) -> int:
    return FLOAT32 if config.norm_first else item_size(config, rows.platform)


def _sublayers(config: TransformerConfig) -> int:
    return 3 if config.cross_attention else 2


def _of_projections(config: TransformerConfig) -> int:
    """Count the queries, keys and values."""
    return (_sublayers(config) - 1) * (config.query_width + 2 * config.key_width)


def _of_a_whole_block(config: TransformerConfig, rows: Rows) -> float:
    """Count all of a block's activations but the attention weights."""
    size = item_size(config, rows.platform)
    # Each sublayer has its norm's input, its own input, and a mask for its dropout.
    of_a_sublayer = config.width * (_stream_size(config, rows) + size + bool(config.dropout))
    mixed = (_sublayers(config) - 1) * config.query_width
    split = _of_projections(config) + mixed + (2 + config.gated) * hidden_units(config)
    return _sublayers(config) * of_a_sublayer + size * split / rows.tensor


def _inside_attention(config: TransformerConfig, rows: Rows) -> float:
    if config.attention_kernel == "blockwise":
        copies = 6 if rows.platform == "cpu" else 3  # The scores, weights and their gradients.
        return copies * FLOAT32 * _weights_at_once(config, rows)
    way = way_of(config.attention_kernel, config.causal, config.window, rows.texts > 1, rows.texts)
    if way == "offsets":  # cuDNN has a row of gradients for each text that there is room for.
        return FLOAT32 * rows.texts * config.query_width / rows.tensor
    if way == "mask":  # It also computes the mask's gradient.
        return 2 * item_size(config, rows.platform) * rows.length
    return 0


def _weights_at_once(config: TransformerConfig, rows: Rows) -> float:
    keys = rows.length
    if _is_in_chunks(config, rows):
        keys = (2 if config.causal else 3) * (config.widest_window or 0)
    elif rows.length > LONGEST_PLAIN and not config.has_relative_positions:
        keys = BLOCK  # One block of queries has weights, which are spread here over the row.
    return (_sublayers(config) - 1) * config.heads * keys / rows.tensor


def _is_in_chunks(config: TransformerConfig, rows: Rows) -> bool:
    return rows.length > 3 * (config.widest_window or rows.length)


def _keeps_weights(config: TransformerConfig, rows: Rows) -> bool:
    if config.attention_kernel != "blockwise":
        return False
    is_whole = rows.length <= LONGEST_PLAIN or config.has_relative_positions
    return is_whole or _is_in_chunks(config, rows)


def _of_a_recurrent_layer(config: NetworkConfig, rows: Rows) -> float:
    is_additive = isinstance(config, Seq2SeqConfig) and config.score == "additive"
    return FLOAT32 * config.width * (16 + rows.length * is_additive)
