"""The kernels other than attention, each beside a plain way to the same result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nlm_jax import ops
from nlm_jax.config.architecture import Precision
from nlm_jax.kernels import chunked_loss
from nlm_jax.ops.losses import vocabulary_loss
from nlm_jax.training import muon

VOCABULARY = 8191  # which is no whole number of tiles


def relative_error(found: Any, expected: Any) -> float:
    """Return the norm of the difference between two trees, as a share of the second one's."""
    ours, true = (
        np.concatenate([np.asarray(a, np.float64).ravel() for a in jax.tree.leaves(tree)])
        for tree in (found, expected)
    )
    return float(np.linalg.norm(ours - true) / np.linalg.norm(true))


def largest_of(found: Any, expected: Any) -> float:
    """Return the largest relative error of several results, whose sizes may differ widely."""
    return float(np.max([relative_error(*pair) for pair in zip(found, expected, strict=True)]))


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    draws = np.random.default_rng(0)
    return [draws.standard_normal(shape, np.float32) for shape in shapes]


def matmul_error(precision: Precision) -> float:
    x, kernel, direction = _normal((200, 264), (264, 136), (200, 136))

    @jax.jit
    def with_gradients(x: Array, kernel: Array, direction: Array) -> list[Array]:
        y, backward = jax.vjp(lambda *both: ops.linear(*both, precision=precision), x, kernel)
        return [y, *backward(direction.astype(y.dtype))]

    expected = x @ kernel, direction @ kernel.T, x.T @ direction
    return largest_of(with_gradients(x, kernel, direction), expected)


def loss_error(precision: Precision) -> float:
    """Compare the chunked loss with that of all the logits, for enough tokens to make chunks."""
    length = 2 * chunked_loss.logits_at_once(jax.default_backend()) // VOCABULARY // 8 + 1
    x, table = _normal((8, length, 16), (VOCABULARY, 16))
    labels = np.random.default_rng(0).integers(VOCABULARY, size=(8, length))
    weights = (labels % 5 != 0).astype(np.float32)

    def chunked(x: Array, table: Array, labels: Array, weights: Array) -> Array:
        return vocabulary_loss(x, table, labels, weights, smoothing=0.1, precision=precision)

    def plain(x: Array, table: Array, labels: Array, weights: Array) -> Array:
        logits = jnp.matmul(x, table.T, precision="highest")
        return (ops.cross_entropy(logits, labels, smoothing=0.1) * weights).sum()

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(x / 4, table, labels, weights))
        for loss in (chunked, plain)
    )
    return largest_of(found, expected)


def muon_error(precision: Precision) -> float:
    """Compare the iterations with what their polynomial does to each singular value."""
    (x,) = _normal((3, 96, 40))
    x /= np.linalg.norm(x, axis=(1, 2), keepdims=True)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    a, b, c = muon.COEFFICIENTS
    for _ in range(muon.ITERATIONS):
        values = a * values + b * values**3 + c * values**5
    found = jax.jit(muon.newton_schulz, static_argnums=1)(x.astype(precision), precision)
    return relative_error(found, left * values[:, None] @ right)


CHECKS: dict[str, Callable[[Any], float]] = {
    "matmul": matmul_error,
    "chunked loss": loss_error,
    "Muon's iterations": muon_error,
}
