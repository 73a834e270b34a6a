"""Blocks one after another, as a loop that compiles once whatever the depth."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.attention import KeysValues
from nlm_jax.layers.basic import Norm, initial_deviation, random_matrix
from nlm_jax.layers.block import Block, Places, Source
from nlm_jax.layers.cache import Cache, Sources, by_layer
from nlm_jax.layers.watching import Look, watch
from nlm_jax.ops.kernels import LONGEST_PLAIN
from nlm_jax.ops.noise import split_key
from nlm_jax.parameters import of_layer
from nlm_jax.sharding import rows_stay_split

# Taking the last block out of the loop copies its weights, and in training those of them all. On a
# CPU, one block's copy costs about as much as running this many tokens through it.
TOKENS_WORTH_A_COPY = 128


class Stack(nnx.Module):
    """`blocks` is one Block whose every parameter has a leading axis of layers."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key)))(keys)
        # With norms first, nothing else would normalise the last residual sum.
        self.final_norm = Norm(config) if config.norm_first else None
        if config.positions == "relative":  # one table for all the layers
            shape = config.relative_buckets, config.heads
            self.distances = random_matrix(*shape, initial_deviation(config), rngs)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        *,
        source: Source | None = None,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """The last layer's vector of each token, or only of those at the indices `read`."""
        graph, parameters = nnx.split(self.blocks)
        keys = None if key is None else split_key(key, self.config.layers)
        bias = self._bias(x.shape[1])

        def run(x: Array, layer: Any, read: Array | None = None) -> tuple[Array, None]:
            parameters, key = layer
            block = nnx.merge(graph, parameters)
            x = block(rows_stay_split(x), segments, source=source, bias=bias, read=read, key=key)
            return rows_stay_split(x), None

        if self.config.rematerialize:
            run = jax.checkpoint(run)
        elif self.config.attention_kernel == "blockwise" and x.shape[1] <= LONGEST_PLAIN:
            # All but the projections is cheaper to compute again than to store and fetch.
            policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
            run = jax.checkpoint(run, prevent_cse=False, policy=policy)

        # No later block looks at the last one's output, so it can skip the tokens nobody reads.
        layers = self.config.layers
        if read is None or segments.size <= TOKENS_WORTH_A_COPY * (1 if key is None else layers):
            x, _ = jax.lax.scan(run, x, (parameters, keys))
            x = x if read is None else jnp.take_along_axis(x, read[..., None], axis=1)
        elif key is None:  # indexing copies no stack, though its gradient would

            def layer(index: Array | int) -> tuple[Any, None]:
                return of_layer(parameters, index), None

            x, _ = jax.lax.scan(lambda x, index: run(x, layer(index)), x, jnp.arange(layers - 1))
            x, _ = run(x, layer(layers - 1), read)
        else:
            early, last = _split_off_last((parameters, keys))
            x, _ = jax.lax.scan(run, x, early)
            x, _ = run(x, last, read)
        return x if self.final_norm is None else self.final_norm(x)

    def up_to(
        self,
        layer: int,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
    ) -> Float[Array, "batch length width"]:
        """Each token's vector after so many blocks. Only the last is followed by the final norm."""
        if layer == self.config.layers:
            return self(x, segments)
        graph, parameters = nnx.split(self.blocks)
        bias = self._bias(x.shape[1])

        def run(x: Array, parameters: Any) -> tuple[Array, None]:
            return nnx.merge(graph, parameters)(x, segments, bias=bias), None

        return jax.lax.scan(run, x, jax.tree.map(lambda stacked: stacked[:layer], parameters))[0]

    def read_prompt(
        self, x: Float[Array, "batch length width"], places: Places, cache: Cache
    ) -> Cache:
        """Fill an empty cache with all the tokens of a prompt at once."""
        graph, parameters = nnx.split(self.blocks)
        bias = self._bias(x.shape[1])

        def run(x: Array, parameters: Any) -> tuple[Array, KeysValues]:
            block = nnx.merge(graph, parameters)
            seen = block.keys_values(x, places)
            return block.update(x, seen, places, bias=bias), seen

        return cache.with_prompt(jax.lax.scan(run, x, parameters)[1], places)

    def read_source(self, source: Source) -> Sources:
        """The source as each layer's cross-attention keys and values, for `step`."""
        project = nnx.vmap(lambda attention: attention.keys_values(source.context))
        seen = project(self.blocks.cross_attention)
        return Sources(by_layer(seen, self.config.key_heads), source.segments)

    def step(
        self, x: Float[Array, "batch 1 width"], cache: Cache, sources: Sources | None = None
    ) -> tuple[Float[Array, "batch 1 width"], Cache]:
        """The last layer's vector of one more token in each row, and the cache with it added.

        This loop is unrolled, since `scan` would copy each layer's weights for every token.
        """
        own, bias = cache.next_place(), self._bias(cache.slots, cache.slot[None])
        places, layers = cache.places_with(own), []
        for index, before in enumerate(cache.layers):
            block = self.block(index)
            layers.append(before.with_token(block.keys_values(x, own), cache.slot))
            source = sources and Source(sources.layers[index].joined(), sources.segments)
            x = block.update(x, layers[-1].joined(), places, own=own, source=source, bias=bias)
        x = x if self.final_norm is None else self.final_norm(x)
        return x, Cache(tuple(layers), places, cache.tokens + 1)

    def trace(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        source: Source | None = None,
    ) -> tuple[Float[Array, "layers batch length width"], list[Look]]:
        """Each block's output; and its self-attention, then any cross-attention, by layer."""
        graph, parameters = nnx.split(self.blocks)
        places, bias = Places(segments, ops.segment_positions(segments)), self._bias(x.shape[1])

        def run(x: Array, parameters: Any) -> tuple[Array, Any]:
            block, looks = nnx.merge(graph, parameters), list[Look]()
            for attention in (block.attention, *([block.cross_attention] if source else [])):
                watch(attention, looks.append)
            seen = block.keys_values(x, places)
            x = block.update(x, seen, places, own=places, source=source, bias=bias)
            return x, (x, looks)

        return jax.lax.scan(run, x, parameters)[1]

    def block(self, index: int) -> Block:
        """A copy of one layer's block, to call or inspect on its own."""
        index = range(self.config.layers)[index]  # JAX would clamp an index that is too large
        graph, parameters = nnx.split(self.blocks)
        return nnx.merge(graph, of_layer(parameters, index))

    def _bias(
        self, length: int, queries: Int[Array, " query"] | None = None
    ) -> Float[Array, "heads query length"] | None:
        """For all tokens, or those at `queries`. In one text, indices differ as positions do."""
        config = self.config
        if config.positions != "relative":
            return None
        keys = jnp.arange(length)
        return ops.relative_position_bias(
            self.distances[...],
            keys if queries is None else queries,
            keys,
            causal=config.causal,
            max_distance=config.relative_distance,
        )


def _split_off_last(layers: Any) -> tuple[Any, Any]:
    leaves, tree = jax.tree.flatten(layers)
    # The gradient of a split is one concatenation. That of two slices is two paddings and a sum.
    parts = [jax.lax.split(leaf, [len(leaf) - 1, 1]) for leaf in leaves]
    early, last = [part[0] for part in parts], [part[1][0] for part in parts]
    return jax.tree.unflatten(tree, early), jax.tree.unflatten(tree, last)
