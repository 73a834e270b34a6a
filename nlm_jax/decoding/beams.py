"""Beam search: keep the few likeliest beginnings, and return the best of those that end.

A finished text scores log p / length^penalty. With no penalty, short texts would always win.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.decoding.sampling import Adjust, Step

CHUNK = 128  # candidates


class Searched(NamedTuple):
    """The state of the loop. A row's result is tokens[:length], with any end token."""

    steps: Int[Array, ""]
    last: Int[Array, "rows beams"]
    cache: Any  # with rows x beams rows
    beams: Int[Array, "rows beams new"]
    log_probabilities: Float[Array, "rows beams"]
    tokens: Int[Array, "rows new"]  # the best finished text so far
    lengths: Int[Array, " rows"]
    scores: Float[Array, " rows"]
    done: Bool[Array, " rows"]


def begin(first: Int[Array, " rows"], cache: Any, max_new_tokens: int, width: int) -> Searched:
    """Return the state before the first step, with `width` beams for each row."""
    rows = len(first)
    return Searched(
        steps=jnp.int32(0),
        last=jnp.tile(first[:, None], (1, width)),
        cache=jax.tree.map(lambda x: x.repeat(width, axis=0) if x.ndim else x, cache),
        beams=jnp.zeros((rows, width, max_new_tokens), jnp.int32),
        # The beams are all alike at first, so only one of them counts.
        log_probabilities=jnp.full((rows, width), -jnp.inf, jnp.float32).at[:, 0].set(0),
        tokens=jnp.zeros((rows, max_new_tokens), jnp.int32),
        lengths=jnp.zeros(rows, jnp.int32),
        scores=jnp.full(rows, -jnp.inf, jnp.float32),
        done=jnp.zeros(rows, bool),
    )


def advance(
    step: Step,
    state: Searched,
    until: Int[Array, ""] | int,
    budgets: Int[Array, " rows"],
    ends: Int[Array, " ends"],
    penalty: float,
    adjust: Adjust = lambda scores, tokens, steps: scores,
) -> Searched:
    """Go on to step `until`, or until no beam of any row can beat that row's best text."""
    rows, width = state.last.shape
    row = jnp.arange(rows)[:, None]

    def one_token(state: Searched) -> Searched:
        logits, cache = step(state.last.ravel(), state.cache)
        vocabulary = logits.shape[-1]
        length = state.steps + 1
        so_far = state.beams.reshape(rows * width, -1)
        logs = adjust(jax.nn.log_softmax(logits), so_far, state.steps)
        extended = state.log_probabilities.reshape(-1, 1) + logs
        # Enough candidates that `width` go on, even if every beam's best tokens are end tokens.
        count = width * min(1 + len(ends), vocabulary)
        totals, choices = _largest(extended.reshape(rows, -1), count)
        parents, tokens = jnp.divmod(choices, vocabulary)
        texts = state.beams[row, parents].at[:, :, state.steps].set(tokens)
        ended = jnp.isin(tokens, ends) | (length >= budgets)[:, None]

        finished = jnp.where(ended, totals, -jnp.inf)[:, :width] / length**penalty
        better = ~state.done & (finished.max(-1) > state.scores)
        scores = jnp.where(better, finished.max(-1), state.scores)

        going, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, totals), width)
        # log p only falls, so at best a beam keeps it all the way to the longest length.
        done = state.done | (scores >= going[:, 0] / budgets**penalty)
        order = _seated(parents[row, kept])
        going, kept = going[row, order], kept[row, order]
        origins = row * width + jnp.where(done[:, None], jnp.arange(width), parents[row, kept])
        cache = jax.lax.platform_dependent(cache, origins.ravel(), cpu=_copied, default=_gathered)
        return Searched(
            steps=length,
            last=tokens[row, kept],
            cache=cache,
            beams=texts[row, kept],
            log_probabilities=going,
            tokens=jnp.where(better[:, None], texts[row[:, 0], finished.argmax(-1)], state.tokens),
            lengths=jnp.where(better, length, state.lengths),
            scores=scores,
            done=done,
        )

    return jax.lax.while_loop(lambda s: (s.steps < until) & ~s.done.all(), one_token, state)


def _largest(x: Float[Array, "rows many"], count: int) -> tuple[Array, Array]:
    """Return what `top_k` does, but search only the chunks that have the largest maxima."""
    padding = max(-x.shape[1] % CHUNK, count * CHUNK - x.shape[1])
    chunks = jnp.pad(x, ((0, 0), (0, padding)), constant_values=-jnp.inf).reshape(len(x), -1, CHUNK)
    row = jnp.arange(len(x))[:, None]
    best = jax.lax.top_k(chunks.max(-1), count)[1].sort()
    values, places = jax.lax.top_k(chunks[row, best].reshape(len(x), -1), count)
    return values, best[row, places // CHUNK] * CHUNK + places % CHUNK


def _seated(parents: Int[Array, "rows beams"]) -> Int[Array, "rows beams"]:
    """Order the new beams so that each parent's first child takes its place."""
    is_sibling = parents[:, :, None] == parents[:, None, :]
    is_later = jnp.tril(is_sibling, -1).any(-1)
    has_child = (parents[:, :, None] == jnp.arange(parents.shape[1])).any(1)
    vacant = jnp.take_along_axis(has_child.argsort(), is_later.cumsum(-1) - 1, axis=1)
    return jnp.where(is_later, vacant, parents).argsort()


def _gathered(cache: Any, origins: Int[Array, " beams"]) -> Any:
    return jax.tree.map(lambda x: x[origins] if x.ndim else x, cache)


def _copied(cache: Any, origins: Int[Array, " beams"]) -> Any:
    """Gather the cache in place, for only the beams that move, since copying is a CPU's cost."""
    moves = origins != jnp.arange(len(origins))
    (moving,) = jnp.nonzero(moves, size=len(moves))

    def copy(number: Int[Array, ""], cache: Any) -> Any:
        to = moving[number]
        # Read apart from the write, or XLA would copy the whole array to be safe.
        read = jax.lax.optimization_barrier(_gathered(cache, origins[to]))
        return jax.tree.map(lambda x, new: x.at[to].set(new) if x.ndim else x, cache, read)

    # To write one row of a bfloat16 array, XLA would widen all of it. It leaves integers alone.
    bits = jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, cache)
    bits = jax.lax.fori_loop(0, moves.sum(), copy, bits)
    return jax.tree.map(lambda x, old: x.view(old.dtype), bits, cache)
