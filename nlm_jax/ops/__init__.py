"""Pure functions of arrays. Parameters and dropout keys are arguments."""

from nlm_jax.ops.attention import (
    attention_weights,
    join_heads,
    multi_head_attention,
    scaled_dot_scores,
    split_heads,
)
from nlm_jax.ops.feed_forward import feed_forward, gated_feed_forward, gelu, gelu_tanh
from nlm_jax.ops.linear import embed, linear
from nlm_jax.ops.losses import cross_entropy
from nlm_jax.ops.masks import causal_mask, distance_mask, segment_mask
from nlm_jax.ops.noise import dropout
from nlm_jax.ops.norms import layer_norm, rms_norm
from nlm_jax.ops.positions import (
    learned_positions,
    relative_position_bias,
    rotary_positions,
    segment_positions,
    sinusoidal_positions,
)

__all__ = [
    "attention_weights",
    "causal_mask",
    "cross_entropy",
    "distance_mask",
    "dropout",
    "embed",
    "feed_forward",
    "gated_feed_forward",
    "gelu",
    "gelu_tanh",
    "join_heads",
    "layer_norm",
    "learned_positions",
    "linear",
    "multi_head_attention",
    "relative_position_bias",
    "rms_norm",
    "rotary_positions",
    "scaled_dot_scores",
    "segment_mask",
    "segment_positions",
    "sinusoidal_positions",
    "split_heads",
]
