"""From token ids to the vectors that the first block reads, and from the last block's to logits."""

import math
import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import Dense, initial_deviation, norm_for, random_matrix
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Vectors
from nlm_jax.ops.linear import unembed
from nlm_jax.ops.positions import in_halves, without_padding
from nlm_jax.runtime.sharding import for_look_ups


class Embeddings(nnx.Module):
    """The input embeddings: the sum of the token, position and token type embeddings.

    Rotary and relative positions add nothing here, because they act inside attention.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width = config.embedding_width or config.width
        deviation = initial_deviation(config)
        matrix = partial(random_matrix, columns=width, deviation=deviation, rngs=rngs)
        rows = config.max_positions + config.position_offset
        self.tokens = matrix(config.vocab_size, axes=("vocabulary", "width"))
        self.positions = matrix(rows, axes=(None, "width")) if config.has_last_position else None
        self.types = matrix(config.token_types) if config.token_types else None
        self.norm = norm_for(config, width) if config.embedding_norm else None
        self.projection = None if width == config.width else Dense(width, config.width, rngs=rngs)
        has_two_sides = config.decoder_embeddings and config.has_last_position
        self.target_positions = matrix(rows, axes=(None, "width")) if has_two_sides else None
        has_two_norms = config.decoder_embeddings and config.embedding_norm
        self.target_norm = norm_for(config, width) if has_two_norms else None

    @jax.named_scope("embeddings")
    def __call__(
        self,
        ids: Ids,
        positions: Int[Array, "#batch length"],
        types: Ids | None = None,
        *,
        is_target: bool = False,
        key: DropoutKey = None,
    ) -> Vectors:
        """Return the input vector of each token, after any norm, dropout and projection.

        Set `is_target` for the decoder of an encoder-decoder, which may have its own position
        embeddings and norm.
        """
        config = self.config
        norm = self.target_norm if is_target and config.decoder_embeddings else self.norm
        x = reduce(operator.add, self.terms(ids, positions, types, is_target).values())
        x = ops.dropout(x if norm is None else norm(x), config.dropout, key)
        return x if self.projection is None else self.projection(x)

    def terms(
        self, ids: Ids, positions: Int[Array, "#batch length"], types: Ids | None, is_target: bool
    ) -> dict[str, Float[Array, "#batch length width"]]:
        """Return the embeddings that are summed: "token", and any "type" and "position"."""
        config = self.config
        table = self.target_positions if is_target and config.decoder_embeddings else self.positions
        x = ops.embed(for_look_ups(self.tokens[...]), ids).astype(jnp.float32)
        width = x.shape[-1]
        terms = {"token": x * math.sqrt(width) if config.scale_embeddings else x}
        if self.types is not None:
            types = jnp.zeros_like(ids) if types is None else types
            terms["type"] = ops.embed(self.types[...], types)
        if config.positions == "sinusoidal":
            terms["position"] = ops.sinusoidal_positions(positions, width)
        elif config.positions == "sinusoidal_halves":
            terms["position"] = ops.sinusoidal_positions(positions, width)[..., in_halves(width)]
        elif table is not None:
            if (padding := config.padding_id) is not None:
                positions = without_padding(jnp.broadcast_to(positions, ids.shape), ids == padding)
            terms["position"] = ops.learned_positions(
                for_look_ups(table[...]), positions, offset=config.position_offset
            )
        return terms


class Logits(nnx.Module):
    """The logits `x E^T`, where `E` is the token embeddings if tied, or a table of their shape."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        table = partial(random_matrix, config.vocab_size, config.width, initial_deviation(config))
        self.tokens = None if config.tied_output else table(rngs, ("vocabulary", "width"))
        zeros = jnp.zeros(config.vocab_size)
        self.bias = nnx.Param(zeros, axes=("vocabulary",)) if config.output_bias else None

    @jax.named_scope("logits")
    def __call__(self, x: Hidden, embeddings: Embeddings) -> Float[Array, "*batch vocabulary"]:
        logits = unembed(*self.factors(x, embeddings), self.config.precision)
        logits = logits if self.bias is None else logits + self.bias[...]
        return ops.soft_cap(logits, self.config.logit_cap)

    def factors(self, x: Hidden, embeddings: Embeddings) -> tuple[Hidden, Array]:
        """Return the scaled vectors and the table `E`, whose product gives the logits."""
        table = embeddings.tokens if self.tokens is None else self.tokens
        return x / math.sqrt(self.config.width) if self.config.scale_output else x, table[...]
