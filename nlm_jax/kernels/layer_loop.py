"""The loop over a stack's layers: as a `scan`, which compiles once, or unrolled.

A `scan` copies each layer's weights out of their stack, and copies what its backward pass needs
into a stack and out again. Unrolling saves those copies, but takes longer to compile.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.parameters import is_unstacked, of_layer
from nlm_jax.runtime.sharding import platform

Output = tuple[Array, Any]  # a layer's output, and anything else to keep
Run = Callable[[Array, Any], Output]  # from a layer's input and its part of what is stacked
# On a GPU, the copies are a third of a narrow model's memory traffic. Wider matmuls hide them.
MOST_UNROLLED = {"layers": 32, "width": 2048}
# On a CPU they are a sixth of a training step. A narrower model would take longer to compile than
# it saves, and so would a pass without gradients.
NARROWEST_ON_A_CPU = 384


def is_unrolled(config: TransformerConfig, platform: str, is_training: bool = True) -> bool:
    """Say whether a model's loop over stacked layers is unrolled on this platform."""
    is_small = all(getattr(config, name) <= most for name, most in MOST_UNROLLED.items())
    gains_on_a_cpu = platform == "cpu" and is_training and config.width >= NARROWEST_ON_A_CPU
    return (platform == "gpu" or gains_on_a_cpu) and is_small and config.rematerialize is not True


def over_layers(
    run: Run, x: Array, stacked: Any, config: TransformerConfig, count: int, is_training: bool
) -> Output:
    """Run the first `count` layers, and return what `jax.lax.scan` would."""
    if count and _unrolls(config, stacked, is_training):
        x, kept = _unrolled(run, x, _unstacked(stacked)[:count])
        return x, jax.tree.map(lambda *each: jnp.stack(each), *kept)
    first = jax.tree.map(lambda a: a[:count], stacked, is_leaf=is_unstacked)
    return jax.lax.scan(run, x, first)


def before_last(
    run: Run, x: Array, stacked: Any, config: TransformerConfig, is_training: bool
) -> Output:
    """Run all but the last layer, and return that one's input and its part of what is stacked."""
    if _unrolls(config, stacked, is_training):
        *early, last = _unstacked(stacked)
        return _unrolled(run, x, early)[0], last
    leaves, tree = jax.tree.flatten(stacked)
    count = len(leaves[0]) - 1
    if not is_training:  # Indexing copies no stack, though its gradient would.
        x, _ = jax.lax.scan(lambda x, at: run(x, of_layer(stacked, at)), x, jnp.arange(count))
        return x, of_layer(stacked, count)
    # The gradient of a split is one concatenation. That of two slices is two paddings and a sum.
    parts = [jax.lax.split(leaf, [count, 1]) for leaf in leaves]
    x, _ = jax.lax.scan(run, x, jax.tree.unflatten(tree, [part[0] for part in parts]))
    return x, jax.tree.unflatten(tree, [part[1][0] for part in parts])


def _unrolls(config: TransformerConfig, stacked: Any, is_training: bool) -> bool:
    has_views = any(map(is_unstacked, jax.tree.leaves(stacked, is_unstacked)))
    return has_views or is_unrolled(config, platform(), is_training)


def _unrolled(run: Run, x: Array, layers: list[Any]) -> tuple[Array, list[Any]]:
    """Run the layers in a Python loop, which traces one of them for all."""
    run = jax.jit(run)
    kept = []
    for number, layer in enumerate(layers):
        with jax.named_scope(f"layer_{number}"):
            x, more = run(x, layer)
        kept.append(more)
    return x, kept


def _unstacked(stacked: Any) -> list[Any]:
    leaves, tree = jax.tree.flatten(stacked, is_unstacked)
    layers = (leaf.layers if is_unstacked(leaf) else jnp.unstack(leaf) for leaf in leaves)
    return [jax.tree.unflatten(tree, layer) for layer in zip(*layers, strict=True)]
