"""The table of Vaswani et al. (2017): each kind of layer's cost, sequential steps and path length.

As in the table, attention is counted without its projections. The lengths lie on both sides of
the width, where the table's n² d and n d² change places.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments.results import record
from nlm_jax import layers, ops
from nlm_jax.kernels.blockwise import chunks, neighbourhoods

WIDTH, KERNEL, WINDOW = 512, 3, 16
LENGTHS, PATH_LENGTHS = (32, 128, 512, 2048, 8192), (32, 64, 128, 256)
Layer = Callable[[jax.Array], jax.Array]
RECURRENT = layers.Recurrent(WIDTH, WIDTH, "plain", rngs=nnx.Rngs(0))


def self_attention(x: jax.Array) -> jax.Array:
    return ops.multi_head_attention(x / 8, x, x, heads=1)  # so that no weight rounds to zero


def restricted(x: jax.Array) -> jax.Array:
    """Each chunk of queries is scored against the chunks beside it, as in a model with a window."""
    places = jnp.arange(1, x.shape[1] + 1)[None]
    near = partial(neighbourhoods, size=WINDOW, causal=False)
    visible = ops.distance_mask(chunks(places, WINDOW), near(places), window=WINDOW)
    visible &= (near(places) != 0)[..., None, :]
    mixed = ops.multi_head_attention(chunks(x / 8, WINDOW), near(x), near(x), visible, heads=1)
    return mixed.reshape(x.shape)


def convolution(dilation: int = 1) -> Layer:
    return layers.Convolution(WIDTH, KERNEL, dilation=dilation, rngs=nnx.Rngs(0))


def one_recurrent_step(h: jax.Array) -> jax.Array:
    """Every token's state from its predecessor's: what one step of the loop can pass on."""
    before = jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1]
    return RECURRENT.step(jnp.zeros_like(h), (before,))[0]


def products(program: Any) -> tuple[int, int]:
    """The FLOPs of a traced program's matrix products, and the most of them in one chain."""
    flops, chains = 0, defaultdict[int, int](int)
    for equation in program.eqns:
        own, chain = 0, 0
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            own, chain = 2 * terms * equation.outvars[0].aval.size, 1
        elif inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
            own, chain = (n * equation.params.get("length", 1) for n in products(inner))
        flops, before = flops + own, max((chains[id(v)] for v in equation.invars), default=0)
        chains.update(dict.fromkeys(map(id, equation.outvars), before + chain))
    return flops, max(chains.values(), default=0)


def cost(layer: Layer, length: int) -> dict[str, float]:
    x = jax.ShapeDtypeStruct((1, length, WIDTH), jnp.float32)
    flops, sequential = products(jax.make_jaxpr(lambda x: layer(x))(x))
    return {"flops": flops, "sequential": sequential}


def path_length(layer_at: Callable[[int], Layer], length: int) -> int:
    """The layers, or steps, until the last token's Jacobian with respect to the first is not 0."""
    x, direction = jax.random.normal(jax.random.key(0), (2, 1, length, WIDTH))
    reached, depth = np.arange(length) == 0, 0
    while not reached[-1]:
        # A fresh direction each time, since a long product of Jacobians would round to zero.
        _, moved = jax.jvp(layer_at(depth), (x,), (direction * reached[:, None],))
        reached, depth = np.asarray(moved[0] != 0).any(-1), depth + 1
    return depth


def fitted(lengths: tuple[int, ...], values: list[float]) -> dict[str, Any]:
    """With the exponent of the power law that fits them best."""
    exponent = float(np.polyfit(np.log(lengths), np.log(values), 1)[0])
    return {"lengths": lengths, "values": values, "exponent": exponent}


def measure(layer: Layer, layer_at: Callable[[int], Layer] | None = None) -> dict[str, Any]:
    costs = [cost(layer, length) for length in LENGTHS]
    paths = [path_length(layer_at or (lambda _: layer), length) for length in PATH_LENGTHS]
    found = {name: fitted(LENGTHS, [each[name] for each in costs]) for name in costs[0]}
    return found | {"path": fitted(PATH_LENGTHS, paths)}


if __name__ == "__main__":
    results = {
        "self-attention": measure(self_attention),
        "recurrent": measure(RECURRENT, lambda _: one_recurrent_step),
        "convolutional": measure(convolution()),
        "dilated convolutional": measure(convolution(2), lambda n: convolution(2**n)),
        "restricted self-attention": measure(restricted),
    }
    sizes = {"width": WIDTH, "kernel": KERNEL, "window": WINDOW, "seed": 0}
    record("complexity", sizes | {"layers": results})
