"""The running example at inference: token by token, in beams, and with a cache."""

from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import (
    END,
    START,
    Box,
    column,
    framed,
    from_frame,
    grid,
    overlay,
    row,
    spaced,
)
from nlm_jax.figures.lectures.generation import Greedy, forward, greedy, search
from nlm_jax.figures.lectures.subjects import MOST_TOKENS, QUESTION, name_of
from nlm_jax.figures.pages import Sheet
from nlm_jax.figures.roles import ATTENTION, FAINT, KEY, OUTPUT, PLAIN, TOKEN, VALUE
from nlm_jax.figures.shapes import arrow, chip, chips, matrix, part, vector
from nlm_jax.figures.text import aside, formula, label, shown
from nlm_jax.figures.wires import Wire, upwards, wired
from nlm_jax.report.style import INK, tint

STEPS = 5
WIDEST_BEAM = 8
PRUNED = 2
SPECIALS = "A translator's first token and </s> are the slides' <SOS> and <EOS>."


def output_layer(text: str = QUESTION, model: Any = None, step: int = 2) -> Sheet:
    """From the last vector to logits, to probabilities, to one token."""
    found = _decoded(model, text, step)
    if step > len(found.written):
        raise NlmError(f"step is {step}.\nThe text ends after {len(found.written)} steps.")
    read = found.first + found.written[: step - 1]
    labels = found.model.tokenizer.labels
    h, logits = (own[-1] for own in forward(found.model, found.source, read))
    p = softmax(logits)
    best = int(logits.argmax())
    ids = np.argsort(-logits)[:6].tolist()
    cell = (80, 38)
    marked = [(ids.index(best), 0)]
    steps = row(
        vector(h, TOKEN, formula("h"), digits=None, cell=(34, 6 * cell[1] / len(h))),
        arrow("linear"),
        vector(logits[ids], TOKEN, "logits", labels(ids), digits=1, cell=cell),
        arrow("softmax"),
        vector(p[ids], OUTPUT, "probabilities", digits=3, span=(0, 1), cell=cell, marked=marked),
        arrow("argmax"),
        chip(labels([best])[0], OUTPUT),
    )
    sizes = (
        f"h has {len(h):,} numbers. These are the {len(ids)} likeliest of {len(logits):,} tokens."
    )
    return Sheet(
        "The last vector becomes a probability for every token",
        column(row(aside("so far"), chips(labels(read))), steps, aside(sizes), gap=22),
        {"h": h, "ids": ids, "logits": logits[ids], "probabilities": p[ids], "best": best},
        f"h is the last layer's output for the last token, shown as shades. {found.about}",
    )


def inference_steps(text: str = QUESTION, model: Any = None, steps: int = STEPS) -> Sheet:
    """Greedy decoding, one step for each token."""
    found = _decoded(model, text, steps)
    labels = found.model.tokenizer.labels
    columns = []
    numbers = []
    wires = []
    read = found.first + found.written
    written = labels(found.written)
    inputs = [chip(token) for token in labels(read[len(found.first) - 1 : -1])]
    outputs = [chip(token, OUTPUT) for token in written]
    for step, p in enumerate(softmax(found.logits, axis=-1)):
        best = np.argsort(-p)[:3].tolist()
        so_far = labels(read[: len(found.first) + step])
        numbers.append({"inputs": so_far, "candidates": labels(best), "probabilities": p[best]})
        rivals = [
            [label(name), label(shown(own))]
            for name, own in zip(labels(best), p[best], strict=True)
        ]
        likeliest = framed(grid(rivals, (8, 2), [START, END]), OUTPUT, pad=5, fill=0.04)
        own = upwards(
            inputs[step], part("decoder", ATTENTION, width=110), likeliest, outputs[step], gap=32
        )
        columns.append(from_frame(step + 1, own))
        if step:
            turn = (columns[step - 1].width - outputs[step - 1].width) / 2 + 11
            wires.append(Wire(outputs[step - 1], inputs[step], "rl", OUTPUT, 2, turn=turn))
    return Sheet(
        "Each new token becomes the next step's input",
        column(wired(row(*columns, gap=22), wires), _given(found), gap=30),
        {"steps": numbers, "translation": found.model.tokenizer.decode(found.written)},
        "Each step shows its three likeliest tokens, of which the first is taken. The decoder also "
        f"sees all the earlier tokens. {SPECIALS} {found.about}",
        [f'Step {n}: the likeliest token is "{token}"' for n, token in enumerate(written[:-1], 1)],
    )


