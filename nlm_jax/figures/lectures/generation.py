"""What a translator or a language model reads and predicts, for the figures of both."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from nlm_jax.api.model import Model
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding import beams
from nlm_jax.errors import NlmError
from nlm_jax.figures.lectures.small_translator import translator
from nlm_jax.figures.lectures.subjects import MOST_TOKENS, traced


class Beam(NamedTuple):
    ids: tuple[int, ...]
    log_p: float
    is_kept: bool


class Greedy(NamedTuple):
    """This is a greedy decoding, which starts from the text or, in a translator, from one token."""

    model: Model
    about: str
    source: list[int]
    first: list[int]  # what the decoder reads in its first step
    written: list[int]
    logits: Float[np.ndarray, "steps vocabulary"]

    @property
    def prompt(self) -> list[int]:
        return self.source or self.first


def greedy(model: Any, text: str, steps: int) -> Greedy:
    """Decode greedily for so many steps, or up to an end token."""
    if steps > MOST_TOKENS:
        raise NlmError(f"{steps} steps are too many.\nThe figure has room for {MOST_TOKENS}.")
    loaded, about = translator(model, or_decoder=True)
    trace = traced(loaded, text)
    source, first = (trace.ids, trace.read[:1]) if trace.read else ([], trace.ids)
    loaded._spec.check_length(len(first) + steps - 1)
    tokens, cache, encoded = _start(loaded.module, jnp.array([trace.ids]), steps)
    written = list[int]()
    logits = []
    while len(written) < steps and not {*written} & {*loaded._spec.stop_ids}:
        found, cache = _step(loaded.module, tokens, cache, encoded)
        tokens = found.argmax(-1)
        written.append(int(tokens[0]))
        logits.append(found[0])
    return Greedy(loaded, about, source, first, written, np.array(logits))


def forward(model: Model, source: list[int], read: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the last layer's vectors, and the logits for the token after each."""
    rows = [jnp.array([ids]) for ids in (source, read) if ids]
    vectors, logits = _forward(model.module, *rows)
    return np.asarray(vectors[0]), np.asarray(logits[0])


def search(
    found: Greedy, width: int, steps: int, shown: int
) -> tuple[list[list[Beam]], tuple[int, ...]]:
    """Run the library's search. Return each step's `shown` likeliest candidates, and the result."""
    module = found.model.module
    ends = jnp.array(found.model._spec.stop_ids)
    first, cache, source = _start(module, jnp.array([found.prompt]), steps)
    state = beams.begin(first, cache, steps, width)
    levels = list[list[Beam]]()
    while not state.done[0] and state.steps < steps:
        logits, _ = _step(module, state.last.ravel(), state.cache, source)
        totals = np.asarray(state.log_probabilities[0, :, None] + jax.nn.log_softmax(logits))
        parents = state.beams[0, :, : len(levels)].tolist()
        state = _advance(module, state, source, ends)
        is_alive = jnp.isfinite(state.log_probabilities[0])
        going = state.beams[0, is_alive, : len(levels) + 1].tolist()
        ranked = np.argsort(-totals, axis=None, kind="stable")[: shown + width * len(ends)]
        level = []
        for rank, (beam, token) in enumerate(zip(*np.divmod(ranked, totals.shape[1]), strict=True)):
            ids = [*parents[beam], int(token)]
            log_p = float(totals[beam, token])
            has_ended = rank < width and (token in ends or state.steps == steps)
            if np.isfinite(log_p) and (rank < shown or ids in going):
                level.append(Beam(tuple(ids), log_p, bool(has_ended or ids in going)))
        levels.append(level)
    best = tuple(state.tokens[0, : state.lengths[0]].tolist())
    # The text ends here, so those that would have gone on in its place are of no interest.
    *earlier, last = levels[: len(best)]
    return [*earlier, [b._replace(is_kept=n < width) for n, b in enumerate(last[:shown])]], best


@nnx.jit
def _forward(module: Any, *rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    return module.vectors(*rows), module(*rows)


@nnx.jit(static_argnums=2)
def _start(module: Any, ids: jax.Array, max_new_tokens: int) -> tuple[Any, Any, Any]:
    return module.start(ids, jnp.ones_like(ids), max_new_tokens)


@nnx.jit
def _step(module: Any, tokens: jax.Array, cache: Any, source: Any) -> tuple[jax.Array, Any]:
    return module.step(tokens, cache, source)


@nnx.jit
def _advance(module: Any, state: beams.Searched, source: Any, ends: jax.Array) -> beams.Searched:
    step = partial(module.step, source=source)
    budgets = jnp.array([state.beams.shape[-1]])
    return beams.advance(step, state, state.steps + 1, budgets, ends, DecodeConfig().length_penalty)
