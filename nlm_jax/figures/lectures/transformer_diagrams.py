"""The three families of Transformer, drawn from their configs."""

import dataclasses
from itertools import pairwise
from typing import Any

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.figures.boxes import (
    END,
    Box,
    Wire,
    aside,
    column,
    framed,
    grid,
    label,
    row,
    titled,
    wired,
)
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.blocks import config_of, part, upwards
from nlm_jax.figures.lectures.subjects import name_of
from nlm_jax.figures.shapes import chip
from nlm_jax.report.style import BLUE, GREEN, GREY, ORANGE, PINK, SKY, YELLOW

WIDE = 216  # every part of a stack, so that the residuals pass them all
ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU", "silu": "SiLU", "tanh": "tanh"}
LEGEND = "A line that passes a sublayer is its residual connection."


def encoder_decoder(model: Any = "transformer-base") -> Sheet:
    """The original Transformer."""
    config = config_of(model, TransformerConfig, "encoder-decoder")
    encoder, _ = _stack(config, config.layers, "self-attention")
    layers = config.decoder_layers or config.layers
    decoder, cross = _stack(config, layers, "masked self-attention", "cross-attention")
    memory = part("keys and values", GREY, f"S × {config.width:,}", WIDE)
    left = upwards(label("source: S tokens"), _embeddings(config, "S"), *encoder, memory)
    right = upwards(
        label("target so far: T tokens"), _embeddings(config, "T"), *decoder, *_output(config)
    )
    body = row(
        column(left, label("Encoder", bold=True)),
        column(right, label("Decoder", bold=True)),
        gap=70,
        align=END,
    )
    return Sheet(
        "The encoder reads the source, and every decoder block looks at its output",
        wired(body, [Wire(memory, cross, "rl", BLUE, 2, turn=60)]),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. {LEGEND}",
    )


def decoder_only(model: Any = "llama-3.3-70b") -> Sheet:
    """GPT's and Llama's stack."""
    config = config_of(model, TransformerConfig, "decoder")
    stack, _ = _stack(config, config.layers, "masked self-attention")
    return Sheet(
        "A language model is the decoder alone",
        upwards(label("text so far: T tokens"), _embeddings(config, "T"), *stack, *_output(config)),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. {LEGEND}",
    )


def bert_pre_training(model: Any = "bert-base") -> Sheet:
    """BERT's two objectives."""
    config = config_of(model, TransformerConfig, "encoder")
    tokens = ["[CLS]", "this", "[MASK]", "is", "great", "[SEP]", "I", "[MASK]", "it", "[SEP]"]
    words = f"{config.width:,} → {config.vocab_size:,}"
    heads = {
        0: part("is next?", ORANGE, f"{config.width:,} → 2"),
        2: part("movie", GREEN, words),
        7: part("loved", GREEN, words),
    }
    return Sheet(
        "BERT learns to fill in hidden tokens, and to tell if one text follows another",
        _bert(config, tokens, heads),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. Of the tokens, 15% are chosen to be predicted. The "
        "slide has them all masked, but 80% of them are; 10% become a random token, and 10% stay.",
    )


def bert_fine_tuning(model: Any = "bert-base") -> Sheet:
    """BERT's four shapes of fine-tuning."""
    config = config_of(model, TransformerConfig, "encoder")
    classes = f"{config.width:,} → classes"
    shapes = {
        "A pair: MNLI, QQP, MRPC, SWAG": (
            "[CLS] it rains [SEP] it's wet",
            {0: ("entails", classes)},
        ),
        "One text: SST-2, CoLA": ("[CLS] this movie is great", {0: ("positive", classes)}),
        "An answer: SQuAD": (
            "[CLS] where? [SEP] in New York",
            {4: ("start", f"{config.width:,} → 1"), 5: ("end", f"{config.width:,} → 1")},
        ),
        "Tags: CoNLL-2003": (
            "[CLS] Einstein left Munich",
            {
                n: (tag, f"{config.width:,} → tags")
                for n, tag in enumerate(("B-PER", "O", "B-LOC"), 1)
            },
        ),
    }
    panels = [
        titled(
            title,
            _bert(
                config,
                text.split(),
                {at: part(name, GREEN, size) for at, (name, size) in heads.items()},
            ),
        )
        for title, (text, heads) in shapes.items()
    ]
    return Sheet(
        "One pretrained encoder, and a small new head for each kind of task",
        grid([panels[:2], panels[2:]], (34, 26)),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. Only the green parts start from random weights. The "
        "closing [SEP] is left out.",
    )


