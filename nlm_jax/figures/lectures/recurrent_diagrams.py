"""The models before the Transformer, drawn from their configs."""

import dataclasses
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import softmax

from nlm_jax.config.architecture import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.figures.boxes import END, Box, column, framed, grid, overlay, row
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.subjects import (
    DIAGRAM,
    QUESTION,
    START_TOKEN,
    config_of,
    name_of,
    target_words,
    words_of,
)
from nlm_jax.figures.roles import (
    ALIKE,
    ATTENTION,
    FEED_FORWARD,
    MARK,
    OUTPUT,
    PLAIN,
    QUERY,
    TOKEN,
    VALUE,
)
from nlm_jax.figures.shapes import block, chip, part, plus, upright_bar
from nlm_jax.figures.text import aside, formula, label, named, titled
from nlm_jax.figures.wires import Wire, wired

DIRECTIONS = ALIKE[2], ALIKE[1]  # the colours of ELMo's two


def three_questions(text: str = QUESTION) -> Sheet:
    """Translation as the likeliest text: modelling, learning and search."""
    terms = [
        formula(tex, colour, 34)
        for tex, colour in (
            (r"\mathrm{argmax}_y", OUTPUT),
            (r"p(y \mid x,", ATTENTION),
            (r"\theta", FEED_FORWARD),
        )
    ]
    rule = row(formula("y^* =", size=34), *terms, formula(")", ATTENTION, 34), gap=8)
    cards = [
        part("search", OUTPUT, "how to find the\nlikeliest translation", 230),
        part("modelling", ATTENTION, "which network gives\nthe probabilities", 230),
        part("learning", FEED_FORWARD, "how to set its\nweights from pairs", 230),
    ]
    frames = (3, 1, 2)
    wires = [Wire(card, term) for card, term in zip(cards, terms, strict=True)]
    given = row(
        formula("x"),
        label(f"is the source, {excerpt(text, 40)}, and"),
        formula("y"),
        label("is any translation."),
        gap=8,
    )
    body = column(
        given, Box(), rule, Box(0, 30), row(*map(from_frame, frames, cards), gap=40), gap=22
    )
    return Sheet(
        "Search looks for the translation with the highest probability",
        wired(body, wires),
        {"source": text},
        "The three questions are Lena Voita's, as Vu's lecture asks them.",
        ["A model gives each translation a probability", "Learning chooses the model's weights"],
        DIAGRAM,
    )


def seq2seq(text: str = QUESTION, pair: str | None = None, model: Any = "rnn") -> Sheet:
    """An RNN translator, and its bottleneck."""
    config = config_of(model, Seq2SeqConfig, "encoder-decoder")
    source, target = words_of(text), target_words(text, pair)
    encoder = _states("h", VALUE, len(source))
    read = [*map(chip, source)]
    decoder = _states("s", QUERY, len(target) + 1)
    fed = [*map(chip, ["<s>", *target])]
    outputs = [chip(word, OUTPUT) for word in (*target, "</s>")]
    bridge = part("one\nvector", MARK)
    blank = [Box() for _ in range(len(source) + 1)]
    cells = [[*blank, *outputs], [*encoder, bridge, *decoder], [*read, Box(), *fed]]
    wires = [Wire(*ends, "rl") for ends in pairwise(cells[1])]
    wires += map(Wire, read + fed + decoder, encoder + decoder + outputs)
    names = label("encoder", VALUE, bold=True), Box(340), label("decoder", QUERY, bold=True)
    return Sheet(
        "Without attention, one vector carries the whole source",
        column(wired(grid(cells, (20, 50)), wires), row(*names), gap=26),
        dataclasses.asdict(config),
        f"However long the source is, the decoder of {name_of(model)} is given {config.width} "
        "numbers.",
        origin=DIAGRAM,
    )


