"""The arithmetic and memory of training a model, from its config alone."""

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.ops.kernels import BLOCK, LONGEST_PLAIN


def training_flops(
    config: TransformerConfig, length: float, source_length: float = 0, with_logits: float = 1
) -> float:
    """Of the matrix products for one sequence, forward and backward.

    `with_logits` is the share of its tokens that get logits over the vocabulary.
    """
    queries, keys = 2 * config.width * config.query_width, 2 * config.width * config.key_width
    block = queries + keys + (2 + config.gated) * config.width * config.feed_forward_width

    def stack(tokens: float) -> float:
        seen = min(tokens, 2 * (config.window or tokens))
        return tokens * (block + 2 * config.query_width * seen)

    cross = length * (queries + 2 * config.query_width * source_length) + source_length * keys
    decoder = (config.decoder_layers or config.layers) * (
        stack(length) + cross * bool(source_length)
    )
    logits = with_logits * length * config.width * config.vocab_size
    return 6.0 * (config.layers * stack(source_length) + decoder + logits)


def block_activation_bytes(config: TransformerConfig, length: int) -> int:
    """Roughly what one token leaves in one block for the backward pass."""
    seen = min(length, 3 * (config.window or length))
    if seen == length > LONGEST_PLAIN and config.positions != "relative" and not config.attention:
        seen = BLOCK  # the weights of one block of queries, spread over the row's tokens
    wide = (2 + config.gated) * config.feed_forward_width
    return 4 * (10 * config.width + wide + 3 * config.heads * seen)
