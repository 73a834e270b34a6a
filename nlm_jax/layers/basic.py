"""The layers that treat each token on its own."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import Precision, TransformerConfig
from nlm_jax.layers.positions import Positions
from nlm_jax.layers.shapes import Hidden, Vectors
from nlm_jax.ops.feed_forward import ACTIVATIONS, gated_hidden_layer, hidden_layer
from nlm_jax.parameters import AuxiliaryLoss, Axes


def initial_deviation(config: TransformerConfig, *, residual: bool = False) -> float:
    """Return sqrt(2 / 5d) (Nguyen and Salazar 2019), which is about 0.02 at BERT's width.

    With norms first, every sublayer adds to one `residual` stream, so each starts smaller.
    """
    if residual and config.zero_projections:
        return 0.0
    sublayers = 2 * config.layers if residual and config.norm_first else 1
    return math.sqrt(2 / (5 * config.width * sublayers))


def random_matrix(
    rows: int, columns: int, deviation: float, rngs: nnx.Rngs, axes: Axes = (None, None)
) -> nnx.Param:
    """Return a parameter that is drawn from a normal distribution with a mean of 0."""
    return nnx.Param(deviation * jax.random.normal(rngs.params(), (rows, columns)), axes=axes)


class Dense(nnx.Module):
    """A linear layer, `y = x W + b`, with `W` stored as (inputs, outputs).

    `deviation` is the standard deviation of the initial weights. `axes` gives the logical names of
    the two axes of `W`, which decide how it is sharded.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        deviation: float = 0.02,
        precision: Precision = "float32",
        axes: Axes = ("width", None),
        rngs: nnx.Rngs,
    ) -> None:
        self.precision = precision
        self.kernel = random_matrix(inputs, outputs, deviation, rngs, axes)
        # Gathering a short vector would cost more than its copies do.
        bias_axes = () if axes[1] == "width" else axes[1:]
        self.bias = nnx.Param(jnp.zeros(outputs), axes=bias_axes) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """Return `x W + b`."""
        return ops.linear(x, *self.arrays(), precision=self.precision)

    def arrays(self) -> tuple[Float[Array, "inputs outputs"], Float[Array, " outputs"] | None]:
        """Return the weight matrix and the bias, which is `None` if the layer has none."""
        return self.kernel[...], None if self.bias is None else self.bias[...]


class Norm(nnx.Module):
    """Layer norm or RMS norm, as `config.norm` chooses."""

    def __init__(self, config: TransformerConfig, width: int | None = None) -> None:
        self.epsilon = config.norm_epsilon
        self.centres = config.norm == "layer"
        self.scale = nnx.Param(jnp.ones(width or config.width))
        has_bias = self.centres and config.norm_bias
        self.bias = nnx.Param(jnp.zeros(width or config.width)) if has_bias else None

    def __call__(self, x: Hidden) -> Hidden:
        """Return each token's vector normalised, in float32."""
        if not self.centres:
            return ops.rms_norm(x, self.scale[...], epsilon=self.epsilon)
        bias = None if self.bias is None else self.bias[...]
        return ops.layer_norm(x, self.scale[...], bias, epsilon=self.epsilon)


def norm_for(config: TransformerConfig, width: int | None = None) -> Norm:
    """Build a norm. A user's class takes the place of those that are as wide as the model."""
    if width not in (None, config.width):
        return Norm(config, width)
    return (config.norm_class or Norm)(config)


class FeedForward(nnx.Module):
    """The position-wise feed-forward network, which is gated if `config.gated` is set."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width = config.width
        hidden = config.feed_forward_width
        dense = partial(Dense, bias=config.biases and not config.gated, rngs=rngs)
        up = partial(dense, deviation=initial_deviation(config), axes=("width", "hidden"))
        self.gate = up(width, hidden) if config.gated else None
        self.up = up(width, hidden)
        deviation = initial_deviation(config, residual=True)
        self.down = dense(hidden, width, deviation=deviation, axes=("hidden", "width"))

    def __call__(self, x: Hidden, positions: Positions | None = None) -> Hidden:
        """Apply the network to each token's vector, and return the result.

        `positions` is unused here. A variant may need it to tell tokens from padding.
        """
        return self.from_hidden(self.hidden(x))

    def hidden(self, x: Hidden) -> Float[Array, "*batch hidden"]:
        """Return the hidden layer's activations, after the activation function and any gate."""
        f = ACTIVATIONS[self.config.activation]
        w1, b1 = self.up.arrays()
        if self.gate is None:
            return hidden_layer(x, w1, b1, f, self.config.precision)
        return gated_hidden_layer(x, self.gate.kernel[...], w1, f, self.config.precision)

    def from_hidden(self, hidden: Float[Array, "*batch hidden"]) -> Hidden:
        """Project the hidden layer's activations back to the model's width."""
        return ops.linear(hidden, *self.down.arrays(), precision=self.config.precision)


class ExpertMatrices(nnx.Module):
    """One matrix for each expert."""

    def __init__(
        self, experts: int, shape: tuple[int, int], deviation: float, axes: Axes, rngs: nnx.Rngs
    ) -> None:
        values = deviation * jax.random.normal(rngs.params(), (experts, *shape))
        self.kernel = nnx.Param(values, axes=("experts", *axes))


class MixtureOfExperts(nnx.Module):
    """A feed-forward layer that routes each token to a few of many gated experts.

    It sows its share of the load-balancing loss as an `AuxiliaryLoss`. The shares add up to the
    mean over the layers.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        assert config.experts
        self.config = config
        width = config.width
        hidden = config.feed_forward_width
        deviation = initial_deviation(config)
        matrices = partial(ExpertMatrices, config.experts)
        # It is in float32, where rounding would change the choice of experts.
        self.router = Dense(width, config.experts, bias=False, deviation=deviation, rngs=rngs)
        self.gate = matrices((width, hidden), deviation, ("width", None), rngs)
        self.up = matrices((width, hidden), deviation, ("width", None), rngs)
        deviation = initial_deviation(config, residual=True)
        self.down = matrices((hidden, width), deviation, (None, "width"), rngs)

    def __call__(self, x: Vectors, positions: Positions | None = None) -> Vectors:
        """Return the weighted sum of the outputs of each token's chosen experts.

        With `positions`, padding is left out of the load-balancing loss.
        """
        config = self.config
        k = self.config.experts_per_token
        routing = ops.route(self.router(x), k, normalize=config.normalize_routing)
        is_token = jnp.ones(x.shape[:-1], bool) if positions is None else positions.segments != 0
        loss = ops.balancing_loss(routing, is_token)
        self.sow(AuxiliaryLoss, "balancing", config.balancing_weight * loss / config.layers)
        matrices = (part.kernel[...] for part in (self.gate, self.up, self.down))
        activation = ACTIVATIONS[config.activation]
        return ops.mixture_of_experts(
            x, routing, *matrices, activation=activation, precision=config.precision
        )
