"""The position-wise feed-forward network, its activations, and a mixture of such networks.

In a mixture of experts, each token goes through a few of many networks (Shazeer et al. 2017).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.config.architecture import Activation, Precision
from nlm_jax.kernels.grouped import weighted_sum_of_experts
from nlm_jax.ops.linear import linear
from nlm_jax.runtime.sharding import platform


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the exact GELU that BERT uses, `x Phi(x)`, where `Phi` is the standard normal CDF."""
    # jax.nn.gelu goes through erfc, which costs more on a CPU.
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


def gelu_tanh(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the GELU that GPT-2 uses, in which a tanh approximates the normal CDF."""
    return jax.nn.gelu(x, approximate=True)


def relu2(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the squared ReLU, `max(x, 0)^2` (So et al. 2021)."""
    return jnp.square(jax.nn.relu(x))


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": jax.nn.relu,
    "relu2": relu2,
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


class Routing(NamedTuple):
    """A router's choice for each token: every expert's probability, and the chosen ones.

    `weights` are those of the chosen `experts`, which are given by their indices.
    """

    probabilities: Float[Array, "*batch experts"]
    weights: Float[Array, "*batch chosen"]
    experts: Int[Array, "*batch chosen"]


def route(logits: Float[Array, "*batch experts"], k: int, *, normalize: bool = True) -> Routing:
    """Choose each token's top `k` experts by the probabilities `p = softmax(logits)`.

    Return `p`, the chosen experts' weights `g`, and their indices. With `normalize`, the weights
    are rescaled to sum to 1.
    """
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    weights, experts = jax.lax.top_k(probabilities, k)
    total = weights.sum(-1, keepdims=True) if normalize else 1
    return Routing(probabilities, weights / total, experts)


def mixture_of_experts(
    x: Float[Array, "batch length width"],
    routing: Routing,
    gate: Float[Array, "experts width hidden"],
    w1: Float[Array, "experts width hidden"],
    w2: Float[Array, "experts hidden width"],
    *,
    activation: Callable[[Array], Array] = jax.nn.silu,
    precision: Precision = "float32",
) -> Float[Array, "batch length width"]:
    """Return `y = sum_e g_e FFN_e(x)` over each token's chosen experts. No token is dropped."""
    expert = partial(gated_feed_forward, activation=activation, precision=precision)
    return weighted_sum_of_experts(expert, (gate, w1, w2), x, routing.experts, routing.weights)


def balancing_loss(routing: Routing, is_token: Bool[Array, "*batch"]) -> Float[Array, ""]:
    """Return the load-balancing loss, `E sum_e f_e P_e` (Fedus et al. 2022).

    `f_e` is the share of the tokens that go to expert `e`, and `P_e` is their mean probability for
    it. The loss is `k` when all `E` experts are used equally.
    """
    experts = routing.probabilities.shape[-1]
    shares = (is_token / jnp.maximum(is_token.sum(), 1)).reshape(-1, 1)
    chosen = jax.nn.one_hot(routing.experts, experts).sum(-2)
    f, p = ((shares * x.reshape(-1, experts)).sum(0) for x in (chosen, routing.probabilities))
    return experts * (f * p).sum()