def beam_search(
    text: str = "I love the library", model: Any = None, width: int = 2, steps: int = STEPS
) -> Sheet:
    """The tree of a beam search."""
    if width > WIDEST_BEAM:
        raise NlmError(f"width is {width}.\nThe figure has room for {WIDEST_BEAM} beams.")
    found = _decoded(model, text, steps)
    levels, best = search(found, width, steps, width + PRUNED)
    labels = found.model.tokenizer.labels
    root = chip(labels(found.first)[-1])
    nodes: dict[tuple[int, ...], Box] = {(): root}
    columns = [root]
    wires = []
    last = len(levels) + 1
    for step, level in enumerate(levels, start=1):
        for ids, log_p, is_kept in level:
            ink = INK if is_kept else PLAIN
            inside = column(label(labels(ids)[-1], ink), label(shown(log_p), ink), gap=0)
            plain = framed(
                inside, TOKEN if is_kept else tint(PLAIN, 0.4), 100, 6, 0.2 if is_kept else 0
            )
            wins = ids == best[: len(ids)]
            winner = from_frame(last, framed(inside, OUTPUT, 100, 6, 0.3))
            nodes[ids] = overlay(from_frame(1, plain, last - 1), winner) if wins else plain
            colour, weight = (FAINT, 2) if is_kept else (tint(PLAIN, 0.5), 1)
            wires.append(Wire(nodes[ids[:-1]], nodes[ids], "rl", colour, weight))
        columns.append(from_frame(step, column(*(nodes[beam.ids] for beam in level), gap=14)))
    log_p = next(beam.log_p for beam in levels[-1] if beam.ids == best)
    greedy_log_p = float(log_softmax(found.logits, axis=-1).max(-1).sum())
    decode = found.model.tokenizer.decode
    results = [
        [label(name, colour), label(" ".join(labels(ids)), colour), label(shown(own), colour)]
        for name, ids, own, colour in (
            ("beam search", best, log_p, OUTPUT),
            ("greedy", found.written, greedy_log_p, FAINT),
        )
    ]
    tree = wired(row(*columns, gap=40), wires)
    return Sheet(
        "Beam search finds a likelier text than greedy decoding"
        if log_p > greedy_log_p + 1e-3
        else f"Beam search with a width of {width}",
        column(
            _given(found), tree, from_frame(last, grid(results, (24, 4), [END, START, END])), gap=22
        ),
        {
            "steps": [
                [{"tokens": labels(b.ids), "log_p": b.log_p, "kept": b.is_kept} for b in own]
                for own in levels
            ],
            "translation": decode(best),
            "greedy": {"translation": decode(found.written), "log_p": greedy_log_p},
        },
        "Under each token is the log-probability of the text up to it, and the pale candidates "
        f"are pruned. The search stops after at most {steps} steps. Of the texts that end, the "
        f"one with the highest log-probability per token wins. {found.about}",
        [f"Step {n}: the unlikely beginnings are pruned" for n in range(1, last)],
    )


def kv_cache(text: str = QUESTION, model: Any = None, steps: int = STEPS) -> Sheet:
    """The keys and values that each step computes, with a cache and without."""
    found = _decoded(model, text, steps)
    if not isinstance(config := found.model._spec.network, TransformerConfig):
        raise NlmError(f"{name_of(model)} is an RNN, and has no cache.\nGive a Transformer.")
    tokens = found.model.tokenizer.labels(found.first + found.written[:-1])
    lengths = range(len(found.first), len(tokens) + 1)
    # A multiplication and an addition for each weight of W^K and W^V, in every layer.
    for_a_token = 4 * config.width * config.key_width * (config.decoder_layers or config.layers)
    side = float(np.clip(170 / len(tokens), 11, 30))

    def pair(is_computed: bool) -> Box:
        shade = 0.85 if is_computed else 0.1
        halves = (
            matrix([shade], colour, digits=None, span=(0, 1), cell=(side - 3, 28))
            for colour in (KEY, VALUE)
        )
        return row(*halves, gap=0)

    panels = []
    counts = {}
    in_the_cache = {"without a cache": [0] * len(lengths), "with a cache": [0, *lengths[:-1]]}
    for name, known in in_the_cache.items():
        heading = matrix(
            np.zeros(len(tokens)), "white", columns=tokens, digits=None, cell=(2 * side, 0)
        )
        rows = [
            from_frame(step, row(*(pair(at >= cached) for at in range(length)), gap=6))
            for step, (length, cached) in enumerate(zip(lengths, known, strict=True), start=1)
        ]
        counts[name] = computed = sum(lengths) - sum(known)
        total = label(f"{computed} computed: {computed * for_a_token:,} FLOPs")
        triangle = column(heading, *rows, gap=5, align=START)
        panels.append([label(name, bold=True), triangle, from_frame(len(lengths), total)])
    numbered = (from_frame(n, aside(f"step {n}")) for n in range(1, len(lengths) + 1))
    key = (
        label("key", KEY),
        label("and"),
        label("value:", VALUE),
        pair(True),
        label("computed"),
        Box(10),
        pair(False),
        label("read from the cache"),
    )
    body = grid(
        [*zip([Box(), spaced(numbered, 33), Box()], *panels, strict=True)], (40, 10), down=END
    )
    return Sheet(
        "With a cache, each key and value is computed once",
        column(body, row(*key, gap=7), gap=22),
        {
            "tokens": tokens,
            "computed": counts,
            "flops": {n: c * for_a_token for n, c in counts.items()},
        },
        "The FLOPs are counted for the keys and values of self-attention alone, in all the layers. "
        f"Without a cache, the rest of each block is computed again too. {found.about}",
        [f"Step {n} needs the key and value of every token so far" for n in range(1, len(lengths))],
    )


def _decoded(model: Any, text: str, steps: int) -> Greedy:
    if steps > MOST_TOKENS:
        raise NlmError(f"{steps} steps are too many.\nThe figure has room for {MOST_TOKENS}.")
    return greedy(model, text, steps)


def _given(found: Greedy) -> Box:
    name = "source" if found.source else "prompt"
    return row(aside(name), chips(found.model.tokenizer.labels(found.prompt)))


FIGURES = output_layer, inference_steps, beam_search, kv_cache
