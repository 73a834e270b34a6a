"""Blocks one after another, as a loop that compiles once whatever the depth."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import Norm
from nlm_jax.layers.block import Block
from nlm_jax.ops.noise import split_key

# Taking the last block out of the loop copies the weights of them all. On a CPU, one block's copy
# costs about as much as running this many tokens through it.
TOKENS_WORTH_A_COPY = 128


class Stack(nnx.Module):
    """`blocks` is one Block whose every parameter has a leading axis of layers."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key)))(keys)
        # With norms first, nothing else would normalise the last residual sum.
        self.final_norm = Norm(config) if config.norm_first else None

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segments: Int[Array, "batch length"],
        *,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """The last layer's vector of each token, or only of those at the indices `read`."""
        graph, parameters = nnx.split(self.blocks)
        keys = None if key is None else split_key(key, self.config.layers)

        def run(x: Array, layer: Any, read: Array | None = None) -> tuple[Array, None]:
            parameters, key = layer
            return nnx.merge(graph, parameters)(x, segments, read=read, key=key), None

        if read is not None and segments.size > TOKENS_WORTH_A_COPY * self.config.layers:
            # No later block looks at the last one's output, so it skips the tokens nobody reads.
            early, last = _split_off_last((parameters, keys))
            x, _ = jax.lax.scan(run, x, early)
            x, _ = run(x, last, read)
        else:
            x, _ = jax.lax.scan(run, x, (parameters, keys))
            x = x if read is None else jnp.take_along_axis(x, read[..., None], axis=1)
        return x if self.final_norm is None else self.final_norm(x)

    def block(self, index: int) -> Block:
        """A copy of one layer's block, to call or inspect on its own."""
        index = range(self.config.layers)[index]  # JAX would clamp an index that is too large
        graph, parameters = nnx.split(self.blocks)
        return nnx.merge(graph, jax.tree.map(lambda stacked: stacked[index], parameters))


def _split_off_last(layers: Any) -> tuple[Any, Any]:
    leaves, tree = jax.tree.flatten(layers)
    # The gradient of a split is one concatenation. That of two slices is two paddings and a sum.
    parts = [jax.lax.split(leaf, [len(leaf) - 1, 1]) for leaf in leaves]
    early, last = [part[0] for part in parts], [part[1][0] for part in parts]
    return jax.tree.unflatten(tree, early), jax.tree.unflatten(tree, last)
