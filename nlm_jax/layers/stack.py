"""Blocks one after another."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.kernels.bfloat16 import projections_saveable
from nlm_jax.kernels.blockwise import LONGEST_PLAIN
from nlm_jax.kernels.layer_loop import Output, Run, before_last, over_layers
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers.attention import Attention, KeysValues
from nlm_jax.layers.basic import initial_deviation, norm_for, random_matrix
from nlm_jax.layers.block import Block, Past, Source
from nlm_jax.layers.cache import KVCache, Sources, by_layer
from nlm_jax.layers.hooks import Hook, Hooks
from nlm_jax.layers.positions import Bias, Distances, Positions, tokens_at
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Indices, Vectors
from nlm_jax.parameters import ModuleType, dotted, of_layer, with_sown
from nlm_jax.runtime.sharding import rows_stay_split

# From a block, its input, its dropout key and its hook, to its output and anything else to keep.
Layer = Callable[[Block, Array, Any, Hook], Output]
# Taking the last block out of the loop copies its weights, and in training those of them all. On a
# CPU, one block's copy costs about as much as running this many tokens through it.
TOKENS_WORTH_A_COPY = 128


class Stack(nnx.Module):
    """A stack of Transformer blocks, followed by a final norm in a pre-norm model.

    The attribute `blocks` is a single `Block` in which every parameter has a leading axis of
    layers. Use `block` to get one layer.
    """

    hooks = Hooks()  # `capture` and `edit` set these on a copy.
    is_in_training = False  # The trainer sets this on its copy, whose loss may pass no key.

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key)))(keys)
        # With norms first, nothing else would normalise the last residual sum.
        self.final_norm = norm_for(config) if config.norm_first else None
        if config.positions == "relative":  # one table for all the layers
            shape = config.relative_buckets, config.heads
            self.distances = random_matrix(*shape, initial_deviation(config), rngs)
        elif config.positions == "disentangled":
            shape = 2 * config.relative_buckets, config.width
            self.distances = random_matrix(*shape, initial_deviation(config), rngs)
            self.distance_norm = norm_for(config)

    def __call__(
        self,
        x: Vectors,
        segments: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        source: Source | None = None,
        read: Indices | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch out width"]:
        """Return the last layer's vector for each token, or only for those at the indices `read`.

        Without `segments`, each row is one whole text. Values that the blocks `sow` are sown on the
        stack, with a leading axis of layers.
        """
        is_whole = segments is None and source is None
        segments = jnp.ones(x.shape[:2], int) if segments is None else segments
        config = self.config
        bias = self.position_bias(x.shape[1])
        if positions is not None and bias is not None:
            raise NlmError("Relative positions come from the tokens' order.\nLeave out positions.")

        def layer(block: Block, x: Array, key: Any, hook: Hook, read: Any = None) -> Output:
            block = configured(block, packed=False) if is_whole else block
            inputs = {"positions": positions, "source": source, "bias": bias, "read": read}
            x, sown = with_sown(block, rows_stay_split(x), segments, hook=hook, key=key, **inputs)
            return rows_stay_split(x), sown

        keys = None if key is None else split_key(key, config.layers)
        # No later block reads the last one's output, so it can skip the tokens that nobody wants.
        # A router counts the tokens, and so might a user's part or hook. Those are given them all.
        needs_all_tokens = config.replacements or config.experts or self.hooks
        is_training = key is not None
        copies = config.layers if is_training else 1
        tokens = Positions.of(segments, positions)
        is_worth_it = segments.size > TOKENS_WORTH_A_COPY * copies
        if read is not None and is_worth_it and not needs_all_tokens:
            stacked = self._stacked(keys)
            x = x.astype(config.stream_dtype)
            x, last = before_last(self._pure(layer, tokens), x, stacked, config, is_training)
            x, _ = self._pure(partial(layer, read=read), tokens)(x, last)
        else:
            x, sown = self._scan(layer, x, tokens, keys)
            x = tokens_at(x, read)
            # Sowing changes a module, which inference under `jax.jit` must not.
            if key is None and config.experts and not self.is_in_training:
                sown.pop("feed_forward_balancing", None)
            for name, variable in sown.items():
                values = variable.get_value()
                for value in values if isinstance(values, tuple) else [values]:
                    self.sow(type(variable), name, value)
        return self._output(x)

    def _output(self, x: Hidden) -> Hidden:
        return (x if self.final_norm is None else self.final_norm(x)).astype(jnp.float32)

    def _scan(
        self, layer: Layer, x: Array, tokens: Positions, keys: Any = None, layers: int | None = None
    ) -> Output:
        stacked = self._stacked(keys)
        x = x.astype(self.config.stream_dtype)
        count = self.config.layers if layers is None else layers
        run, is_training = self._pure(layer, tokens), keys is not None or self.is_in_training
        x, (kept, seen) = over_layers(run, x, stacked, self.config, count, is_training)
        self.hooks.found.update(seen)
        return x, kept

    def _stacked(self, keys: Any) -> list[Any]:
        """Return what is each layer's own: parameters, a dropout key, its index and a config."""
        configs = self._configs()
        numbers = [configs.index(self.config.of_layer(n)) for n in range(self.config.layers)]
        indices = jnp.arange(self.config.layers) if self.hooks else None
        kinds = jnp.array(numbers) if len(configs) > 1 else None
        return [nnx.state(self.blocks), keys, indices, kinds]

    def _configs(self) -> list[TransformerConfig]:
        """List each distinct config of a layer, such as a local and a global one."""
        return list(dict.fromkeys(map(self.config.of_layer, range(self.config.layers))))

    def _pure(self, layer: Layer, tokens: Positions) -> Run:
        """Make a layer a function of arrays, and choose what its backward pass keeps."""
        graph = nnx.graphdef(self.blocks)

        def run_as(config: TransformerConfig, x: Array, state: Any, key: Any, index: Any) -> Output:
            block = self._following(config, nnx.merge(graph, state))
            hook = Hook(self.hooks, index, tokens.ids, segments=tokens.segments)
            x, kept = layer(block, hook("residual_in", x), key, hook)
            return hook("residual", x), (kept, hook.seen)

        def run(x: Array, of_this_layer: Any) -> Output:
            *inputs, number = of_this_layer
            kinds = [partial(run_as, config) for config in self._configs()]
            if number is None:
                return kinds[0](x, *inputs)
            return jax.lax.switch(number, kinds, x, *inputs)

        if self.config.rematerialize is True:
            return jax.checkpoint(run)
        if keeps_only_projections(self.config, tokens.ids.shape[1]):
            # All but the projections is cheaper to compute again than to store and fetch.
            return jax.checkpoint(run, prevent_cse=False, policy=projections_saveable)
        return run

    def up_to(self, layers: int, x: Vectors, segments: Ids) -> Vectors:
        """Return each token's vector after the first `layers` blocks.

        The final norm is applied only if those are all the blocks.
        """
        if layers == self.config.layers:
            return self(x, segments)
        bias = self.position_bias(x.shape[1])

        def layer(block: Block, x: Array, _: None, hook: Hook) -> tuple[Array, None]:
            return with_sown(block, x, segments, bias=bias, hook=hook)[0], None

        return self._scan(layer, x, Positions.of(segments), None, layers)[0].astype(jnp.float32)

    def prefill(self, x: Vectors, positions: Positions, cache: KVCache) -> KVCache:
        """Run all the tokens of a prompt at once, and return the empty `cache` filled with them."""
        bias = self.position_bias(x.shape[1])

        def layer(block: Block, x: Array, _: None, hook: Hook) -> tuple[Array, KeysValues]:
            kept = block.keys_values(x, positions.ids)
            return with_sown(block, x, positions.segments, bias=bias, hook=hook)[0], kept

        return cache.with_prompt(self._scan(layer, x, positions)[1], positions)

    def read_source(self, source: Source) -> Sources:
        """Return each layer's cross-attention keys and values for `source`, for use in `step`."""
        project = nnx.vmap(lambda attention: attention.keys_values(source.context))
        keys_values = project(self.blocks.cross_attention)
        return Sources(by_layer(keys_values, self.config.key_heads), source.segments)

    def step(
        self, x: Float[Array, "batch 1 width"], cache: KVCache, sources: Sources | None = None
    ) -> tuple[Float[Array, "batch 1 width"], KVCache]:
        """Run one more token in each row, and return its final vector and the updated cache.

        The loop over layers is unrolled, since `scan` would copy each layer's weights for every
        token.
        """
        new = cache.next_positions()
        bias = self.position_bias(cache.slots, cache.slot[None])
        positions = cache.positions_with(new)
        layers = []
        for index, before in enumerate(cache.layers):
            block = self.block(index)
            hook = Hook(self.hooks, index, new.ids)
            x = hook("residual_in", x)
            layers.append(before.with_token(block.keys_values(x, new.ids), cache.slot))
            past = Past(layers[-1].joined(), positions)
            source = sources and Source(sources.layers[index].joined(), sources.segments)
            inputs = {"past": past, "source": source, "bias": bias, "hook": hook}
            x = hook("residual", with_sown(block, x, new.segments, positions=new.ids, **inputs)[0])
        return self._output(x), KVCache(tuple(layers), positions, cache.tokens + 1)

    def block(self, index: int) -> Block:
        """Return a copy of one layer's block, to call or inspect on its own."""
        index = range(self.config.layers)[index]  # JAX would clamp an index that is too large
        graph, parameters = nnx.split(self.blocks)
        block = nnx.merge(graph, of_layer(parameters, index))
        return self._following(self.config.of_layer(index), block)

    def _following(self, config: TransformerConfig, block: Block) -> Block:
        """Set only what differs from the stack, since a user's part may have its own config."""
        usual = vars(self.config)
        changes = {name: value for name, value in vars(config).items() if value != usual[name]}
        return configured(block, **changes) if changes else block

    def position_bias(
        self, length: int, queries: Int[Array, " query"] | None = None
    ) -> Bias | None:
        """Return the blocks' `bias` for rows of this length, or `None` if they take none.

        It is for all the tokens, or for those at the indices `queries`.
        """
        config = self.config
        if config.positions == "disentangled":
            return self._distances(length)
        if config.positions != "relative":
            return None
        keys = jnp.arange(length)
        queries = keys if queries is None else queries
        table = self.distances[...]
        return ops.relative_position_bias(
            table, queries, keys, causal=config.causal, max_distance=config.relative_distance
        )

    def _distances(self, length: int) -> Distances:
        """Return only the buckets that rows of this length reach, as each layer projects all."""
        config = self.config
        indices = jnp.arange(length)
        sizes = config.relative_buckets, config.relative_distance
        buckets = ops.distance_buckets(np.arange(1 - length, length), *sizes)
        vectors = self.distance_norm(self.distances[...][buckets[0] : buckets[-1] + 1])
        behind = indices[:, None] - indices
        return Distances(vectors, jnp.asarray(buckets - buckets[0])[behind + length - 1])


def stacks_by_path(module: nnx.Module) -> dict[str, Stack]:
    """Find each stack within a module, by its dotted path."""
    return {
        dotted(path): each for path, each in nnx.iter_modules(module) if isinstance(each, Stack)
    }


def keeps_only_projections(config: TransformerConfig, length: int) -> bool:
    """Say whether a block that is not wholly rematerialised recomputes all but its matmuls."""
    is_plain = config.attention_kernel == "blockwise" and length <= LONGEST_PLAIN
    return bool(config.rematerialize) and is_plain


def configured(module: ModuleType, **changes: Any) -> ModuleType:
    """Return a copy of a module with these fields changed in the config of each of its layers.

    The changes must fit the parameters, which the copy shares. What the copy sows stays on it.
    """
    copy = nnx.clone(module, variables=False)
    layer: Any
    for _, layer in nnx.iter_modules(copy):
        if isinstance(getattr(layer, "config", None), TransformerConfig):
            layer.config = dataclasses.replace(layer.config, **changes)
        if isinstance(layer, Attention) and "precision" in changes:
            for projection in (layer.query, layer.key, layer.value, layer.output):
                projection.precision = changes["precision"]
    return copy
