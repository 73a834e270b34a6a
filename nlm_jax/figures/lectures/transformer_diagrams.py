"""The Transformer and its parts, drawn from a config."""

import dataclasses
from itertools import pairwise
from typing import Any

import numpy as np

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.figures.boxes import END, Box, column, framed, grid, row, spaced
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.subjects import (
    DIAGRAM,
    QUESTION,
    RANDOM,
    config_of,
    drawn,
    embedded,
    name_of,
    sizes_of,
    words_of,
)
from nlm_jax.figures.roles import ATTENTION, FEED_FORWARD, OUTPUT, PLAIN, POSITION, TOKEN
from nlm_jax.figures.shapes import LINE, arrow, block, chip, matrix, part, span_of, strip, table
from nlm_jax.figures.text import aside, formula, label, named
from nlm_jax.figures.wires import Wire, upwards, wired

WIDE = 250  # every part of a stack, so that the residuals pass them all
ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU", "silu": "SiLU", "tanh": "tanh"}
LEGEND = "A line that passes a sublayer is its residual connection."


def encoder_decoder(model: Any = "transformer-base") -> Sheet:
    """The original Transformer."""
    config = config_of(model, TransformerConfig, "encoder-decoder")
    encoder, _ = _stack(config, "self-attention")
    decoder, (_, cross, _) = _stack(config, "masked self-attention", "cross-attention")
    memory = part("encoder output", TOKEN, width=WIDE)
    left = upwards(_embeddings(config, "source"), *encoder, memory, gap=15)
    output = part("linear, softmax", OUTPUT, width=WIDE)
    right = upwards(_embeddings(config, "target"), *decoder, output, gap=15)
    before, after = (label(f"{name}\n× {n}", bold=True) for name, n in _depths(config).items())
    stacks = row(before, row(left, right, gap=70, align=END), after)
    return Sheet(
        "Every decoder block attends to the encoder's output",
        wired(stacks, [Wire(memory, cross, "rl", ATTENTION, 3, turn=64)]),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. Cross-attention makes its keys and values from the "
        f"encoder's output, and its queries from the target. {LEGEND}",
        origin=sizes_of(model),
    )


def unrolled_stack(model: Any = "transformer-base") -> Sheet:
    """The blocks of both stacks, one by one."""
    config = config_of(model, TransformerConfig, "encoder-decoder")
    encoders, decoders = (
        [part(f"{name} block {n + 1}", ATTENTION, width=WIDE) for n in range(count)]
        for name, count in _depths(config).items()
    )
    left = upwards(label("source"), *encoders, gap=24)
    right = upwards(label("target so far"), *decoders, label("next token", OUTPUT), gap=24)
    wires = (Wire(encoders[-1], own, "rl", ATTENTION, 2, turn=70) for own in decoders)
    return Sheet(
        "Only the last encoder block feeds the decoder",
        wired(row(left, right, gap=140, align=END), wires),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. The blocks have one shape, and each has its own "
        "weights.",
        origin=sizes_of(model),
    )


def three_attentions() -> Sheet:
    """Where the Transformer's three attentions are, and what each may see."""
    kinds = {
        "self-attention": (np.ones((4, 4)), "the source\nsees all of itself"),
        "masked self-attention": (np.tri(3), "the target sees\nits own past"),
        "cross-attention": (np.ones((3, 4)), "the target sees\nall the source"),
    }
    own, masked, cross = (part(name, ATTENTION, width=220) for name in kinds)
    first, second, third = (
        column(
            matrix(0.6 * seen, ATTENTION, digits=None, span=(0, 1), cell=(16, 16)),
            label(says),
            gap=4,
        )
        for seen, says in kinds.values()
    )
    memory, last = (part("feed-forward", FEED_FORWARD, width=220) for _ in range(2))
    left = upwards(chip("source"), own, memory, gap=62)
    right = upwards(chip("target so far"), masked, cross, last, chip("next token", OUTPUT), gap=62)
    beside = column(from_frame(3, third), Box(0, 0), from_frame(2, second), Box(0, 26), gap=6)
    stacks = row(left, right, gap=50, align=END)
    body = row(column(first, Box(0, 26), gap=6), stacks, beside, gap=26, align=END)
    wires = [Wire(first, own, "rl", PLAIN, head=False), Wire(memory, cross, "rl", ATTENTION, 3)]
    wires += [Wire(*ends, "lr", PLAIN, head=False) for ends in ((second, masked), (third, cross))]
    return Sheet(
        "Cross-attention lets the target read the source",
        wired(body, wires),
        {name: seen for name, (seen, _) in kinds.items()},
        "In each small matrix a row is a query, a column is a key, and blue is what may be seen. "
        "One block of each stack is drawn, without its residual connections and norms.",
        [
            "The encoder's self-attention sees the whole source",
            "The decoder's self-attention sees no later token",
        ],
        DIAGRAM,
    )


