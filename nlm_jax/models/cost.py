"""The FLOPs of training a model, from its config alone."""

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig
from nlm_jax.layers.recurrent import GATES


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
