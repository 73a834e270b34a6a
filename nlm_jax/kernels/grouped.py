"""Each token through its own experts, as batched matmuls (after MegaBlocks, Gale et al. 2023).

The tokens are sorted by expert, and each expert's are padded to whole blocks. So shapes are fixed
however the router chooses, and no token is dropped. `jax.lax.ragged_dot` says this in one call, but
off a TPU it runs every token through every expert.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nlm_jax.runtime.sharding import summed_over_experts

Matrices = tuple[Float[Array, "experts _rows _columns"], ...]


def weighted_sum_of_experts(
    expert: Callable[..., Array],
    matrices: Matrices,
    x: Float[Array, "batch length width"],
    chosen: Int[Array, "batch length chosen"],
    weights: Float[Array, "batch length chosen"],
) -> Float[Array, "batch length width"]:
    """Return the weighted sum of the outputs of each token's `chosen` experts.

    `expert` takes some tokens, and one expert's slice of each of the `matrices`.
    """
    of_a_device = partial(_of_some_experts, expert, len(matrices[0]))
    return summed_over_experts(of_a_device, matrices, (x, chosen, weights))


def _of_some_experts(
    expert: Callable[..., Array],
    experts: int,
    matrices: Matrices,
    first: Int[Array, ""] | int,
    rows: tuple[Array, ...],
) -> Float[Array, "batch length width"]:
    """Sum over the experts that a device has, whose numbers count from `first`."""
    x, chosen, weights = rows
    tokens = x.reshape(-1, x.shape[-1])
    here = len(matrices[0])
    size = math.ceil(chosen.size / experts / 2)  # So padding adds about a quarter.
    # A round has as many blocks as there are experts, and so copies their matrices once.
    at_once = min(here, chosen.size)
    rounds = math.ceil(min(chosen.size, chosen.size // size + here) / at_once)
    pairs, owners = _blocks(chosen.ravel() - first, here, size, rounds * at_once)

    def add(total: Array, pairs: Array, owners: Array) -> Array:
        at = pairs // chosen.shape[-1]  # An empty slot's is beyond the last token.
        inputs = tokens.at[at].get(mode="fill", fill_value=0)
        outputs = jax.vmap(expert)(inputs, *(m.at[owners].get(mode="clip") for m in matrices))
        shares = weights.ravel().at[pairs].get(mode="fill", fill_value=0)
        return total.at[at].add(shares[..., None] * outputs, mode="drop")

    @jax.checkpoint
    def one_round(total: Array, blocks: tuple[Array, Array]) -> tuple[Array, None]:
        is_used = blocks[1][0] < here
        return jax.lax.cond(is_used, add, lambda total, *_: total, total, *blocks), None

    by_round = pairs.reshape(rounds, at_once, size), owners.reshape(rounds, at_once)
    total, _ = jax.lax.scan(one_round, jnp.zeros(tokens.shape, jnp.float32), by_round)
    return total.reshape(x.shape)


def _blocks(
    chosen: Int[Array, " pairs"], experts: int, size: int, blocks: int
) -> tuple[Int[Array, " slots"], Int[Array, " blocks"]]:
    """Return the pair of a token and an expert in each slot, and each block's expert.

    An empty slot has the number of pairs, and an empty block the number of experts.
    """
    chosen = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts)
    order = jnp.argsort(chosen)
    counts = jnp.bincount(chosen, length=experts + 1)
    needed = -(-counts // size)
    ends = needed.cumsum()
    owner = chosen[order]
    rank = jnp.arange(len(chosen)) - (counts.cumsum() - counts)[owner]
    slots = jnp.where(owner < experts, (ends - needed)[owner] * size + rank, blocks * size)
    pairs = jnp.full(blocks * size, len(chosen)).at[slots].set(order, mode="drop")
    return pairs, (ends[:experts] <= jnp.arange(blocks)[:, None]).sum(1)
