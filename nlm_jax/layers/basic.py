"""The layers that treat each token on its own."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import Precision, TransformerConfig
from nlm_jax.ops.feed_forward import ACTIVATIONS


def random_matrix(rows: int, columns: int, rngs: nnx.Rngs) -> nnx.Param:
    """Normal entries with BERT's deviation of 0.02."""
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), (rows, columns)))


class Dense(nnx.Module):
    """y = x W + b, with W stored as (inputs, outputs)."""

    def __init__(
        self, inputs: int, outputs: int, *, precision: Precision = "float32", rngs: nnx.Rngs
    ) -> None:
        self.precision = precision
        self.kernel = random_matrix(inputs, outputs, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return ops.linear(x, self.kernel[...], self.bias[...], precision=self.precision)


class Norm(nnx.Module):
    """Layer norm or RMS norm, as the config says."""

    def __init__(self, config: TransformerConfig) -> None:
        self.epsilon = config.norm_epsilon
        self.scale = nnx.Param(jnp.ones(config.width))
        self.bias = nnx.Param(jnp.zeros(config.width)) if config.norm == "layer" else None

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        if self.bias is None:
            return ops.rms_norm(x, self.scale[...], epsilon=self.epsilon)
        return ops.layer_norm(x, self.scale[...], self.bias[...], epsilon=self.epsilon)


class FeedForward(nnx.Module):
    """Up to the feed-forward width, through the activation, and down again."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.up = Dense(config.width, config.feed_forward_width, rngs=rngs)
        self.down = Dense(config.feed_forward_width, config.width, rngs=rngs)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return ops.feed_forward(
            x,
            self.up.kernel[...],
            self.up.bias[...],
            self.down.kernel[...],
            self.down.bias[...],
            activation=ACTIVATIONS[self.config.activation],
            precision=self.config.precision,
        )
