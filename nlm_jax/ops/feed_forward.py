"""The position-wise feed-forward network, and its activations."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nlm_jax.config.architecture import Activation, Precision
from nlm_jax.ops.linear import linear
from nlm_jax.runtime.sharding import platform


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the exact GELU that BERT uses, `x Phi(x)`, where `Phi` is the standard normal CDF."""
    # jax.nn.gelu goes through erfc, which costs more on a CPU.
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


def gelu_tanh(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the GELU that GPT-2 uses, in which a tanh approximates the normal CDF."""
    return jax.nn.gelu(x, approximate=True)


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def feed_forward(
    x: Float[Array, "*batch width"],
    w1: Float[Array, "width hidden"],
    b1: Float[Array, " hidden"] | None,
    w2: Float[Array, "hidden width"],
    b2: Float[Array, " width"] | None,
    *,
    activation: Callable[[Array], Array] = jax.nn.relu,
    precision: Precision = "float32",
) -> Float[Array, "*batch width"]:
    """Apply the position-wise feed-forward network, `FFN(x) = f(x W1 + b1) W2 + b2`."""
    hidden = hidden_layer(x, w1, b1, activation, precision)
    return linear(hidden, w2, b2, precision=precision)


def gated_feed_forward(
    x: Float[Array, "*batch width"],
    gate: Float[Array, "width hidden"],
    w1: Float[Array, "width hidden"],
    w2: Float[Array, "hidden width"],
    *,
    activation: Callable[[Array], Array] = jax.nn.silu,
    precision: Precision = "float32",
) -> Float[Array, "*batch width"]:
    """Apply a gated feed-forward network, `FFN(x) = (f(x W_gate) * x W1) W2` (Shazeer 2020).

    It has no biases. With SiLU as `f`, this is SwiGLU.
    """
    hidden = gated_hidden_layer(x, gate, w1, activation, precision)
    return linear(hidden, w2, precision=precision)


def hidden_layer(
    x: Float[Array, "*batch width"],
    w1: Float[Array, "width hidden"],
    b1: Float[Array, " hidden"] | None,
    f: Callable[[Array], Array],
    precision: Precision,
) -> Float[Array, "*batch hidden"]:
    """Return `f(x W1 + b1)`."""
    return _recomputed(f, linear(x, w1, b1, precision=precision))


def gated_hidden_layer(
    x: Float[Array, "*batch width"],
    gate: Float[Array, "width hidden"],
    w1: Float[Array, "width hidden"],
    f: Callable[[Array], Array],
    precision: Precision,
) -> Float[Array, "*batch hidden"]:
    """Return `f(x W_gate) * x W1`."""
    opening = linear(x, gate, precision=precision)
    up = linear(x, w1, precision=precision)
    return _recomputed(lambda opening, up: f(opening) * up, opening, up)


def _recomputed(f: Callable[..., Array], *inputs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Apply f in float32, and again in the backward pass, since its terms are too wide to keep."""

    def widened(*inputs: Array) -> Array:
        return f(*(x.astype(jnp.float32) for x in inputs)).astype(inputs[0].dtype)

    # Where the layers are unrolled, the compiler would merge the two passes' terms again.
    return jax.checkpoint(widened, prevent_cse=platform() == "gpu")(*inputs)
