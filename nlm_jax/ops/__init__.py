"""Pure functions of arrays. Parameters and dropout keys are arguments."""

from nlm_jax.config.architecture import RotaryScaling
from nlm_jax.kernels.masks import causal_mask, distance_mask, segment_mask
from nlm_jax.ops.attention import (
    additive_scores,
    attention_weights,
    cosine_scores,
    disentangled_scores,
    dot_scores,
    general_scores,
    join_heads,
    location_scores,
    multi_head_attention,
    scaled_dot_scores,
    split_heads,
)
from nlm_jax.ops.feed_forward import (
    Routing,
    balancing_loss,
    feed_forward,
    gated_feed_forward,
    gelu,
    gelu_tanh,
    mixture_of_experts,
    relu2,
    route,
)
from nlm_jax.ops.linear import convolution, embed, linear
from nlm_jax.ops.losses import cross_entropy, negative_sampling_loss, vocabulary_loss, z_loss
from nlm_jax.ops.norms import dropout, layer_norm, qk_norm, rms_norm, soft_cap
from nlm_jax.ops.positions import (
    distance_buckets,
    learned_positions,
    relative_position_bias,
    rotary_positions,
    segment_positions,
    sinusoidal_positions,
)
from nlm_jax.ops.recurrent import gru_cell, lstm_cell, recur, rnn_cell
from nlm_jax.parameters import LowRank

__all__ = [
    "LowRank",
    "RotaryScaling",
    "Routing",
    "additive_scores",
    "attention_weights",
    "balancing_loss",
    "causal_mask",
    "convolution",
    "cosine_scores",
    "cross_entropy",
    "disentangled_scores",
    "distance_buckets",
    "distance_mask",
    "dot_scores",
    "dropout",
    "embed",
    "feed_forward",
    "gated_feed_forward",
    "gelu",
    "gelu_tanh",
    "general_scores",
    "gru_cell",
    "join_heads",
    "layer_norm",
    "learned_positions",
    "linear",
    "location_scores",
    "lstm_cell",
    "mixture_of_experts",
    "multi_head_attention",
    "negative_sampling_loss",
    "qk_norm",
    "recur",
    "relative_position_bias",
    "relu2",
    "rms_norm",
    "rnn_cell",
    "rotary_positions",
    "route",
    "scaled_dot_scores",
    "segment_mask",
    "segment_positions",
    "sinusoidal_positions",
    "soft_cap",
    "split_heads",
    "vocabulary_loss",
    "z_loss",
]
