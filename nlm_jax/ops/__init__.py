"""Pure functions of arrays. Parameters and dropout keys are arguments."""

from nlm_jax.ops.attention import (
    attention_weights,
    join_heads,
    multi_head_attention,
    scaled_dot_scores,
    split_heads,
)
from nlm_jax.ops.feed_forward import feed_forward, gelu, gelu_tanh
from nlm_jax.ops.linear import embed, linear
from nlm_jax.ops.losses import cross_entropy
from nlm_jax.ops.masks import causal_mask, segment_mask
from nlm_jax.ops.noise import dropout
from nlm_jax.ops.norms import layer_norm, rms_norm
from nlm_jax.ops.positions import learned_positions, segment_positions, sinusoidal_positions

__all__ = [
    "attention_weights",
    "causal_mask",
    "cross_entropy",
    "dropout",
    "embed",
    "feed_forward",
    "gelu",
    "gelu_tanh",
    "join_heads",
    "layer_norm",
    "learned_positions",
    "linear",
    "multi_head_attention",
    "rms_norm",
    "scaled_dot_scores",
    "segment_mask",
    "segment_positions",
    "sinusoidal_positions",
    "split_heads",
]
