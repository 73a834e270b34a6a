"""How BERT is pre-trained and fine-tuned."""

import dataclasses
from typing import Any

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.figures.boxes import Box, column, grid, overlay, row
from nlm_jax.figures.lectures.subjects import config_of, embedded, name_of, words_of
from nlm_jax.figures.pages import Sheet
from nlm_jax.figures.roles import ATTENTION, OUTPUT, PLAIN, TOKEN
from nlm_jax.figures.shapes import chip, matrix, part
from nlm_jax.figures.text import label, titled
from nlm_jax.figures.wires import Wire, rightwards, wired


def text_classification(text: str = "This movie is great") -> Sheet:
    """From words to a matrix to a class."""
    words = words_of(text)
    x = matrix(embedded(words, 6), TOKEN, "word vectors", words, digits=None, cell=(30, 30))
    classes = column(chip("positive", OUTPUT, 110), chip("negative", OUTPUT, 110))
    return Sheet(
        "A classifier reads a text as a matrix of word vectors",
        rightwards(
            x, part("neural\nnetwork", ATTENTION), part("linear,\nsoftmax", OUTPUT), classes, gap=44
        ),
        {"words": words},
        "Each row is one word's embedding, here as random shades. The output is a probability for "
        "each class.",
    )


def bert_pre_training(
    text: str = "this movie is great", pair: str = "I loved it", model: Any = "bert-base"
) -> Sheet:
    """BERT's two objectives."""
    config = config_of(model, TransformerConfig, "encoder")
    first, second = words_of(text), words_of(pair)
    tokens = ["[CLS]", *first, "[SEP]", *second, "[SEP]"]
    heads = {0: chip("is next?", OUTPUT)}
    for at in (1 + (len(first) - 1) // 2, 2 + len(first) + (len(second) - 1) // 2):
        heads[at], tokens[at] = chip(tokens[at], OUTPUT), "[MASK]"
    sizes = f"{config.layers} blocks, {config.heads} heads, width {config.width:,}"
    sizes += f", vocabulary {config.vocab_size:,}"
    return Sheet(
        "BERT predicts masked tokens, and whether a text is next",
        column(label("targets", OUTPUT, bold=True), _bert(tokens, heads, sizes, 44)),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. Each word stands for one token here, though BERT "
        "splits rare ones. The top row holds the targets, not a model's predictions. Of the "
        "tokens, 15% are chosen to be predicted. The slide has them all masked, but 80% of them "
        "are; 10% become a random token, and 10% stay.",
    )


def bert_fine_tuning(model: Any = "bert-base") -> Sheet:
    """BERT's four shapes of fine-tuning."""
    config = config_of(model, TransformerConfig, "encoder")
    shapes = {
        "a pair: MNLI, QQP, MRPC": ("[CLS] it rains [SEP] it's wet", {0: "entails"}),
        "one text: SST-2, CoLA": ("[CLS] this movie is great", {0: "positive"}),
        "an answer: SQuAD": ("[CLS] where? [SEP] in New York", {4: "start", 5: "end"}),
        "tags: CoNLL-2003": ("[CLS] Einstein left Munich", {1: "B-PER", 2: "O", 3: "B-LOC"}),
    }
    panels = [
        titled(title, _bert(text.split(), {at: chip(name, OUTPUT) for at, name in heads.items()}))
        for title, (text, heads) in shapes.items()
    ]
    return Sheet(
        "One pretrained encoder, and a small head for each task",
        grid([panels[:2], panels[2:]], (60, 36)),
        dataclasses.asdict(config),
        f"Each orange box is a linear layer on {config.width:,} numbers, the width of "
        f"{name_of(model)}, and only those start from random weights. The closing [SEP] is left "
        "out.",
    )


def _bert(tokens: list[str], heads: dict[int, Box], sizes: str = "", gap: float = 22) -> Box:
    inputs = [chip(token, PLAIN if token.startswith("[") else TOKEN) for token in tokens]
    widths = [max(box.width, heads.get(at, box).width) for at, box in enumerate(inputs)]

    def spread(boxes: list[Box]) -> Box:
        return row(*(overlay(box, Box(w)) for box, w in zip(boxes, widths, strict=True)), gap=6)

    above, below = ([Box() for _ in tokens] for _ in range(2))
    encoder = part("BERT", ATTENTION, sizes, spread(inputs).width)
    middle = column(spread(above), encoder, spread(below), gap=0)
    wires = [Wire(*ends) for ends in zip(inputs, below, strict=True)]
    wires += [Wire(above[at], head) for at, head in heads.items()]
    outputs = [heads.get(at, Box()) for at in range(len(tokens))]
    return wired(column(spread(outputs), middle, spread(inputs), gap=gap), wires)


FIGURES = text_classification, bert_pre_training, bert_fine_tuning
