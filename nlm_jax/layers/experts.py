"""A mixture of experts, in the place of a block's feed-forward network."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import Dense, initial_deviation
from nlm_jax.layers.positions import Positions
from nlm_jax.ops.feed_forward import ACTIVATIONS
from nlm_jax.parameters import AuxiliaryLoss, Axes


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

    def __call__(
        self, x: Float[Array, "batch length width"], positions: Positions | None = None
    ) -> Float[Array, "batch length width"]:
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
