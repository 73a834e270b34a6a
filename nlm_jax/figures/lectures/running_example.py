"""Pohland's running example: what a translator reads, predicts and looks at, and its decoding."""

import re
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from nlm_jax.api.model import Model
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.figures.boxes import (
    CENTRE,
    END,
    START,
    Box,
    column,
    framed,
    grid,
    overlay,
    row,
    spaced,
)
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.generation import Greedy, forward, greedy, search
from nlm_jax.figures.lectures.small_translator import TOY, translator
from nlm_jax.figures.lectures.subjects import (
    DIAGRAM,
    QUESTION,
    START_TOKEN,
    index_of,
    name_of,
    numbers_of,
    target_words,
    traced,
    words_of,
)
from nlm_jax.figures.roles import ATTENTION, FAINT, KEY, MARK, OUTPUT, PLAIN, QUERY, TOKEN, VALUE
from nlm_jax.figures.shapes import LINE, arrow, bar, chip, chips, matrix, part, vector
from nlm_jax.figures.text import aside, formula, label, named, shown
from nlm_jax.figures.wires import Wire, wired
from nlm_jax.report.style import INK, tint

REORDERED = "I want to see the old library today"
STEPS = 5
LONGEST_PREFIX = 5  # tokens that a step shows
WIDEST_BEAM = 8
PRUNED = 2
SPECIALS = "<s> and </s> are the start and end tokens, the slides' <SOS> and <EOS>."


def teacher_forcing(text: str = QUESTION, pair: str | None = None, model: Any = None) -> Sheet:
    """The decoder's inputs, and its targets one step ahead."""
    if model is None:
        source, about = words_of(text), "Each word or mark stands for one token."
        targets = [*re.findall(r"\w+|[^\w\s]", " ".join(target_words(text, pair))), "</s>"]
        read = [START_TOKEN, *targets[:-1]]
    else:
        loaded, about, ids = _teacher_forced(model, text, pair)
        source, read, targets = map(loaded.tokenizer.labels, ids)
    widths = [max(chip(a).width, chip(b).width) for a, b in zip(read, targets, strict=True)]

    def chips_of(tokens: list[str], colour: str) -> list[Box]:
        return [chip(token, colour, width) for token, width in zip(tokens, widths, strict=True)]

    true, inputs, outputs = (
        chips_of(targets, PLAIN),
        chips_of(read, TOKEN),
        chips_of(targets, OUTPUT),
    )
    above, below = ([Box(width) for width in widths] for _ in range(2))
    decoder = framed(label("decoder, which sees no later input"), ATTENTION, row(*inputs).width, 22)
    middle = column(row(*above), decoder, row(*below), gap=0)
    wires = [Wire(*ends) for ends in zip(inputs + above, below + outputs, strict=True)]
    wires += [Wire(*ends, "tb", MARK, 2) for ends in zip(true, inputs[1:], strict=False)]
    encoder, given = part("encoder", ATTENTION), chips(source, 190)
    wires += [Wire(given, encoder), Wire(encoder, decoder, "rl", ATTENTION, 3)]
    left = [Box(), encoder, given, from_frame(2, aside("source"))] if source else [Box()] * 4
    parts = row(*outputs), middle, row(*inputs), row(*true)
    names = "targets", "", "inputs", "true text"
    cells = [
        [from_frame(frame, box) for box in (beside, own, aside(name))]
        for frame, beside, own, name in zip((3, 3, 2, 1), left, parts, names, strict=True)
    ]
    return Sheet(
        "In training, every position predicts the token after it",
        wired(grid(cells, (26, 48), [CENTRE, START, START]), wires),
        {"source": source, "inputs": read, "targets": targets},
        f"The decoder is given the true tokens, so all positions are trained at once. {about}",
        [
            "Training starts from a true translation"
            if source
            else "Training starts from a true text",
            "The decoder's inputs are that text, shifted by one",
        ],
        numbers_of(model, DIAGRAM),
    )


