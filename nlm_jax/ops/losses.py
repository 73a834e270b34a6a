"""Cross-entropy, also over a vocabulary too large to hold at once; and word2vec's stand-in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.config.architecture import Precision
from nlm_jax.ops.linear import matmul, unembed

LOGITS_AT_ONCE = 2**23
MOST_CHUNKS = 16  # each adds to the whole table's gradient


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], *, smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """-sum_k q_k log softmax(logits)_k, where q is 1 at the label.

    Label smoothing takes that share of q from the label, and spreads it evenly over all classes.
    """
    logits = logits.astype(jnp.float32)
    expected = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * logits.mean(-1)
    return jax.nn.logsumexp(logits, axis=-1) - expected


def negative_sampling_loss(
    vectors: Float[Array, "*batch centre width"],
    true: Float[Array, "*batch near width"],
    pairs: Bool[Array, "*batch centre near"],
    noise: Float[Array, "*batch drawn width"],
    negatives: int,
) -> Float[Array, ""]:
    """The sum over the `pairs` of -log s(v . u) - k E log s(-v . n), where s is the sigmoid.

    Mikolov et al. (2013) draw k words n for each pair. Here a row's pairs share all of its `noise`,
    which has the same expectation, and makes it one matrix product.
    """
    found = jax.nn.softplus(-matmul(vectors, true.mT, "float32"))
    mistaken = jax.nn.softplus(matmul(vectors, noise.mT, "float32")).mean(-1)
    return (found * pairs).sum() + negatives * (mistaken * pairs.sum(-1)).sum()


def vocabulary_loss(
    x: Float[Array, "batch length width"],
    table: Float[Array, "vocabulary width"],
    labels: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    *,
    smoothing: float = 0.0,
    precision: Precision = "float32",
) -> Float[Array, ""]:
    """The weighted sum of the cross-entropies of the logits x E^T, where E is the table.

    Those logits may be the largest array of a step, so many are computed a few positions at a time.
    """

    def loss(x: Array, table: Array, labels: Array, weights: Array) -> Array:
        logits = unembed(x, table, precision)
        return (cross_entropy(logits, labels, smoothing=smoothing) * weights).sum()

    chunks = min(labels.size * len(table) // LOGITS_AT_ONCE, MOST_CHUNKS, x.shape[1])
    if chunks < 2:
        return loss(x, table, labels, weights)

    def in_chunks(a: Array) -> Array:
        padding = [(0, 0), (0, -a.shape[1] % chunks), *[(0, 0)] * (a.ndim - 2)]
        return jnp.pad(a, padding).reshape(len(a), chunks, -1, *a.shape[2:]).swapaxes(0, 1)

    return _summed(loss, in_chunks(x), table, in_chunks(labels), in_chunks(weights))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(loss: Callable[..., Array], xs: Array, table: Array, *rest: Array) -> Array:
    return jax.lax.map(lambda chunk: loss(chunk[0], table, *chunk[1:]), (xs, *rest)).sum()


def _forward(loss: Callable[..., Array], xs: Array, table: Array, *rest: Array) -> Any:
    """Each chunk's gradients are taken while its logits are at hand, so none is computed twice."""

    def add(total: Array, chunk: Any) -> tuple[Array, Any]:
        value, (of_x, of_table) = jax.value_and_grad(loss, (0, 1))(chunk[0], table, *chunk[1:])
        return total + of_table, (value, of_x)

    of_table, each = jax.lax.scan(add, jnp.zeros_like(table), (xs, *rest))
    return each[0].sum(), (each[1], of_table)


def _backward(loss: Callable[..., Array], gradients: tuple[Array, Array], scale: Array) -> Any:
    return scale * gradients[0], scale * gradients[1], None, None


_summed.defvjp(_forward, _backward)
