"""Losses for each example. The caller weighs and sums them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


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