def cross_entropy(text: str = QUESTION, pair: str | None = None, model: Any = None) -> Sheet:
    """Output probabilities against one-hot targets."""
    loaded, about, (source, read, target) = _teacher_forced(model, text, pair)
    labels = loaded.tokenizer.labels
    logs = log_softmax(forward(loaded, source, read)[1], axis=-1)
    losses = -logs[np.arange(len(read)), target]
    rivals = [index for index in np.argsort(-logs.max(0)).tolist() if index not in target]
    ids = [*dict.fromkeys(target), *rivals[:1]]
    y, t = np.exp(logs[:, ids]), np.equal.outer(target, ids)
    cell = (34, 34)
    true = [(at, ids.index(token)) for at, token in enumerate(target)]
    tokens = labels(ids)
    loss = losses.mean()
    cells = partial(matrix, columns=tokens, cell=cell)
    body = row(
        cells(y, OUTPUT, named("probabilities", "Y"), labels(read), span=(0, 1.2), marked=true),
        cells(t, TOKEN, named("targets", "T"), digits=0, span=(0, 1)),
        vector(losses, PLAIN, formula(r"-\log\ p"), cell=cell),
        gap=34,
        align=END,
    )
    mean = label(f"The cross-entropy is their mean: {shown(loss, 3)}")
    return Sheet(
        "The loss is the surprise at each true next token",
        column(body, mean, gap=20, align=END),
        {"tokens": tokens, "y": y, "t": t.astype(int), "losses": losses, "loss": loss},
        f"A row is the prediction after that token. The columns are {len(ids)} of the "
        f"{logs.shape[1]:,} tokens in the vocabulary. {about}",
        origin=numbers_of(model, TOY),
    )


def cross_attention(
    text: str = REORDERED,
    pair: str | None = None,
    model: Any = None,
    layer: int | None = None,
    head: int | None = None,
) -> Sheet:
    """Where the Transformer's decoder looks in the source."""
    loaded, about = translator(model)
    if (own := traced(loaded, text, pair).maps.get("cross")) is None:
        raise NlmError(f"{name_of(model)} is an RNN.\nDraw rnn-alignment, or give a Transformer.")
    weights = own.weights
    which = []
    for name, number in {"layer": layer, "head": head}.items():
        weights = weights[index_of(name, number, len(weights))] if number else weights.mean(0)
        which.append(f"{name} {number}" if number else f"mean of the {name}s")
    return Sheet(
        "In cross-attention, the target asks and the source answers",
        _alignment(weights, own.query_tokens, own.key_tokens, ", ".join(which)),
        {"source": own.key_tokens, "target": own.query_tokens, "weights": weights},
        "A row is where the decoder looks while it predicts that token. With no layer or no head "
        f"given, it is the mean of them all. {about}",
        origin=numbers_of(model, TOY),
    )


def rnn_alignment(text: str = REORDERED, pair: str | None = None, model: Any = None) -> Sheet:
    """The alignment map of an RNN with attention."""
    loaded, about = translator(model, "rnn-bahdanau")
    if (own := traced(loaded, text, pair).maps.get("rnn")) is None:
        raise NlmError(f"{name_of(model)} is a Transformer.\nDraw cross-attention, or give an RNN.")
    lesson = "A weight can fall on another word, since each state knows the whole source."
    return Sheet(
        "The weights show where the decoder looks for each word",
        _alignment(own.weights[0, 0], own.query_tokens, own.key_tokens, lesson),
        {"source": own.key_tokens, "target": own.query_tokens, "weights": own.weights[0, 0]},
        "A row holds the weights behind that token, as in Bahdanau et al. (2015). Each state of "
        f"the encoder knows the whole source, in both directions. {about}",
        origin=numbers_of(model, TOY),
    )


def output_layer(text: str = QUESTION, model: Any = None, step: int = 2) -> Sheet:
    """From the last vector to logits, to probabilities, to one token."""
    found = greedy(model, text, step)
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
        origin=numbers_of(model, TOY),
    )


