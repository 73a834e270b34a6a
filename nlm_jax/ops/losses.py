"""Cross-entropy, also over a vocabulary too large to hold at once; and word2vec's stand-in."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.config.architecture import IGNORED, Precision
from nlm_jax.errors import NlmError
from nlm_jax.kernels.chunked_loss import OutputLayer, in_chunks, in_whole_tiles
from nlm_jax.ops.linear import matmul, unembed
from nlm_jax.ops.norms import soft_cap


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], *, smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """Return the cross-entropy, `-sum_k q_k log softmax(logits)_k`, where `q` is one-hot.

    Label smoothing takes the share `smoothing` of `q` from the label, and spreads it evenly over
    all classes. The label -100 has no loss, as in PyTorch. Any other that is not a class is an
    error, or NaN under `jit`.
    """
    logits = logits.astype(jnp.float32)
    classes = logits.shape[-1]
    if not isinstance(labels, jax.core.Tracer):
        known = np.asarray(labels)
        if (outside := known[((known < 0) | (known >= classes)) & (known != IGNORED)]).size:
            raise NlmError(f"The label {outside[0]} is not one of {classes} classes.")
    # This is logits[label], whose own gradient would be a scatter into a copy of all the logits.
    expected = logits.sum(-1, where=labels[..., None] == jnp.arange(classes))
    expected = jnp.where((labels >= 0) & (labels < classes), expected, jnp.nan)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * logits.mean(-1)
    return jnp.where(labels == IGNORED, 0, jax.nn.logsumexp(logits, axis=-1) - expected)


def z_loss(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch"]:
    """Return `log^2 Z`, where `Z` is the softmax's normaliser (Chowdhery et al. 2022).

    Adding one number to all the logits changes no probability, so nothing else stops their drift.
    """
    return jnp.square(jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1))


def negative_sampling_loss(
    vectors: Float[Array, "*batch centre width"],
    true: Float[Array, "*batch near width"],
    pairs: Bool[Array, "*batch centre near"],
    noise: Float[Array, "*batch drawn width"],
    negatives: int,
) -> Float[Array, ""]:
    """Return word2vec's loss, the sum over `pairs` of `-log s(v . u) - k E log s(-v . n)`.

    Here `s` is the sigmoid and `k` is `negatives`. Mikolov et al. (2013) draw `k` noise words `n`
    for each pair. Here the pairs of a row share all of its `noise`, which has the same expectation
    and takes one matmul.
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
    bias: Float[Array, " vocabulary"] | None = None,
    smoothing: float = 0.0,
    cap: float | None = None,
    z_weight: float = 0.0,
    precision: Precision = "float32",
) -> Float[Array, ""]:
    """Return the weighted sum of the cross-entropies of the logits `x E^T + b`.

    `E` is the `table` and `b` is the `bias`. The loss is computed for a chunk of positions at a
    time, since all the logits together may be the largest array of a training step.

    `cap` is that of `soft_cap`. With `z_weight`, so much of `z_loss` is added to the gradient, but
    not to the value, which stays comparable between runs.
    """

    def loss(x: Array, layer: OutputLayer, labels: Array, weights: Array) -> Array:
        logits = unembed(x, layer[0], precision, precision)[..., : len(table)]
        logits = soft_cap(logits if layer[1] is None else logits + layer[1], cap)
        losses = cross_entropy(logits, labels, smoothing=smoothing)
        if z_weight:
            drift = jnp.where(labels == IGNORED, 0, z_weight * z_loss(logits))
            losses += drift - jax.lax.stop_gradient(drift)
        return (losses * weights).sum()

    with jax.named_scope("logits_and_loss"):
        return in_chunks(loss, x, (in_whole_tiles(table), bias), labels, weights)
