"""The models before the Transformer, drawn from their configs."""

import dataclasses
from itertools import pairwise
from typing import Any

from nlm_jax.config.architecture import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, Box, column, grid, row
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import QUESTION, config_of, name_of, words_of
from nlm_jax.figures.roles import ATTENTION, OUTPUT, QUERY, TOKEN, VALUE
from nlm_jax.figures.shapes import chip, part
from nlm_jax.figures.text import aside, formula, label, named, titled
from nlm_jax.figures.wires import Wire, wired

TARGET = "Dónde está la biblioteca"


def seq2seq(text: str = QUESTION, pair: str | None = None, model: Any = "rnn") -> Sheet:
    """An RNN translator, and its bottleneck."""
    config = config_of(model, Seq2SeqConfig, "encoder-decoder")
    source, target = words_of(text), _target(text, pair)
    encoder = _states("h", VALUE, len(source))
    read = [*map(chip, source)]
    decoder = _states("s", QUERY, len(target) + 1)
    fed = [*map(chip, ["<s>", *target])]
    outputs = [chip(word, OUTPUT) for word in (*target, "</s>")]
    bridge = part("one\nvector", OUTPUT)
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
    target = [*_target(text, pair), "</s>"]
    encoder = _states("h", VALUE, len(source))
    read = [*map(chip, source)]
    decoder = _states("s", QUERY, 2)
    fed = [*map(chip, ["<s>", target[0]])]
    weights = _states(r"\alpha", ATTENTION, len(source))
    output = chip(target[1], OUTPUT)
    context = part(formula(r"c = \Sigma_i\, \alpha_i\, h_i"), VALUE)
    left = column(context, grid([weights, encoder, read], (34, 62)), gap=62)
    right = grid([[Box(), output], [Box(0, 30)], decoder, fed], (80, 62))
    wires = [*map(Wire, read + fed, encoder + decoder)]
    wires += [Wire(*ends, "rl") for ends in pairwise(encoder + decoder)]
    wires += [Wire(b, a, "lr") for a, b in pairwise(encoder) if config.bidirectional]
    wires += [Wire(*ends, "tb", VALUE, 2) for ends in zip(encoder, weights, strict=True)]
    wires += [Wire(own, context, "tb", VALUE, 2) for own in weights]
    asking = decoder[1] if is_luong else decoder[0]
    wires += [Wire(asking, own, "tb", QUERY) for own in weights]
    wires.append(Wire(decoder[1], output))
    fed_to, sides = (output, "rl") if is_luong else (decoder[1], "rt")
    wires.append(Wire(context, fed_to, sides, VALUE, 2.5))
    query = "s_2" if is_luong else "s_1"
    rule = formula(rf"\alpha_i = \mathrm{{softmax}}_i\ \mathrm{{score}}({query}, h_i)", ATTENTION)
    key = row(named("the query is", query, QUERY), rule, gap=50)
    return Sheet(
        "Luong's decoder attends with its new state, then predicts"
        if is_luong
        else "Bahdanau's decoder attends with its previous state",
        column(wired(row(left, right, gap=110, align=END), wires), key, gap=22),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}, whose score is {config.score.replace('_', ' ')}. "
        "The decoder's second step is drawn. Purple is the query, and green is what the sum is "
        "made of.",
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
    sentence = row(*(chip(w, OUTPUT if n == middle else TOKEN) for n, w in enumerate(words)), gap=3)
    return Sheet(
        "word2vec learns a word's vector from the words around it",
        column(sentence, row(cbow, skip_gram, gap=80), gap=30),
        dataclasses.asdict(config),
        f"In {name_of(model)}, a vector has {config.width} numbers, and the context is up to "
        f"{config.window} words each way.",
    )


def elmo(text: str = "a bank loan", model: Any = "elmo-small") -> Sheet:
    """ELMo's two language models, and the mix of their layers."""
    config = config_of(model, BiLMConfig, "encoder")
    words = words_of(text)
    at = (len(words) - 1) // 2
    wires = []
    panels = []
    taken = []
    for way in ("forward", "backward"):
        names = [words] + [[config.cell.upper()] * len(words)] * config.layers
        rows = [
            [chip(name, OUTPUT if n == at else TOKEN, 66) for n, name in enumerate(own)]
            for own in names
        ]
        wires += [Wire(*ends) for own in zip(*rows, strict=True) for ends in pairwise(own)]
        for line in rows[1:]:
            along = pairwise(line if way == "forward" else line[::-1])
            wires += [Wire(*ends, "rl" if way == "forward" else "lr") for ends in along]
        panels.append(column(grid(rows[::-1], (24, 50)), label(way, bold=True), gap=14))
        taken.append([line[at] for line in rows])
    joined = [chip("layer 0", OUTPUT, 110)]
    joined += [chip(f"+ layer {n + 1}", OUTPUT, 110) for n in range(config.layers)]
    for level, box in enumerate(joined):
        # Each state reaches its layer's pair over the cells that stand in between.
        wires += [Wire(own[level], box, "tt", OUTPUT, 2, arch=20) for own in taken]
    mixed = part("the layers' weighted sum is", OUTPUT, f'the vector of "{words[at]}"')
    middle = column(column(*joined[::-1], gap=50), label("concatenated", bold=True), gap=14)
    wires += [Wire(a, b, "tb", OUTPUT, 2) for a, b in pairwise([*joined, mixed])]
    return Sheet(
        "ELMo joins a word's states from both directions",
        wired(column(mixed, row(panels[0], middle, panels[1], gap=50), gap=56), wires),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. The embeddings count as layer 0, and the sum's "
        "weights are learned for each task. Each direction is trained to predict the next token "
        "that it would read.",
    )


def _target(text: str, pair: str | None) -> list[str]:
    return words_of(pair or (TARGET if text == QUESTION else "y₁ y₂ y₃"))


def _states(letter: str, colour: str, count: int) -> list[Box]:
    return [part(formula(f"{letter}_{{{n + 1}}}"), colour, width=54) for n in range(count)]