def seq2seq_attention(
    text: str = QUESTION, pair: str | None = None, model: Any = "rnn-bahdanau"
) -> Sheet:
    """One step of Bahdanau's attention."""
    config = config_of(model, Seq2SeqConfig, "encoder-decoder")
    if config.attention == "none":
        raise NlmError(f"{name_of(model)} has no attention.\nDraw seq2seq, or give rnn-luong.")
    is_luong = config.attention == "luong"
    source = words_of(text)
    target = [*target_words(text, pair), "</s>"]
    # The second word of the translation is drawn as if it came from the source's second word.
    weights = softmax(-1.6 * np.abs(np.arange(len(source)) - min(1, len(source) - 1)))
    encoder, read = _states("h", VALUE, len(source)), [*map(chip, source)]
    decoder, fed = _states("s", QUERY, 2), [*map(chip, [START_TOKEN, target[0]])]
    scores = [part("score", QUERY) for _ in source]
    bars = [upright_bar(own, height=56) for own in weights]
    context = part(named("context", r"c = \Sigma_i\, \alpha_i\, h_i"), ATTENTION)
    pitch = max(box.width for box in (*read, *scores))

    def spread(boxes: list[Box]) -> Box:
        return row(*(overlay(box, Box(pitch)) for box in boxes), gap=22)

    inlets = [Box() for _ in source]
    normalise = part(
        named("softmax gives the weights", r"\alpha_i"), ATTENTION, width=spread(inlets).width
    )
    weighing = column(spread(bars), normalise, spread(inlets), gap=0)
    levels = (
        from_frame(4, context),
        from_frame(3, weighing),
        from_frame(2, spread(scores)),
        spread(encoder),
        spread(read),
    )
    predict, output = part("linear,\nsoftmax", OUTPUT), chip(target[1], OUTPUT)
    later = decoder[1] if is_luong else from_frame(4, decoder[1])
    cells = [
        [Box(), from_frame(5, output)],
        [Box(), from_frame(5, predict)],
        [Box(0, 46)],
        [decoder[0], later],
        fed,
    ]
    wires = [*map(Wire, read + fed, encoder + decoder)]
    wires += [Wire(*ends, "rl") for ends in pairwise(encoder + decoder)]
    wires += [Wire(b, a, "lr") for a, b in pairwise(encoder) if config.bidirectional]
    wires += [Wire(*ends, "tb", VALUE, 2) for ends in zip(encoder, scores, strict=True)]
    wires += [*map(Wire, scores, inlets), *(Wire(own, context, "tb", ATTENTION) for own in bars)]
    wires.append(
        Wire(decoder[1] if is_luong else decoder[0], scores[-1], "tr", QUERY, 2.5, elbow=True)
    )
    wires += [Wire(b, a, "lr", QUERY, 2.5) for a, b in pairwise(scores)]
    wires += [Wire(decoder[1], predict), Wire(predict, output)]
    if is_luong:
        wires.append(Wire(context, predict, "rl", ATTENTION, 2.5))
    else:
        wires.append(Wire(context, decoder[1], "rt", ATTENTION, 2.5))
    body = row(column(*levels, gap=34), grid(cells, (70, 34)), gap=80, align=END)
    return Sheet(
        "Luong's decoder predicts from its state and the context"
        if is_luong
        else "Bahdanau's decoder attends first, and then takes its step",
        wired(body, wires),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}, whose score is {config.score.replace('_', ' ')}. "
        "The decoder's second step is drawn, with made-up weights. Purple is the query, and green "
        "is what the sum is made of.",
        [
            "The decoder is about to write its second word",
            f"Its {'new' if is_luong else 'previous'} state scores every state of the encoder",
            "The softmax turns the scores into weights",
            "The context is the weighted sum of the encoder's states"
            if is_luong
            else "The weighted sum of the states goes into the new state",
        ],
        "A diagram, with made-up weights",
    )


def luong_attention(text: str = QUESTION, pair: str | None = None) -> Sheet:
    """One step of Luong's attention."""
    return seq2seq_attention(text, pair, "rnn-luong")


def sequential_parallel(text: str = QUESTION) -> Sheet:
    """An RNN waits for each token, and self-attention does not."""
    words = words_of(text)
    panels = []
    for name, is_recurrent in {"RNN": True, "self-attention": False}.items():
        inputs = [*map(chip, words)]
        colour = VALUE if is_recurrent else ATTENTION
        states = [part(f"step {n + 1 if is_recurrent else 1}", colour) for n in range(len(words))]
        wires = [
            Wire(word, state)
            for n, word in enumerate(inputs)
            for state in (states[n : n + 1] if is_recurrent else states)
        ]
        wires += [Wire(*ends, "rl", colour, 2.5) for ends in pairwise(states) if is_recurrent]
        panels.append(titled(name, wired(grid([states, inputs], (24, 120)), wires)))
    return Sheet(
        "An RNN takes a step for each word; attention takes one",
        row(*panels, gap=70),
        {"steps": {"rnn": len(words), "self-attention": 1}},
        "A step here is work that has to wait for earlier work, within one layer. It holds for "
        "reading a text, and for training. Generating still takes a step for each token.",
        origin=DIAGRAM,
    )