def inference_steps(text: str = QUESTION, model: Any = None, steps: int = STEPS) -> Sheet:
    """Greedy decoding, one step for each token."""
    found = greedy(model, text, steps)
    labels = found.model.tokenizer.labels
    read = labels(found.first + found.written)
    written = labels(found.written)
    outlet = Box(104, 10)  # where its output leaves, below the source's arrow
    encoder = framed(column(Box(0, 10), label("encoder"), outlet, gap=0), ATTENTION, pad=0)
    given = chips(labels(found.source), 340)
    heads = (
        [row(aside("source"), given, gap=8), encoder] if found.source else [aside("text"), Box()]
    )
    cells = [[*heads, aside("likeliest tokens"), aside("taken")]]
    wires = [Wire(given, encoder, "rl")]
    numbers = []
    for step, p in enumerate(softmax(found.logits, axis=-1)):
        best = np.argsort(-p)[:3].tolist()
        so_far = read[: len(found.first) + step]
        numbers.append({"inputs": so_far, "candidates": labels(best), "probabilities": p[best]})
        shortened = so_far if len(so_far) <= LONGEST_PREFIX else ["…", *so_far[-LONGEST_PREFIX:]]
        prefix = row(*map(chip, shortened), gap=3)
        memory = Box(104, 10)  # where the encoder's output arrives, above the tokens
        decoder = framed(column(memory, label("decoder"), Box(0, 10), gap=0), ATTENTION, pad=0)
        rivals = [
            [overlay(label(name), Box(96)), bar(own, OUTPUT, 60, 14), label(shown(own))]
            for name, own in zip(labels(best[:2]), p[best], strict=False)
        ]
        likeliest, taken = grid(rivals, (8, 0)), chip(written[step], OUTPUT)
        own = [prefix, decoder, framed(likeliest, PLAIN, pad=4, fill=0), taken]
        cells.append([from_frame(step + 1, box) for box in own])
        wires += [Wire(*ends, "rl") for ends in pairwise(own)]
        wires.append(Wire(outlet, memory, "ll", ATTENTION, 2.5, turn=-18))
    return Sheet(
        "Each step reads the whole text so far, and adds one token",
        wired(grid(cells, (44, 14), [END, CENTRE, CENTRE, START]), wires),
        {"steps": numbers, "translation": found.model.tokenizer.decode(found.written)},
        "Each row is one step, with its two likeliest tokens, of which the first is taken. A "
        f"translator's encoder runs once, and every step reads its output. {SPECIALS} "
        f"{found.about}",
        [f'Step {n}: the likeliest token is "{token}"' for n, token in enumerate(written[:-1], 1)],
        numbers_of(model, TOY),
    )


def beam_search(
    text: str = "I love the library", model: Any = None, width: int = 2, steps: int = STEPS
) -> Sheet:
    """The tree of a beam search."""
    if width > WIDEST_BEAM:
        raise NlmError(f"width is {width}.\nThe figure has room for {WIDEST_BEAM} beams.")
    found = greedy(model, text, steps)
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
            edge, fill = (TOKEN, 0.2) if is_kept else (tint(PLAIN, 0.4), 0)
            plain = framed(inside, edge, 100, 6, fill)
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
    compared = from_frame(last, grid(results, (24, 4), [END, START, END]))
    return Sheet(
        "Beam search finds a likelier text than greedy decoding"
        if log_p > greedy_log_p + 1e-3
        else f"Beam search with a width of {width}",
        column(_given(found), tree, compared, gap=22),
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
        origin=numbers_of(model, TOY),
    )


