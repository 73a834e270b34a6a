"""The models before the Transformer, drawn from their configs."""

import dataclasses
from itertools import pairwise
from typing import Any

from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import (
    START,
    Box,
    Wire,
    aside,
    column,
    grid,
    label,
    row,
    titled,
    wired,
)
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.blocks import config_of, part
from nlm_jax.figures.lectures.subjects import name_of, words_of
from nlm_jax.figures.shapes import chip
from nlm_jax.report.style import BLUE, GREEN, GREY, ORANGE, PINK, SKY, YELLOW

SOURCE, TARGET = "Where is the library", "Dónde está la biblioteca"


def seq2seq(text: str = SOURCE, pair: str | None = None, model: Any = "rnn") -> Sheet:
    """An RNN translator, and its bottleneck."""
    config = config_of(model, Seq2SeqConfig, "encoder-decoder")
    return Sheet(
        "Without attention, one vector has to carry the whole source",
        _translator(dataclasses.replace(config, attention="none"), text, pair),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. However long the source is, the decoder is given "
        f"{config.width} numbers.",
    )


def seq2seq_attention(
    text: str = SOURCE, pair: str | None = None, model: Any = "rnn-bahdanau"
) -> Sheet:
    """The same with Bahdanau's attention, or Luong's."""
    config = config_of(model, Seq2SeqConfig, "encoder-decoder")
    if config.attention == "none":
        raise NlmError(f"{name_of(model)} has no attention.\nDraw seq2seq, or give rnn-luong.")
    how = {
        "bahdanau": "Bahdanau's decoder asks with its previous state, and reads the answer.",
        "luong": "Luong's decoder asks with its new state, and predicts from the answer.",
    }
    return Sheet(
        "With attention, the decoder looks back at every source state",
        _translator(config, text, pair),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. One step's attention is drawn. "
        f"{how[config.attention]}",
    )


def word2vec(text: str = "this movie is really great", model: Any = "skip-gram") -> Sheet:
    """CBOW and skip-gram."""
    config, words = config_of(model, Word2VecConfig, "encoder"), words_of(text)
    if len(words) < 2:
        raise NlmError("A word needs a context.\nGive two words or more.")
    middle = len(words) // 2
    context = [w for at, w in enumerate(words) if 0 < abs(at - middle) <= config.window]

    def panel(title: str, given: list[str], hidden: str, predicted: list[str]) -> Box:
        inputs, outputs = (
            [chip(w, BLUE, 60) for w in given],
            [chip(w, GREEN, 60) for w in predicted],
        )
        vector = part(hidden, YELLOW, f"{config.width} numbers")
        wires = [Wire(box, vector, "rl") for box in inputs] + [
            Wire(vector, box, "rl") for box in outputs
        ]
        return titled(title, wired(row(column(*inputs), vector, column(*outputs), gap=36), wires))

    return Sheet(
        "word2vec learns a vector for each word from the words around it",
        row(
            panel("CBOW: the context predicts the word", context, "mean vector", [words[middle]]),
            panel(
                "Skip-gram: the word predicts its context", [words[middle]], "its vector", context
            ),
            gap=44,
        ),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. The context is up to {config.window} words each "
        "way.",
    )


def elmo(text: str = "sit on a bank", model: Any = "elmo-small") -> Sheet:
    """ELMo's two language models, and the mix of their layers."""
    config, words = config_of(model, BiLMConfig, "encoder"), words_of(text)
    cell, half = config.cell.upper(), str(config.width // 2)
    wires, panels, lasts = [], [], []
    for way, colour in {"forward": SKY, "backward": YELLOW}.items():
        rows = [[chip(word, BLUE, 50) for word in words]]
        rows += [[part(cell, colour, half) for _ in words] for _ in range(config.layers)]
        wires += [Wire(*ends) for own in zip(*rows, strict=True) for ends in pairwise(own)]
        for line in rows[1:]:
            along = pairwise(line if way == "forward" else line[::-1])
            wires += [Wire(*ends, "rl" if way == "forward" else "lr") for ends in along]
        panels.append(column(grid(rows[::-1], (20, 20)), label(f"{way} language model", bold=True)))
        lasts.append(rows[-1][-1])
    joined = part(
        f'the states at "{words[-1]}", side by side',
        PINK,
        f"{config.layers + 1} layers × {config.width}",
    )
    mixed = part("a learned mix of the layers", GREEN, f"{config.width} numbers")
    wires += [*(Wire(last, joined, "tb", ORANGE, 1.8) for last in lasts), Wire(joined, mixed)]
    top = row(Box(panels[0].width - 60, 0), column(mixed, joined, gap=18))
    return Sheet(
        "ELMo reads a sentence both ways, so a word's vector depends on it",
        wired(column(top, row(*panels, gap=44), gap=40), wires),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. The embeddings count as a layer. Each direction is "
        "trained to predict the next token that it would read.",
    )


def _translator(config: Seq2SeqConfig, text: str, pair: str | None) -> Box:
    source, target = words_of(text), words_of(pair or (TARGET if text == SOURCE else "y₁ y₂ y₃"))
    size = f"{config.layers} × " * (config.layers > 1) + str(config.width)
    cell = config.cell.upper() if config.cell != "plain" else "RNN"
    encoder = [part("bi" * config.bidirectional + cell, SKY, size) for _ in source]
    decoder = [part(cell, YELLOW, size) for _ in range(len(target) + 1)]
    inputs = [chip(word) for word in (*source, "<s>", *target)]
    outputs = [chip(word, GREEN) for word in (*target, "</s>")]
    looks = config.attention != "none"
    bridge = part("last state", GREY if looks else ORANGE, str(config.width))
    cells, blank = [*encoder, bridge, *decoder], [Box(0, 0) for _ in range(len(source) + 1)]
    lines = [[*blank, *outputs], cells, [*inputs[: len(source)], Box(0, 0), *inputs[len(source) :]]]
    wires = [Wire(*ends, "rl") for ends in pairwise(cells)]
    wires += [Wire(b, a, "lr") for a, b in pairwise(encoder) if config.bidirectional]
    wires += [
        Wire(*ends)
        for ends in zip([*inputs, *decoder], [*encoder, *decoder, *outputs], strict=True)
    ]
    body = grid(lines, (18, 22))
    if not looks:
        return wired(column(body, aside("encoder on the left, decoder on the right")), wires)

    weights = part(
        f"{config.score.replace('_', ' ')} scores, softmax", PINK, "a weight for each word"
    )
    context = part("weighted sum", PINK, str(config.width))
    wires += [Wire(state, weights, "tb", PINK) for state in encoder] + [
        Wire(weights, context, "rl", PINK)
    ]
    if config.attention == "bahdanau":
        wires += [Wire(bridge, weights, "tb", ORANGE), Wire(context, decoder[0], "bl", ORANGE, 1.8)]
    else:
        wires += [
            Wire(decoder[0], weights, "tb", ORANGE),
            Wire(context, outputs[0], "bl", ORANGE, 1.8),
        ]
    # It ends above the last state, so that its arrows pass to the left of the outputs.
    top = row(weights, context, gap=24)
    shift = grid([line[: len(source) + 1] for line in lines], (18, 22)).width + 12 - top.width
    top, body = row(Box(max(0, shift), 0), top, gap=0), row(Box(max(0, -shift), 0), body, gap=0)
    return wired(column(top, body, gap=14, align=START), wires)


FIGURES = seq2seq, seq2seq_attention, word2vec, elmo
