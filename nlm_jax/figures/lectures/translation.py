"""Pohland's running example in training: what a translator reads, predicts and looks at."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from nlm_jax.api.model import Model
from nlm_jax.api.tracing import Trace
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, Wire, aside, column, grid, label, row, wired
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.small_translator import QUESTION, translator
from nlm_jax.figures.lectures.subjects import name_of, traced
from nlm_jax.figures.shapes import chip, chips, matrix, shown, sign, vector, weight_map
from nlm_jax.report.style import BLUE, GREEN

REORDERED = "I want to see the old library today"
SPECIALS = "The decoder's first token and </s> are the slides' <SOS> and <EOS>."
forward = nnx.jit(lambda module, source, read: module(source[None], read[None])[0])


def logits_for(
    model: Model, trace: Trace
) -> tuple[list[int], Float[np.ndarray, "length vocabulary"]]:
    """What the decoder reads, and its logits for the token after each."""
    logits = forward(model.module, np.array(trace.ids), np.array(trace.read))
    return trace.read, np.asarray(logits)


def _of_the_target(text: str, pair: str | None) -> str:
    is_known = pair or text == QUESTION
    return (
        "" if is_known else "With no --pair, the model's own translation stands for the true one. "
    )


def teacher_forcing(text: str = QUESTION, pair: str | None = None, model: Any = None) -> Sheet:
    """The decoder's inputs, and its targets one step ahead."""
    loaded, about = translator(model)
    trace, labels = traced(loaded, text, pair), loaded.tokenizer.labels
    source, targets = labels(trace.ids), labels(trace.target)
    read = labels(trace.read)
    inputs, outputs = (
        [chip(token, BLUE) for token in read],
        [chip(token, GREEN) for token in targets],
    )
    rows = grid([[aside("decoder reads"), *inputs], [aside("is to predict"), *outputs]], (12, 34))
    shifted = wired(rows, (Wire(*ends, "bt") for ends in zip(inputs, outputs, strict=True)))
    return Sheet(
        "In training, the targets are the decoder's inputs moved by one",
        column(row(aside("encoder reads"), chips(source)), shifted, gap=22, align=START),
        {"source": source, "inputs": read, "targets": targets},
        "The decoder is given the true tokens, so all positions are trained at once. "
        f"{SPECIALS} {_of_the_target(text, pair)}{about}",
    )


def output_layer(text: str = QUESTION, model: Any = None, step: int = 2) -> Sheet:
    """From logits to probabilities to one token."""
    loaded, about = translator(model)
    read, logits = logits_for(loaded, traced(loaded, text))
    if step > len(read):
        raise NlmError(f"step is {step}.\nThe translation has {len(read)} steps.")
    logits, labels = logits[step - 1], loaded.tokenizer.labels
    probabilities, best = np.asarray(jax.nn.softmax(logits)), int(logits.argmax())
    ids = sorted(np.argsort(-logits)[:8].tolist())
    names = [f"{token}  ({index})" for token, index in zip(labels(ids), ids, strict=True)]
    steps = row(
        vector(logits[ids], "logits", names),
        sign("→", "softmax"),
        vector(
            probabilities[ids], "probabilities", digits=3, full=1, marked=[(ids.index(best), 0)]
        ),
        sign("→", "argmax"),
        label(str(best), 14),
        sign("→", "look up"),
        chip(labels([best])[0], GREEN),
    )
    return Sheet(
        "The last vector becomes a score for every token in the vocabulary",
        column(row(aside("so far"), chips(labels(read[:step]))), steps, gap=16, align=START),
        {"ids": ids, "logits": logits[ids], "probabilities": probabilities[ids], "best": best},
        f"The {len(ids)} likeliest of {len(logits):,} tokens, with their ids. {about}",
    )


def cross_entropy(text: str = QUESTION, pair: str | None = None, model: Any = None) -> Sheet:
    """Output probabilities against one-hot targets."""
    loaded, about = translator(model)
    trace, labels = traced(loaded, text, pair), loaded.tokenizer.labels
    read, logits = logits_for(loaded, trace)
    logs = np.asarray(jax.nn.log_softmax(logits))
    losses = -logs[np.arange(len(read)), trace.target]
    rivals = [index for index in np.argsort(-logs.max(0)).tolist() if index not in trace.target]
    ids = [*dict.fromkeys(trace.target), *rivals[:2]]
    y, t = np.exp(logs[:, ids]), np.equal.outer(trace.target, ids)
    body = row(
        matrix(y, "output Y", labels(read), labels(ids), full=1),
        matrix(t, "target T", (), labels(ids), digits=0, full=1),
        vector(losses, "−log p"),
        gap=22,
        align=END,
    )
    return Sheet(
        "The loss is the surprise at each true next token",
        column(
            body, label(f"cross-entropy = {shown(losses.mean(), 3)}, their mean", 14), align=END
        ),
        {
            "tokens": labels(ids),
            "y": y,
            "t": t.astype(int),
            "losses": losses,
            "loss": losses.mean(),
        },
        f"A row is the prediction after that token. The columns are {len(ids)} of the "
        f"{logs.shape[1]:,} in the vocabulary. {_of_the_target(text, pair)}{about}",
    )


def cross_attention(text: str = REORDERED, pair: str | None = None, model: Any = None) -> Sheet:
    """Where the Transformer's decoder looks in the source."""
    loaded, about = translator(model)
    trace = traced(loaded, text, pair)
    if "cross" not in trace.maps:
        raise NlmError(f"{name_of(model)} is an RNN.\nDraw rnn-alignment, or give a Transformer.")
    source, written = trace.maps["cross"].key_tokens, loaded.tokenizer.labels(trace.target)
    weights = trace.maps["cross"].weights.mean(1)
    panels = [weight_map(own, f"layer {n + 1}", written, source) for n, own in enumerate(weights)]
    return Sheet(
        "In cross-attention, the target asks and the source answers",
        grid([panels[at : at + 2] for at in range(0, len(panels), 2)], (26, 18)),
        {"source": source, "target": written, "weights": weights},
        "A row is where the decoder looks while it predicts that token, as the mean of the heads. "
        f"The queries are the decoder's, and the keys and values the encoder's. {about}",
    )


def rnn_alignment(text: str = REORDERED, pair: str | None = None, model: Any = None) -> Sheet:
    """The alignment map of an RNN with attention."""
    loaded, about = translator(model, "rnn-bahdanau")
    if (own := traced(loaded, text, pair).maps.get("rnn")) is None:
        raise NlmError(f"{name_of(model)} is a Transformer.\nDraw cross-attention, or give an RNN.")
    return Sheet(
        "An RNN's attention shows which source words it reads for each word",
        weight_map(own.weights[0, 0], "", own.query_tokens, own.key_tokens),
        {"source": own.key_tokens, "target": own.query_tokens, "weights": own.weights[0, 0]},
        "A row holds the weights behind that token, as in Bahdanau et al. (2015). Each state of "
        f"the encoder knows the whole source, so the weight may fall on another word. {about}",
    )


FIGURES = teacher_forcing, output_layer, cross_entropy, cross_attention, rnn_alignment
