"""One token after another: the likeliest, or a random draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from nlm_jax.decoding.step import Step


class Sampler(NamedTuple):
    """A temperature of 0 is greedy decoding."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def narrowed(self, logits: Float[Array, "rows vocabulary"]) -> Float[Array, "rows vocabulary"]:
        """logits / temperature, for the fewest of the k likeliest tokens that add up to p."""
        logits = logits / self.temperature
        if self.top_k is None and self.top_p is None:
            return logits
        best = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))[0]
        if self.top_p is not None:
            probabilities = jax.nn.softmax(best)
            needed = jnp.cumsum(probabilities, axis=-1) - probabilities < self.top_p
            best = jnp.where(needed, best, jnp.inf)
        return jnp.where(logits >= best.min(-1, keepdims=True), logits, -jnp.inf)

    def choose(
        self, logits: Float[Array, "rows vocabulary"], keys: Key[Array, " rows"]
    ) -> Int[Array, " rows"]:
        if self.temperature == 0:
            return logits.argmax(-1)
        return jax.vmap(jax.random.categorical)(keys, self.narrowed(logits))


class Sampled(NamedTuple):
    """The state of the loop. A row's result is tokens[:length], with any end token."""

    steps: Int[Array, ""]
    last: Int[Array, " rows"]
    cache: Any
    tokens: Int[Array, "rows room"]
    lengths: Int[Array, " rows"]
    done: Bool[Array, " rows"]


def begin(first: Int[Array, " rows"], cache: Any, room: int) -> Sampled:
    tokens = jnp.zeros((len(first), room), jnp.int32)
    return Sampled(jnp.int32(0), first, cache, tokens, tokens[:, 0], jnp.zeros(len(first), bool))


def advance(
    step: Step,
    state: Sampled,
    until: Int[Array, ""] | int,
    budgets: Int[Array, " rows"],
    ends: Int[Array, " ends"],
    sampler: Sampler,
    keys: Key[Array, " rows"],
) -> Sampled:
    """Go on to step `until`, or until each row has given an end token or used up its budget."""

    def one_token(state: Sampled) -> Sampled:
        logits, cache = step(state.last, state.cache)
        # Each row has its own key, so its draws do not depend on the rest of the batch.
        now = jax.vmap(jax.random.fold_in, (0, None))(keys, state.steps)
        token = jnp.where(state.done, state.last, sampler.choose(logits, now))
        lengths = state.lengths + ~state.done
        done = state.done | jnp.isin(token, ends) | (lengths >= budgets)
        tokens = state.tokens.at[:, state.steps].set(token)
        return Sampled(state.steps + 1, token, cache, tokens, lengths, done)

    return jax.lax.while_loop(lambda s: (s.steps < until) & ~s.done.all(), one_token, state)