def kv_cache(text: str = QUESTION, model: Any = None, steps: int = STEPS) -> Sheet:
    """The keys and values that each step computes, with a cache and without."""
    found = greedy(model, text, steps)
    if not isinstance(config := found.model._spec.network, TransformerConfig):
        raise NlmError(f"{name_of(model)} is an RNN, and has no cache.\nGive a Transformer.")
    tokens = found.model.tokenizer.labels(found.first + found.written[:-1])
    lengths = range(len(found.first), len(tokens) + 1)
    # A multiplication and an addition for each weight of W^K and W^V, in every layer.
    for_a_token = 4 * config.width * config.key_width * (config.decoder_layers or config.layers)
    side = float(np.clip(170 / len(tokens), 11, 30))

    def pair(is_computed: bool) -> Box:
        shade = 0.85 if is_computed else 0.1
        half = partial(matrix, [shade], digits=None, span=(0, 1), cell=(side - 3, 28))
        return row(half(KEY), half(VALUE), gap=0)

    blank = np.zeros(len(tokens))
    heading = matrix(blank, "white", columns=tokens, digits=None, cell=(2 * side, 0))
    panels = []
    counts = {}
    in_the_cache = {"without a cache": [0] * len(lengths), "with a cache": [0, *lengths[:-1]]}
    for name, known in in_the_cache.items():
        rows = [
            from_frame(step, row(*(pair(at >= cached) for at in range(length)), gap=6))
            for step, (length, cached) in enumerate(zip(lengths, known, strict=True), start=1)
        ]
        counts[name] = computed = sum(lengths) - sum(known)
        total = label(f"{computed} computed: {computed * for_a_token:,} FLOPs")
        triangle = column(heading, *rows, gap=5, align=START)
        panels.append([label(name, bold=True), triangle, from_frame(len(lengths), total)])
    numbered = (from_frame(n, aside(f"step {n}")) for n in range(1, len(lengths) + 1))
    roles = label("key", KEY), label("and"), label("value:", VALUE)
    key = pair(True), label("computed"), Box(10), pair(False), label("read from the cache")
    cells = [*zip([Box(), spaced(numbered, 33), Box()], *panels, strict=True)]
    flops = {name: count * for_a_token for name, count in counts.items()}
    return Sheet(
        "With a cache, each key and value is computed once",
        column(grid(cells, (40, 10), down=END), row(*roles, *key, gap=7), gap=22),
        {"tokens": tokens, "computed": counts, "flops": flops},
        "The FLOPs are counted for the keys and values of self-attention alone, in all the layers. "
        f"Without a cache, the rest of each block is computed again too. {found.about}",
        [f"Step {n} needs the key and value of every token so far" for n in range(1, len(lengths))],
        origin=numbers_of(model, TOY),
    )


def _given(found: Greedy) -> Box:
    name = "source" if found.source else "prompt"
    return row(aside(name), chips(found.model.tokenizer.labels(found.prompt)))


def _alignment(weights: np.ndarray, target: list[str], source: list[str], which: str = "") -> Box:
    across = float(np.clip(630 / len(source), LINE, 76))
    down = float(np.clip(300 / len(target), LINE, 40))
    digits = 2 if across >= 50 else None
    heading = label("source: keys and values", KEY, bold=True)
    shades = matrix(
        weights, ATTENTION, heading, target, source, digits=digits, span=(0, 1), cell=(across, down)
    )
    return column(row(label("token being\npredicted", QUERY, bold=True), shades), aside(which))


def _teacher_forced(model: Any, text: str, pair: str | None) -> tuple[Model, str, list[list[int]]]:
    """Return the model, a sentence about it, and the ids of the source, inputs and targets."""
    loaded, about = translator(model, or_decoder=True)
    trace = traced(loaded, text, pair)
    if not trace.read and len(trace.ids) < 2:
        raise NlmError(f"{excerpt(text)} is one token, so nothing follows.\nGive a longer text.")
    if not trace.read:  # A language model has no source.
        return loaded, about, [[], trace.ids[:-1], trace.ids[1:]]
    if not pair and text != QUESTION:
        about = f"With no --pair, the model's own translation stands for the true one. {about}"
    return loaded, about, [trace.ids, trace.read, trace.target]
