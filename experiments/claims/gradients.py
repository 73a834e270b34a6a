"""How large is a gradient that comes from far back, or from far above? With random weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments.claims import SEEDS
from experiments.results import record
from nlm_jax import layers, ops
from nlm_jax.models import TransformerConfig

WIDTH, LENGTH, DEPTH = 64, 128, 48
SHAPE = {"width": WIDTH, "heads": 4, "feed_forward_width": 4 * WIDTH, "norm_epsilon": 1e-5}
OVER_DISTANCE: dict[str, Callable[[nnx.Rngs], Any]] = {
    "rnn": lambda rngs: layers.Recurrent(WIDTH, WIDTH, "plain", rngs=rngs),
    "lstm": lambda rngs: layers.Recurrent(WIDTH, WIDTH, "lstm", rngs=rngs),
    "transformer": lambda rngs: layers.Stack(TransformerConfig(layers=2, **SHAPE), rngs=rngs),
}


def sizes(gradient: jax.Array) -> np.ndarray:
    """The norm of each slice. In float64, since the square of a vanishing gradient is smaller."""
    return np.linalg.norm(np.asarray(gradient, np.float64).reshape(len(gradient), -1), axis=1)


def by_distance(make: Callable[[nnx.Rngs], Any]) -> Callable[[jax.Array], jax.Array]:
    """The gradient of the last output, along a random direction, for each input from the last."""

    def gradient(key: jax.Array) -> jax.Array:
        layer, (x, direction) = make(nnx.Rngs(key)), jax.random.normal(key, (2, 8, LENGTH, WIDTH))
        whole = jnp.ones((8, LENGTH), int)
        found = jax.grad(lambda x: (layer(x, whole) * direction)[:, -1].sum())(x)
        return found.swapaxes(0, 1)[::-1]

    return gradient


def by_depth(residual: bool, norm_first: bool) -> Callable[[jax.Array], tuple[jax.Array, ...]]:
    """That of a cross-entropy on random labels, for each block's first feed-forward matrix.

    Also how far each block's outputs lie from their text's mean, as a share of their size.
    """

    def around(sublayer: Callable, norm: Callable, x: jax.Array) -> jax.Array:
        y = sublayer(norm(x) if norm_first else x) + residual * x
        return y if norm_first else norm(y)

    def gradient(key: jax.Array) -> tuple[jax.Array, ...]:
        config = TransformerConfig(layers=DEPTH, **SHAPE)  # so all four start from one draw
        graph, parameters = nnx.split(layers.Stack(config, rngs=nnx.Rngs(key)).blocks)
        x = jax.random.normal(key, (8, 16, WIDTH))
        labels = jax.random.randint(key, (8, 16), 0, WIDTH)

        def run(x: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
            block = nnx.merge(graph, own)
            x = around(lambda x: block.attention(x, x), block.attention_norm, x)
            x = around(block.feed_forward, block.feed_forward_norm, x)
            return x, (x - x.mean(1, keepdims=True)) / jnp.linalg.norm(x)

        def loss(parameters: Any) -> tuple[jax.Array, jax.Array]:
            top, spread = jax.lax.scan(run, x, parameters)
            return ops.cross_entropy(layers.Norm(config)(top), labels).mean(), spread

        found, spread = jax.grad(loss, has_aux=True)(parameters)
        return found["feed_forward"]["up"]["kernel"][...], spread

    return gradient


def over_seeds(measure: Callable[[jax.Array], Any]) -> Any:
    """The median sizes of each array that it gives."""
    compiled = jax.jit(measure)
    runs = [jax.tree.map(sizes, compiled(jax.random.key(seed))) for seed in SEEDS]
    return jax.tree.map(lambda *each: np.median(each, axis=0).tolist(), *runs)


if __name__ == "__main__":
    distance = {name: over_seeds(by_distance(make)) for name, make in OVER_DISTANCE.items()}
    depth, spread = {}, {}
    for norm in ("pre", "post"):
        for name in (f"{norm}-norm", f"{norm}-norm without residuals"):
            depth[name], spread[name] = over_seeds(by_depth("without" not in name, norm == "pre"))
    found = {"distance": distance, "depth": depth, "spread": spread}
    record("gradients", {"width": WIDTH, "seeds": SEEDS} | found)