def word2vec(text: str = "She keeps money in banks", model: Any = "skip-gram") -> Sheet:
    """CBOW and skip-gram."""
    config = config_of(model, Word2VecConfig, "encoder")
    words = words_of(text)
    if len(words) < 2:
        raise NlmError("A word needs a context.\nGive two words or more.")
    middle = len(words) // 2
    context = [w for at, w in enumerate(words) if 0 < abs(at - middle) <= config.window]

    def panel(title: str, does: str, given: list[str], hidden: str, predicted: list[str]) -> Box:
        inputs = [chip(word, TOKEN, 84) for word in given]
        outputs = [chip(word, OUTPUT, 84) for word in predicted]
        middle = part(hidden, TOKEN)
        wires = [Wire(box, middle, "rl") for box in inputs]
        wires += [Wire(middle, box, "rl") for box in outputs]
        body = row(column(*inputs, gap=22), middle, column(*outputs, gap=22), gap=50)
        return titled(title, column(aside(does), wired(body, wires), gap=20))

    word = [words[middle]]
    cbow = panel("CBOW", "the context predicts the word", context, "mean\nvector", word)
    skip_gram = panel("skip-gram", "the word predicts its context", word, "its\nvector", context)
    sentence = row(*(chip(w, MARK if n == middle else TOKEN) for n, w in enumerate(words)), gap=3)
    return Sheet(
        "word2vec learns a word's vector from the words around it",
        column(sentence, row(cbow, skip_gram, gap=80), gap=30),
        dataclasses.asdict(config),
        f"In {name_of(model)}, a vector has {config.width} numbers, and the context is up to "
        f"{config.window} words each way.",
        origin=DIAGRAM,
    )


def elmo(text: str = "a bank loan", model: Any = "elmo-small") -> Sheet:
    """ELMo's two language models, and the mix of their layers."""
    config = config_of(model, BiLMConfig, "encoder")
    words = words_of(text)
    at = (len(words) - 1) // 2
    wires = []
    panels = []
    for frame, (way, colour) in enumerate(zip(("forward", "backward"), DIRECTIONS, strict=True), 1):
        names = [words] + [[config.cell.upper()] * len(words)] * config.layers
        rows = [
            [
                framed(label(name), colour if n == at else PLAIN, 62, 6, 0.45 if n == at else 0.05)
                for n, name in enumerate(own)
            ]
            for own in names
        ]
        wires += [Wire(*ends) for own in zip(*rows, strict=True) for ends in pairwise(own)]
        for line in rows[1:]:
            along = pairwise(line if way == "forward" else line[::-1])
            wires += [Wire(*ends, "rl" if way == "forward" else "lr") for ends in along]
        panels.append(
            from_frame(frame, column(grid(rows[::-1], (18, 56)), label(way, bold=True), gap=14))
        )
    pairs = [
        row(*(block(1, 2, colour, side=28) for colour in DIRECTIONS), gap=0)
        for _ in range(config.layers + 1)
    ]
    shares = [formula(rf"\times\, w_{n}") for n in range(config.layers + 1)]
    total, mixed = plus(), block(4, 1, TOKEN, side=28)
    cells = [
        [from_frame(3, pair), from_frame(4, share)]
        for pair, share in zip(pairs, shares, strict=True)
    ]
    joined = column(grid(cells[::-1], (8, 56)), from_frame(3, label("joined", bold=True)), gap=14)
    wires += [*(Wire(share, total, "rl") for share in shares), Wire(total, mixed, "rl")]
    ending = column(row(total, mixed, gap=24), label(f'"{words[at]}"', bold=True), gap=14)
    return Sheet(
        "ELMo's vector is a weighted sum of the layers",
        wired(row(*panels, joined, from_frame(4, ending), gap=34), wires),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. The embeddings count as layer 0, and the sum's "
        "weights are learned for each task. Each direction is trained to predict the next token "
        "that it would read.",
        [
            "One language model reads the text forward",
            "Another reads it backward",
            "In each layer, a word's two states are joined",
        ],
        origin=DIAGRAM,
    )


def _states(letter: str, colour: str, count: int) -> list[Box]:
    return [part(formula(f"{letter}_{{{n + 1}}}"), colour, width=54) for n in range(count)]
