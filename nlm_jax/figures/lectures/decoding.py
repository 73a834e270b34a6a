"""The running example at inference: token by token, in beams, and with a cache."""

import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.axes import Axes

from nlm_jax.api.model import Model
from nlm_jax.api.tracing import Trace
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding import beams
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import (
    START,
    Box,
    Wire,
    aside,
    chart,
    column,
    framed,
    grid,
    label,
    row,
    titled,
    wired,
)
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.small_translator import QUESTION, translator
from nlm_jax.figures.lectures.subjects import name_of, traced
from nlm_jax.figures.lectures.translation import SPECIALS, logits_for
from nlm_jax.figures.shapes import bars, chip, chips, legend, logarithmic, matrix, shown, sign
from nlm_jax.models import EncoderDecoder
from nlm_jax.report.style import GREEN, GREY

TIMED_LENGTHS, WIDEST_BEAM, SHOWN_STEPS = (16, 64, 256), 8, 6


def inference_steps(text: str = QUESTION, model: Any = None) -> Sheet:
    """Greedy decoding, one step for each token."""
    loaded, about = translator(model)
    trace, labels = traced(loaded, text), loaded.tokenizer.labels
    read, logits = logits_for(loaded, trace)
    lines, steps = [], []
    for step, p in enumerate(np.asarray(jax.nn.softmax(logits)), start=1):
        best, so_far = np.argsort(-p)[:3].tolist(), labels(read[:step])
        steps.append({"inputs": so_far, "candidates": labels(best), "probabilities": p[best]})
        chosen = chip(labels(trace.target)[step - 1], GREEN)
        lines.append(
            [
                aside(f"step {step}"),
                chips(so_far, 300),
                sign("→"),
                bars(labels(best), p[best], 70),
                sign("→"),
                chosen,
            ]
        )
    return Sheet(
        "At inference, each new token becomes the next step's input",
        column(
            row(aside("source"), chips(labels(trace.ids))),
            grid(lines, (14, 14), across=[START, START, START, 1, START, START]),
            gap=16,
            align=START,
        ),
        {"steps": steps, "translation": loaded.tokenizer.decode(trace.target)},
        f"The three likeliest tokens of each step, of which the first is taken. {SPECIALS} {about}",
    )


def beam_search(text: str = QUESTION, model: Any = None, width: int = 3) -> Sheet:
    """The tree of a beam search."""
    if width > WIDEST_BEAM:
        raise NlmError(f"width is {width}.\nThe figure has room for {WIDEST_BEAM} beams.")
    loaded, about = translator(model)
    states = list(_searching(loaded, trace := traced(loaded, text), width))
    labels, last = loaded.tokenizer.labels, states[-1]
    best = tuple(last.tokens[0, : last.lengths[0]].tolist())
    levels: list[dict[tuple[int, ...], float]] = [{(): 0.0}]
    for step, state in enumerate(states[: len(best)], start=1):
        kept = zip(
            state.beams[0, :, :step].tolist(), state.log_probabilities[0].tolist(), strict=True
        )
        ranked = sorted(kept, key=lambda beam: -beam[1])
        levels.append({tuple(ids): log_p for ids, log_p in ranked if np.isfinite(log_p)})
    # The last step's survivors are those that did not end, and lose to the one that did.
    levels[-1] = {best: float(last.scores[0]) * len(best) ** DecodeConfig().length_penalty}

    nodes: dict[tuple[int, ...], Box] = {}
    for ids, log_p in (item for level in levels for item in level.items()):
        name = labels(ids[-1:] or [loaded.module.config.start_id])[0]
        inside = column(label(name), aside(shown(log_p)), gap=0)
        nodes[ids] = framed(inside, GREEN if ids == best[: len(ids)] else GREY, 62, pad=4)
    tree = row(*(column(*map(nodes.__getitem__, level)) for level in levels), gap=34, align=START)
    wires = (
        Wire(nodes[ids[:-1]], node, "rl", *((GREEN, 2.2) if ids == best[: len(ids)] else (GREY, 1)))
        for ids, node in nodes.items()
        if ids
    )
    steps = [[{"tokens": labels(i), "log_p": p} for i, p in level.items()] for level in levels[1:]]
    return Sheet(
        f"Beam search keeps the {width} likeliest beginnings",
        column(
            row(aside("source"), chips(labels(trace.ids))), wired(tree, wires), gap=16, align=START
        ),
        {"steps": steps, "translation": loaded.tokenizer.decode(best)},
        "Under each token is the log-probability of the text up to it. Green is the text that ends "
        f"with the best score. Others that end are not drawn. {about}",
    )