def _stack(config: TransformerConfig, layers: int, *attentions: str) -> tuple[list[Box], Box]:
    """The repeated block with any final norm, and the block's last attention."""
    norm = "layer norm" if config.norm == "layer" else "RMS norm"
    shared = f", {config.key_value_heads} of keys" if config.key_width < config.query_width else ""
    heads = f"{config.heads} heads of {config.query_width // config.heads}{shared}"
    widths = f"{config.width:,} → {config.feed_forward_width:,} → {config.width:,}"
    activation = "gated " * config.gated + ACTIVATIONS[config.activation]
    sublayers = [part(name, YELLOW, heads, WIDE) for name in attentions]
    sublayers.append(part(f"feed-forward, {activation}", SKY, widths, WIDE))

    parts, wires = [Box(0, 0)], []
    for sublayer in sublayers:
        total = part("add" if config.norm_first else f"add, {norm}", PINK, width=WIDE)
        fork = Box(0, 0)
        parts += [fork, *[part(norm, PINK, width=WIDE)] * config.norm_first, sublayer, total]
        wires.append(Wire(fork, total, "rr", turn=WIDE / 2 + 14))
    solid = [box for box in parts if box.width]
    wires += [Wire(*ends) for ends in pairwise(solid)]
    inside = row(Box(10, 0), column(*reversed(parts[1:]), gap=11), Box(10, 0), gap=4)
    entry = Wire(block := framed(wired(inside, wires), GREY, pad=12, fill=0.06), solid[0], "bb")
    repeated = row(
        Box(44, 0),
        wired(block, [entry]),
        column(label(f"× {layers}", 14, bold=True), Box(44, 0), gap=0),
        gap=6,
    )
    return [repeated, *[part(norm, PINK, width=WIDE)] * config.norm_first], sublayers[-2]


def _embeddings(config: TransformerConfig, length: str) -> Box:
    added = config.positions in ("learned", "sinusoidal")
    name = f"embeddings + {config.positions} positions" if added else "embeddings"
    acting = (
        ""
        if added or config.positions == "none"
        else f"; {config.positions} positions in attention"
    )
    return part(name, GREEN, f"{length} × {config.width:,}{acting}", WIDE)


def _output(config: TransformerConfig) -> list[Box]:
    size = f"T × {config.vocab_size:,}"
    return [part("linear, softmax", ORANGE, size, WIDE), label("each next token")]


def _bert(config: TransformerConfig, tokens: list[str], heads: dict[int, Box]) -> Box:
    inputs = [chip(token, GREY if token.startswith("[") else BLUE) for token in tokens]
    widths = [max(box.width, heads.get(at, box).width) for at, box in enumerate(inputs)]

    def spread(boxes: list[Box]) -> Box:
        return row(
            *(column(box, Box(w, 0), gap=0) for box, w in zip(boxes, widths, strict=True)), gap=6
        )

    above, below = ([Box(0, 0) for _ in tokens] for _ in range(2))
    sizes = f"{config.layers} blocks, {config.heads} heads, {len(tokens)} × {config.width:,}"
    encoder = framed(
        column(label("Transformer encoder"), aside(sizes), gap=0), YELLOW, spread(inputs).width, 12
    )
    middle = column(spread(above), encoder, spread(below), gap=0)
    wires = [Wire(*ends) for ends in zip(inputs, below, strict=True)]
    wires += [Wire(above[at], head) for at, head in heads.items()]
    outputs = [heads.get(at, Box(0, 0)) for at in range(len(tokens))]
    return wired(column(spread(outputs), middle, spread(inputs), gap=18), wires)


FIGURES = encoder_decoder, decoder_only, bert_pre_training, bert_fine_tuning
