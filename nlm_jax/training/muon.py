"""Muon (Jordan et al. 2024): momentum, orthogonalised one matrix at a time."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from nlm_jax.config.architecture import Precision
from nlm_jax.config.run import OptimConfig
from nlm_jax.errors import listing
from nlm_jax.ops.linear import matmul
from nlm_jax.parameters import Parameters
from nlm_jax.runtime.sharding import Shardings, on_whole_matrices

Matrices = Float[Array, "*stack rows columns"]
COEFFICIENTS = 3.4445, -4.775, 2.0315
ITERATIONS = 5
# At this RMS an update is as large as AdamW's, so that one rate suits both (Liu et al. 2025).
RMS = 0.2
DECAY = 0.95  # of the mean of each neuron's squared updates
TINY = 1e-12
STACKED = re.compile(r"(stack|encoder|decoder)\.blocks\.\D")
# Tables that are read by rows, output layers, and stacks of vectors.
NOT_HIDDEN = re.compile(
    r"(^|\.)(\w*embedding|embed\w*|emb|unembed\w*|wte|wpe|lm_head|logits|head\.output)(\.kernel)?$"
    r"|(tokens|positions|types|distances|table|bias|scale)$"
)


def is_orthogonalised(name: str, array: Any, pattern: str | None) -> bool:
    """Tell a hidden matrix. The first axis of a block's parameter counts the layers."""
    if pattern:
        return array.ndim > 1 and bool(re.search(pattern, name))
    return array.ndim > (2 if STACKED.search(name) else 1) and not NOT_HIDDEN.search(name)


def describe(parameters: Parameters, pattern: str | None) -> str:
    names: dict[bool, list[str]] = {True: [], False: []}
    for name, array in parameters.items():
        names[is_orthogonalised(name, array, pattern)].append(".".join(name.split(".")[-3:]))
    matrices, others = (listing(dict.fromkeys(names[key]), 8) or "nothing" for key in (True, False))
    return f"Muon updates {matrices}. Adam updates {others}."


def muon(
    config: OptimConfig,
    precision: Precision,
    shardings: Shardings,
    then: Sequence[optax.GradientTransformation] = (),
) -> optax.GradientTransformation:
    """Orthogonalise the updates of the hidden matrices, and use Adam for the rest."""

    def labels(parameters: Parameters) -> dict[str, str]:
        each = (
            (name, is_orthogonalised(name, a, config.muon_on)) for name, a in parameters.items()
        )
        return {name: "muon" if is_hidden else "adam" for name, is_hidden in each}

    def each_layer(updates: Parameters) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), updates)

    def orthogonalise(updates: Parameters, _: Any) -> Parameters:
        return jax.tree.map_with_path(
            lambda path, x: _update(x, precision, shardings.get(path[0].key)), updates
        )

    assert config.beta2 is not None
    # With no iterations of its own, this gives the momentum with a Frobenius norm of 1.
    momentum = optax.contrib.scale_by_muon(
        ns_steps=0, eps=config.eps, weight_dimension_numbers=each_layer
    )
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps, nesterov=True)
    hidden = optax.chain(momentum, optax.stateless(orthogonalise), *then)
    return optax.partition({"muon": hidden, "adam": adam}, labels)


def normuon(
    config: OptimConfig, precision: Precision, shardings: Shardings
) -> optax.GradientTransformation:
    """Follow Muon, and then give each neuron an update of the same size (Li et al. 2025).

    An oblong matrix can be orthogonal only along its shorter side, which leaves some neurons of its
    longer side with far larger updates than others.
    """

    def by_neuron(x: Matrices) -> Float[Array, "*stack #rows #columns"]:
        shorter = -2 if x.shape[-1] >= x.shape[-2] else -1
        return jnp.square(x.astype(jnp.float32)).mean(shorter, keepdims=True)

    def evened(x: Matrices, squares: Array) -> Matrices:
        x = x * jax.lax.rsqrt(squares + TINY)
        return RMS * x * jax.lax.rsqrt(jnp.square(x).mean((-2, -1), keepdims=True) + TINY)

    def start(parameters: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(by_neuron(x)), parameters)

    def update(updates: Any, squares: Any, _: Any = None) -> tuple[Any, Any]:
        squares = optax.tree.update_moment(jax.tree.map(by_neuron, updates), squares, DECAY, 1)
        return jax.tree.map(evened, updates, squares), squares

    return muon(config, precision, shardings, [optax.GradientTransformation(start, update)])


def _update(momentum: Matrices, precision: Precision, sharding: NamedSharding | None) -> Matrices:
    iterate, x = partial(newton_schulz, precision=precision), momentum.astype(precision)
    x = iterate(x) if sharding is None else on_whole_matrices(iterate, x, sharding)
    return RMS * math.sqrt(max(x.shape[-2:])) * x.astype(momentum.dtype)


def newton_schulz(x: Matrices, precision: Precision) -> Matrices:
    """Move singular values from at most 1 to about 1, by X <- a X + (b A + c A^2) X, A = X X^T."""
    if x.shape[-2] > x.shape[-1]:  # A is then the smaller of the two products.
        return newton_schulz(x.mT, precision).mT
    a, b, c = COEFFICIENTS
    product = partial(matmul, precision=precision, dtype=precision)

    def iteration(_: Array, x: Matrices) -> Matrices:
        gram = product(x, x.mT)
        polynomial = _sum(b, gram, c, product(gram, gram))
        return _sum(a, x, 1, product(polynomial, x))

    return jax.lax.fori_loop(0, ITERATIONS, iteration, x)


def _sum(a: float, x: Matrices, b: float, y: Matrices) -> Matrices:
    """Return a X + b Y. It is taken in float32, since bfloat16 would round the coefficients."""
    return (a * x.astype(jnp.float32) + b * y.astype(jnp.float32)).astype(x.dtype)