def encoder_block(text: str = QUESTION) -> Sheet:
    """One encoder block, with each token's path through it."""
    words = words_of(text)
    width = max(128, *(chip(word).width for word in words))
    paths = []
    for n, word in enumerate(words, start=1):
        x, z, r = (part(formula(f"{letter}_{{{n}}}"), TOKEN, width=70) for letter in "xzr")
        paths.append([r, part("feed-forward", FEED_FORWARD, width=width), z, x, chip(word, TOKEN)])
    outputs, networks, mixed, inputs, tokens = zip(*paths, strict=True)
    wires = [Wire(a, b, "tb", ATTENTION) for a in inputs for b in mixed]
    wires += [Wire(b, a) for path in paths for a, b in (*pairwise(path[:3]), path[3:])]
    cells = [
        [*(from_frame(3, box) for box in (Box(), *outputs))],
        [*(from_frame(3, box) for box in (aside("each token\nby itself"), *networks))],
        [*(from_frame(2, box) for box in (Box(), *mixed))],
        [from_frame(2, label("self-attention", ATTENTION, bold=True))],
        [Box(), *inputs],
        [Box(), *tokens],
    ]
    return Sheet(
        "Then the same feed-forward network updates each token",
        wired(grid(cells, (14, 32)), wires),
        {"tokens": words},
        "The feed-forward boxes are one network, with one set of weights. The block's outputs are "
        "the next block's inputs. Its residual connections and norms are left out.",
        [
            "A block gets one vector for each token",
            "Self-attention lets every token read all the others",
        ],
        DIAGRAM,
    )


def block_feed_forward(text: str = QUESTION, model: Any = "transformer-base") -> Sheet:
    """The block's feed-forward layer, on each token alone."""
    config = config_of(model, TransformerConfig, "encoder", "decoder", "encoder-decoder")
    words = words_of(text)
    width = 4
    x = embedded(words, width)
    up = drawn("up", width, 3 * width)
    down = drawn("down", 3 * width, width)
    hidden = np.maximum(x @ up, 0)
    stages = (
        (x, TOKEN, None),
        (hidden, FEED_FORWARD, (0, hidden.max())),
        (hidden @ down, TOKEN, None),
    )
    strips = [
        [strip(v[n], c, 24 * v.shape[1], 30, span=s or span_of(v)) for v, c, s in stages]
        for n in range(len(words))
    ]
    outer = named(f"{config.width:,} =", "d")
    inner = named(f"{config.feed_forward_width:,} =", "d_{ff}")
    steps = formula(r"W_1,\ \mathrm{ReLU}", FEED_FORWARD), formula("W_2", FEED_FORWARD)
    cells = [[Box(), Box(), steps[0], Box(), steps[1]]]
    cells += [
        [label(word), a, Box(), b, Box(), c] for word, (a, b, c) in zip(words, strips, strict=True)
    ]
    cells.append([Box(), outer, Box(), inner, Box(70), outer])
    wires = (Wire(*ends, "rl") for own in strips for ends in pairwise(own))
    rule = formula(r"\mathrm{FFN}(x) = W_2\ \mathrm{ReLU}(W_1 x + b_1) + b_2", size=28)
    key = aside("Every token has the same weights, and sees no other token.")
    return Sheet(
        "The feed-forward layer transforms each token on its own",
        column(rule, wired(grid(cells, (12, 14)), wires), key, gap=26),
        {"x": x, "hidden": hidden, "output": hidden @ down},
        f"The sizes are those of {name_of(model)}. The formula is the original Transformer's. The "
        "shades are of a small layer with random weights, in which the white cells are the zeros "
        "that ReLU leaves.",
        origin=RANDOM,
    )