def kv_cache(text: str = QUESTION, model: Any = None) -> Sheet:
    """The cache filling, and the time of a step with it and without."""
    loaded, about = translator(model)
    if not isinstance(module := loaded.module, EncoderDecoder):
        raise NlmError(f"{name_of(model)} is an RNN, and has no cache.\nGive a Transformer.")
    trace = traced(loaded, text)
    read = trace.read[:SHOWN_STEPS]
    source = jnp.array([trace.ids])
    _, cache, encoded = _start(module, source, len(read))
    names, snapshots = loaded.tokenizer.labels(read), []
    for token in read:
        _, cache = _step(module, jnp.array([token]), cache, encoded)
        snapshots.append(np.asarray(cache.layers[0].joined().keys[0, :, :12]))
    full = float(np.abs(snapshots[-1]).max())
    panels = (
        matrix(keys, f"step {n + 1}", () if n else names, digits=None, full=full, cell=(8, 18))
        for n, keys in enumerate(snapshots)
    )
    times = _times(module, source)

    def plot(axes: Axes) -> None:
        for (name, seconds), style in zip(times.items(), ("o-", "s--"), strict=True):
            axes.plot(TIMED_LENGTHS, 1000 * np.array(seconds), style, label=name)
        logarithmic(axes, "x", TIMED_LENGTHS)
        axes.set(xlabel="tokens so far", ylabel="milliseconds for the next", ylim=(0, None))
        legend(axes)

    filling = titled("The first layer's keys", row(*panels, gap=12))
    return Sheet(
        "With a cache, each token's keys and values are computed once",
        column(filling, chart(plot, 400, 190), gap=20),
        {"keys": snapshots, "lengths": TIMED_LENGTHS, "seconds": times},
        "Each step writes one row, of which 12 numbers are shown. Without the cache, the decoder "
        f"reads all the tokens again. The times are this {jax.default_backend().upper()}'s, each "
        f"the best of ten. {about}",
    )


@nnx.jit(static_argnums=2)
def _start(module: Any, source: jax.Array, max_new_tokens: int) -> tuple[Any, Any, Any]:
    return module.start(source, jnp.ones_like(source), max_new_tokens)


@nnx.jit
def _step(module: Any, tokens: jax.Array, cache: Any, source: Any) -> tuple[jax.Array, Any]:
    return module.step(tokens, cache, source)


def _searching(model: Model, trace: Trace, width: int) -> Iterator[beams.Searched]:
    """The library's own search, stopped after each step."""
    max_new_tokens, ends = 2 * len(trace.target), jnp.array(model._folder.end_ids)
    first, cache, source = _start(model.module, jnp.array([trace.ids]), max_new_tokens)

    @nnx.jit
    def advance(module: Any, state: beams.Searched, source: Any) -> beams.Searched:
        step, penalty = partial(module.step, source=source), DecodeConfig().length_penalty
        return beams.advance(
            step, state, state.steps + 1, jnp.array([max_new_tokens]), ends, penalty
        )

    state = beams.begin(first, cache, max_new_tokens, width)
    while not state.done[0] and state.steps < max_new_tokens:
        yield jax.device_get(state := advance(model.module, state, source))


def _times(module: EncoderDecoder, source: jax.Array) -> dict[str, list[float]]:
    """Both sides are compiled, and neither encodes the source again."""
    graph, parameters = nnx.split(module)

    @jax.jit
    def cached(parameters: Any, *arguments: Any) -> jax.Array:
        return nnx.merge(graph, parameters).step(*arguments)[0]

    @jax.jit
    def afresh(parameters: Any, ids: jax.Array, encoded: Any) -> jax.Array:
        model = nnx.merge(graph, parameters)
        x = model.embeddings(ids, jnp.arange(ids.shape[1])[None])
        return model.logits(
            model.decoder(x, jnp.ones_like(ids), source=encoded)[:, -1], model.embeddings
        )

    def seconds(run: Any, *arguments: Any) -> float:
        return min(
            timeit.repeat(
                lambda: run(parameters, *arguments).block_until_ready(), number=1, repeat=11
            )[1:]
        )

    encoded = nnx.jit(EncoderDecoder.encode)(module, source)
    return {
        "with the cache": [seconds(cached, *_start(module, source, n)) for n in TIMED_LENGTHS],
        "without": [seconds(afresh, jnp.ones((1, n), int), encoded) for n in TIMED_LENGTHS],
    }


FIGURES = inference_steps, beam_search, kv_cache
