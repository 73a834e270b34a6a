"""Pohland's running example in training: what a translator reads, predicts and looks at."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, Box, column, framed, grid, row
from nlm_jax.figures.lectures.generation import Reading, forward, reading
from nlm_jax.figures.lectures.small_translator import translator
from nlm_jax.figures.lectures.subjects import QUESTION, index_of, name_of, traced
from nlm_jax.figures.pages import Sheet
from nlm_jax.figures.roles import ATTENTION, KEY, OUTPUT, PLAIN, QUERY, TOKEN
from nlm_jax.figures.shapes import LINE, chip, chips, matrix, vector
from nlm_jax.figures.text import aside, formula, label, named, shown
from nlm_jax.figures.wires import Wire, wired

REORDERED = "I want to see the old library today"


def teacher_forcing(text: str = QUESTION, pair: str | None = None, model: Any = None) -> Sheet:
    """The decoder's inputs, and its targets one step ahead."""
    found = reading(model, text, pair)
    source, read, targets = map(
        found.model.tokenizer.labels, (found.source, found.read, found.target)
    )
    widths = [max(chip(a).width, chip(b).width) for a, b in zip(read, targets, strict=True)]
    inputs = [chip(token, TOKEN, width) for token, width in zip(read, widths, strict=True)]
    outputs = [chip(token, OUTPUT, width) for token, width in zip(targets, widths, strict=True)]
    above, below = ([Box(width) for width in widths] for _ in range(2))
    decoder = framed(label("decoder"), ATTENTION, row(*inputs).width, 22)
    middle = column(row(*above), decoder, row(*below), gap=0)
    wires = [Wire(*ends) for ends in zip(inputs + above, below + outputs, strict=True)]
    cells = [[aside("targets"), row(*outputs)], [Box(), middle], [aside("inputs"), row(*inputs)]]
    if source:
        cells.append([aside("source"), chips(source)])
    return Sheet(
        "In training, the targets are the inputs shifted by one",
        wired(grid(cells, (20, 40), [END, START]), wires),
        {"source": source, "inputs": read, "targets": targets},
        "The decoder is given the true tokens, so all positions are trained at once. "
        f"{_about(found, text, pair)}",
    )


def cross_entropy(text: str = QUESTION, pair: str | None = None, model: Any = None) -> Sheet:
    """Output probabilities against one-hot targets."""
    found = reading(model, text, pair)
    labels = found.model.tokenizer.labels
    logs = log_softmax(forward(found.model, found.source, found.read)[1], axis=-1)
    losses = -logs[np.arange(len(found.read)), found.target]
    rivals = [index for index in np.argsort(-logs.max(0)).tolist() if index not in found.target]
    ids = [*dict.fromkeys(found.target), *rivals[:1]]
    y, t = np.exp(logs[:, ids]), np.equal.outer(found.target, ids)
    cell = (34, 34)
    true = [(at, ids.index(token)) for at, token in enumerate(found.target)]
    body = row(
        matrix(
            y,
            OUTPUT,
            named("probabilities", "Y"),
            labels(found.read),
            labels(ids),
            span=(0, 1.2),
            cell=cell,
            marked=true,
        ),
        matrix(t, TOKEN, named("targets", "T"), (), labels(ids), digits=0, span=(0, 1), cell=cell),
        vector(losses, PLAIN, formula(r"-\log\ p"), cell=cell),
        gap=34,
        align=END,
    )
    return Sheet(
        "The loss is the surprise at each true next token",
        column(
            body,
            label(f"The cross-entropy is their mean: {shown(losses.mean(), 3)}"),
            gap=20,
            align=END,
        ),
        {
            "tokens": labels(ids),
            "y": y,
            "t": t.astype(int),
            "losses": losses,
            "loss": losses.mean(),
        },
        f"A row is the prediction after that token. The columns are {len(ids)} of the "
        f"{logs.shape[1]:,} tokens in the vocabulary. {_about(found, text, pair)}",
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
    )


def rnn_alignment(
    text: str = "I like the red house", pair: str | None = None, model: Any = None
) -> Sheet:
    """The alignment map of an RNN with attention."""
    loaded, about = translator(model, "rnn-bahdanau")
    if (own := traced(loaded, text, pair).maps.get("rnn")) is None:
        raise NlmError(f"{name_of(model)} is a Transformer.\nDraw cross-attention, or give an RNN.")
    return Sheet(
        "The weights show where the decoder looks for each word",
        _alignment(own.weights[0, 0], own.query_tokens, own.key_tokens),
        {"source": own.key_tokens, "target": own.query_tokens, "weights": own.weights[0, 0]},
        "A row holds the weights behind that token, as in Bahdanau et al. (2015). Each state of "
        f"the encoder knows the whole source, so the weight may fall on a neighbour. {about}",
    )


def _alignment(weights: np.ndarray, target: list[str], source: list[str], which: str = "") -> Box:
    across, down = (
        float(np.clip(630 / len(source), LINE, 76)),
        float(np.clip(300 / len(target), LINE, 40)),
    )
    digits = 2 if across >= 50 else None
    heading = label("source: keys and values", KEY, bold=True)
    shades = matrix(
        weights, ATTENTION, heading, target, source, digits=digits, span=(0, 1), cell=(across, down)
    )
    return column(row(label("token being\npredicted", QUERY, bold=True), shades), aside(which))


def _about(found: Reading, text: str, pair: str | None) -> str:
    if found.source and not pair and text != QUESTION:
        return f"With no --pair, the model's own translation stands for the true one. {found.about}"
    return found.about


FIGURES = teacher_forcing, cross_entropy, cross_attention, rnn_alignment