def output_shapes(
    text: str = "<s> Dónde está la biblioteca", model: Any = "transformer-base"
) -> Sheet:
    """The shapes of X, Z and Y, from the decoder to the probabilities."""
    config = config_of(model, TransformerConfig, "decoder", "encoder-decoder")
    words = words_of(text)

    def shape(title: Box, columns: int, colour: str, tex: str, size: int) -> Box:
        sizes = formula(rf"N \times D_\mathrm{{{tex}}}"), aside(f"{len(words)} × {size:,}")
        return column(block(len(words), columns, colour, title, LINE + 2), *sizes, gap=6)

    names = column(spaced(map(label, words), LINE + 2), Box(0, 28), gap=0)
    body = row(
        names,
        shape(named("vectors", "X"), 4, TOKEN, "model", config.width),
        arrow("linear"),
        shape(named("logits", "Z"), 9, TOKEN, "vocab", config.vocab_size),
        arrow("softmax"),
        shape(named("probabilities", "Y"), 9, OUTPUT, "vocab", config.vocab_size),
        gap=14,
    )
    return Sheet(
        "Each token's vector becomes a row of probabilities",
        body,
        {"length": len(words), "width": config.width, "vocabulary": config.vocab_size},
        f"The sizes are those of {name_of(model)}. Each row of Y sums to 1.",
        origin=sizes_of(model),
    )


def decoder_only(model: Any = "llama-3.3-70b") -> Sheet:
    """GPT's and Llama's stack."""
    config = config_of(model, TransformerConfig, "decoder")
    stack, _ = _stack(config, "masked self-attention")
    output = part("linear, softmax", OUTPUT, width=WIDE)
    activation = ACTIVATIONS[config.activation]
    facts = {
        "blocks": f"{config.layers}",
        "width": f"{config.width:,}",
        "heads": f"{config.heads}",
        "key and value heads": f"{config.key_heads}",
        "feed-forward width": f"{config.feed_forward_width:,}",
        "activation": f"gated {activation}" if config.gated else activation,
        "positions": config.positions,
        "vocabulary": f"{config.vocab_size:,}",
    }
    diagram = upwards(_embeddings(config, "text"), *stack, output, gap=22)
    sizes = table([name_of(model).rpartition("/")[2], ""], [*facts.items()])
    return Sheet(
        "A language model is the decoder alone",
        row(label(f"× {config.layers}", bold=True), diagram, Box(20), sizes),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. {LEGEND}",
        origin=sizes_of(model),
    )


def _depths(config: TransformerConfig) -> dict[str, int]:
    return {"encoder": config.layers, "decoder": config.decoder_layers or config.layers}


def _stack(config: TransformerConfig, *attentions: str) -> tuple[list[Box], list[Box]]:
    """Return the repeated block with any final norm, and the block's sublayers."""
    norm = "layer norm" if config.norm == "layer" else "RMS norm"
    first = "norm, " if config.norm_first else ""
    sublayers = [part(first + name, ATTENTION, width=WIDE) for name in attentions]
    sublayers.append(part(f"{first}feed-forward", FEED_FORWARD, width=WIDE))
    parts = []
    wires = []
    for sublayer in sublayers:
        total = part("add" if config.norm_first else f"add, {norm}", PLAIN, width=WIDE)
        fork = Box()
        parts += [fork, sublayer, total]
        wires.append(Wire(fork, total, "rr", turn=max(own.width for own in sublayers) / 2 + 20))
    solid = [box for box in parts if box.width]
    wires += [Wire(*ends) for ends in pairwise(solid)]
    inside = row(Box(18), column(*reversed(parts), gap=12), Box(18), gap=4)
    whole = framed(wired(inside, wires), PLAIN, pad=10, fill=0.05)
    entered = wired(whole, [Wire(whole, solid[0], "bb")])
    last = [part(norm, PLAIN, width=WIDE)] if config.norm_first else []
    return [entered, *last], sublayers


def _embeddings(config: TransformerConfig, of: str) -> Box:
    if config.positions in ("learned", "sinusoidal"):
        return part(f"{of} embeddings + positions", POSITION, width=WIDE)
    return part(f"{of} embeddings", TOKEN, width=WIDE)
