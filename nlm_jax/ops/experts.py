"""A mixture of experts: each token goes through a few of many networks (Shazeer et al. 2017)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.config.architecture import Precision
from nlm_jax.kernels.grouped import weighted_sum_of_experts
from nlm_jax.ops.feed_forward import gated_feed_forward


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
