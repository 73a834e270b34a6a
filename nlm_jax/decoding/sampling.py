"""One token after another: the likeliest, or a random draw."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from nlm_jax.data.batching.packing import power_of_two

FEWEST_CANDIDATES = 128
Scores = Float[Array, "rows vocabulary"]
# A step takes each row's last token and a cache, and returns next-token logits and a new cache. In
# a cache, every array but a scalar has the rows as its first axis.
Step = Callable[[Int[Array, " rows"], Any], tuple[Scores, Any]]
# An adjustment takes the scores, each row's new tokens and their number, and returns new scores.
Adjust = Callable[[Array, Int[Array, "rows new"], Int[Array, ""]], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """A way to choose tokens. Its numbers are traced, so new values compile nothing."""

    temperature: float | None  # None is greedy decoding
    top_k: int | None
    top_p: float | None
    candidates: int | None = field(metadata={"static": True})  # top_k, rounded up

    @staticmethod
    def of(temperature: float, top_k: int | None = None, top_p: float | None = None) -> "Sampler":
        """Return a sampler, which is greedy at a temperature of 0."""
        if not temperature:
            return Sampler(None, None, None, None)
        candidates = top_k and power_of_two(max(FEWEST_CANDIDATES, top_k))
        return Sampler(float(temperature), top_k, top_p and float(top_p), candidates)

    def narrowed(self, logits: Scores) -> Scores:
        """Return `logits / temperature` for the fewest of the top k tokens that add up to p."""
        assert self.temperature is not None
        logits = logits / self.temperature
        if self.top_k is None and self.top_p is None:
            return logits
        best = jax.lax.top_k(logits, min(self.candidates or logits.shape[-1], logits.shape[-1]))[0]
        kept = jnp.ones(best.shape, bool)
        if self.top_k is not None:
            kept &= jnp.arange(best.shape[-1]) < self.top_k
        if self.top_p is not None:
            probabilities = jax.nn.softmax(best, where=kept)
            kept &= jnp.cumsum(probabilities, axis=-1) - probabilities < self.top_p
        least = best.min(-1, keepdims=True, where=kept, initial=jnp.inf)
        return jnp.where(logits >= least, logits, -jnp.inf)

    def choose(self, logits: Scores, keys: Key[Array, " rows"]) -> Int[Array, " rows"]:
        if self.temperature is None:
            return logits.argmax(-1)
        return jax.vmap(jax.random.categorical)(keys, self.narrowed(logits))


class Sampled(NamedTuple):
    """The state of the loop. A row's result is tokens[:length], with any end token."""

    steps: Int[Array, ""]
    last: Int[Array, " rows"]
    cache: Any
    tokens: Int[Array, "rows new"]
    lengths: Int[Array, " rows"]
    done: Bool[Array, " rows"]


def begin(first: Int[Array, " rows"], cache: Any, max_new_tokens: int) -> Sampled:
    tokens = jnp.zeros((len(first), max_new_tokens), jnp.int32)
    return Sampled(jnp.int32(0), first, cache, tokens, tokens[:, 0], jnp.zeros(len(first), bool))


def advance(
    step: Step,
    state: Sampled,
    until: Int[Array, ""] | int,
    budgets: Int[Array, " rows"],
    ends: Int[Array, " ends"],
    sampler: Sampler,
    keys: Key[Array, " rows"],
    adjust: Adjust,
) -> Sampled:
    """Go on to step `until`, or until each row has given an end token or used up its budget."""

    def one_token(state: Sampled) -> Sampled:
        logits, cache = step(state.last, state.cache)
        logits = adjust(logits, state.tokens, state.steps)
        # Each row has its own key, so its draws do not depend on the rest of the batch.
        now = jax.vmap(jax.random.fold_in, (0, None))(keys, state.steps)
        token = jnp.where(state.done, state.last, sampler.choose(logits, now))
        lengths = state.lengths + ~state.done
        done = state.done | jnp.isin(token, ends) | (lengths >= budgets)
        tokens = state.tokens.at[:, state.steps].set(token)
        return Sampled(state.steps + 1, token, cache, tokens, lengths, done)

    return jax.lax.while_loop(lambda s: (s.steps < until) & ~s.done.all(), one_token, state)
