"""A model's FLOPs, and the bytes of its activations for each token, from its config alone.

The bytes follow what XLA stores. experiments/benchmarks/plans.py compares them with its numbers.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp

from nlm_jax.config.architecture import BiLMConfig, NetworkConfig, Seq2SeqConfig, TransformerConfig
from nlm_jax.kernels.blockwise import BLOCK, LONGEST_PLAIN, is_narrow, keys_reached
from nlm_jax.kernels.fused import way_of
from nlm_jax.kernels.layer_loop import is_unrolled
from nlm_jax.layers.recurrent import GATES
from nlm_jax.layers.stack import keeps_only_projections

FLOAT32 = 4  # bytes


def training_flops(
    config: NetworkConfig, length: float, source_length: float = 0, with_logits: float = 1
) -> float:
    """Count the FLOPs of the matmuls for one sequence, forward and backward.

    `with_logits` is the share of its tokens that get logits over the vocabulary.
    """
    if isinstance(config, Seq2SeqConfig):
        return 6.0 * _seq2seq_products(config, length, source_length)
    if isinstance(config, BiLMConfig):
        half = config.width // 2
        cells = config.layers * 2 * GATES[config.cell] * half
        head = half + config.vocab_size
        return 6.0 * 2 * length * half * (cells + with_logits * head)
    if not isinstance(config, TransformerConfig):
        return 6.0 * length * config.width  # the mean of some word vectors
    queries = 2 * config.width * config.query_width
    keys = 2 * config.width * config.key_width
    block = queries + keys + (input_matrices(config) + 1) * config.width * hidden_units(config)
    source_length = length if config.through_decoder else source_length

    def stack(tokens: float) -> float:
        keys_seen = min(tokens, 2 * (config.widest_window or tokens))
        return tokens * (block + 2 * config.query_width * keys_seen)

    decoder_block = stack(length)
    if source_length:  # The block has cross-attention too.
        decoder_block += length * (queries + 2 * config.query_width * source_length)
        decoder_block += source_length * keys
    decoder = (config.decoder_layers or config.layers) * decoder_block
    logits = with_logits * length * config.width * config.vocab_size
    return 6.0 * (config.layers * stack(source_length) + decoder + logits)


def hidden_units(config: TransformerConfig) -> int:
    """Count the hidden units that one token goes through in a block."""
    return config.feed_forward_width * (config.experts_per_token if config.experts else 1)


def input_matrices(config: TransformerConfig) -> int:
    """Count the matrices that lead into the feed-forward network's hidden layer."""
    return 2 if config.gated else 1


def _seq2seq_products(config: Seq2SeqConfig, length: float, source_length: float) -> float:
    """Count the multiplications of a forward pass. Each of them is along the width."""
    width = config.width
    gates = GATES[config.cell]
    one_way = width // 2 if config.bidirectional else width
    for_source = config.layers * gates * (width + one_way)
    for_target: float = 2 * config.layers * gates * width + width + config.vocab_size
    if config.attention != "none":
        for_target += gates * width + width + 2 * source_length
        if config.score in ("additive", "general"):
            for_target += width
        if config.score == "additive":
            for_source += width
    return width * (source_length * for_source + length * for_target)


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
    size = item_size(config, rows.platform)
    stream = _stream_size(config, rows) * config.width
    if config.rematerialize is True:
        return stream
    # Without a loop, the compiler merges what would be computed again with its first result.
    is_in_a_loop = not is_unrolled(config, rows.platform)
    if keeps_only_projections(config, rows.length) and is_in_a_loop:
        split = _of_projections(config) + input_matrices(config) * hidden_units(config)
        return stream + size * (_sublayers(config) * config.width + split / rows.tensor)
    kept = _of_a_whole_block(config, rows)
    if is_frozen:
        kept -= size * hidden_units(config) / rows.tensor
    if is_in_a_loop:  # It stores two further terms of each norm.
        kept += 2 * FLOAT32 * _sublayers(config) * config.width
    return kept + (FLOAT32 + size) * max(_weights_kept(each, rows) for each in _layers(config))


def in_one_block(config: NetworkConfig, rows: Rows, copies: int = 1) -> float:
    """Return what a block needs only while it runs, with so many `copies` of its activations."""
    if not isinstance(config, TransformerConfig):
        return _of_a_recurrent_layer(config, rows)
    inside = max(_inside_attention(layer, rows) for layer in _layers(config))
    return copies * _of_a_whole_block(config, rows) + inside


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
    of_a_sublayer = config.width * (_stream_size(config, rows) + size + math.ceil(config.dropout))
    mixed = (_sublayers(config) - 1) * config.query_width
    split = _of_projections(config) + mixed + (input_matrices(config) + 1) * hidden_units(config)
    return _sublayers(config) * of_a_sublayer + size * split / rows.tensor


def _layers(config: TransformerConfig) -> set[TransformerConfig]:
    """Return the config of each kind of layer, such as a local and a global one."""
    return set(map(config.of_layer, range(len(config.layer_types) or 1)))


def _way(layer: TransformerConfig, rows: Rows) -> str:
    """Say how a layer attends: in one of a fused kernel's ways, in chunks or blocks, or plainly."""
    kernel = layer.attention_kernel
    if kernel == "plain":
        return kernel
    way = way_of(kernel, layer.causal, layer.window, rows.texts > 1, rows.texts)
    if way == "mask" and is_narrow(layer.window, rows.length):
        return "chunks"
    if kernel != "blockwise":
        return way
    return "plain" if rows.length <= LONGEST_PLAIN or layer.has_relative_positions else "blocks"


def _inside_attention(layer: TransformerConfig, rows: Rows) -> float:
    way = _way(layer, rows)
    if way == "offsets":  # cuDNN has a row of gradients for each text that there is room for.
        return FLOAT32 * rows.texts * layer.query_width / rows.tensor
    if way == "mask":  # It also computes the mask's gradient.
        return 2 * item_size(layer, rows.platform) * rows.length
    copies = 6 if rows.platform == "cpu" else 3  # The scores, weights and their gradients.
    return copies * FLOAT32 * _weights_at_once(layer, rows)


def _weights_at_once(layer: TransformerConfig, rows: Rows) -> float:
    keys = {
        "plain": rows.length,
        "chunks": (2 if layer.causal else 3) * (layer.window or 0),
        # One block of queries has weights, which are spread here over the row.
        "blocks": BLOCK * keys_reached(layer.causal, layer.window, rows.length) / rows.length,
    }
    return (_sublayers(layer) - 1) * layer.heads * keys.get(_way(layer, rows), 0) / rows.tensor


def _weights_kept(layer: TransformerConfig, rows: Rows) -> float:
    return 0 if _way(layer, rows) == "blocks" else _weights_at_once(layer, rows)


def _of_a_recurrent_layer(config: NetworkConfig, rows: Rows) -> float:
    is_additive = isinstance(config, Seq2SeqConfig) and config.score == "additive"
    vectors = 16 + rows.length if is_additive else 16  # Additive scores have one for each key.
    return FLOAT32 * config.width * vectors
