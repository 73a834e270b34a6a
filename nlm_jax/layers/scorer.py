"""An RNN's attention: one of the six score functions, with the parameters that it needs."""

from functools import partial

from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.networks import Seq2SeqConfig
from nlm_jax.layers.basic import random_matrix

WITHOUT_PARAMETERS = {
    "cosine": ops.cosine_scores,
    "dot": ops.dot_scores,
    "scaled_dot": ops.scaled_dot_scores,
}


class Scorer(nnx.Module):
    def __init__(self, config: Seq2SeqConfig, *, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        matrix = partial(random_matrix, width, deviation=width**-0.5, rngs=rngs)
        if config.score not in WITHOUT_PARAMETERS:
            self.kernel = matrix(config.max_positions if config.score == "location" else width)
        if config.score == "additive":
            self.key_kernel, self.vector = matrix(width), matrix(1)

    def keys(self, states: Float[Array, "batch key width"]) -> Float[Array, "batch key width"]:
        """The part of the work that is the same for every query."""
        if self.config.score != "additive":
            return states
        return ops.linear(states, self.key_kernel[...], precision=self.config.precision)

    def __call__(
        self,
        queries: Float[Array, "batch query width"],
        keys: Float[Array, "batch key width"],
        positions: Int[Array, "batch key"],
    ) -> Float[Array, "batch query key"]:
        score, precision = self.config.score, self.config.precision
        if score in WITHOUT_PARAMETERS:
            return WITHOUT_PARAMETERS[score](queries, keys, precision=precision)
        kernel = self.kernel[...]
        if score == "general":
            return ops.general_scores(queries, keys, kernel, precision=precision)
        if score == "location":
            return ops.location_scores(queries, positions, kernel, precision=precision)
        vector = self.vector[...][:, 0]
        return ops.additive_scores(queries, keys, kernel, None, vector, precision=precision)
