"""What a pretrained Transformer does with a sentence."""

import re
import unicodedata
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nlm_jax.api.model import Model
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.data.text import composed
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.figures.boxes import (
    END,
    START,
    Box,
    Wire,
    aside,
    chart,
    column,
    grid,
    label,
    paragraph,
    row,
    titled,
    wired,
)
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import BERT, name_of, opened, traced
from nlm_jax.figures.shapes import bar, chip, legend, matrix, shown
from nlm_jax.report.style import BLUE, ORANGE, tint
from nlm_jax.report.viewer import AttentionMap

TIRED = "The animal didn't cross the street because it was too tired."
WIDE = "The animal didn't cross the street because it was too wide."
# Model-labelled. The noun comes first in half of them, so that no head wins by position.
PRONOUNS = (
    ("The dog ignored the ball because it was asleep.", "dog"),
    ("The dog ignored the ball because it was flat.", "ball"),
    ("The bird left the branch because it was hungry.", "bird"),
    ("The bird left the branch because it was broken.", "branch"),
    ("The horse avoided the river because it was afraid.", "horse"),
    ("The horse avoided the river because it was deep.", "river"),
    ("The cat stayed in the box because it was sick.", "cat"),
    ("The cat stayed in the box because it was empty.", "box"),
)
BANKS = (
    "She keeps all her money in a bank.",
    "He asked the bank for a loan.",
    "I arrived at the bank after crossing the street.",
    "I arrived at the bank after crossing the river.",
    "Reeds grow along the bank of the stream.",
    "She prefers to just sit on a bank and relax.",
)
SHOWN_OF_A_VECTOR = 64


def coreference(
    text: tuple[str, ...] = (TIRED, WIDE), model: Any = BERT, word: str = "it"
) -> Sheet:
    """Where "it" looks, when the animal is too tired and when the street is too wide."""
    loaded = opened(model)
    on_nouns = np.mean([_to_its_noun(loaded, *labelled) for labelled in PRONOUNS], axis=0)
    layer, head = map(int, np.unravel_index(on_nouns.argmax(), on_nouns.shape))
    panels, sentences = [], []
    for sentence in text:
        own, at = _own_attention(loaded, sentence), _place(loaded, sentence, word)
        weights = own.weights[layer, head, at]
        sentences.append({"tokens": own.key_tokens, "weights": weights})
        panels.append(_fan(own.query_tokens[at], own.key_tokens, weights))
    return Sheet(
        f'Where "{word}" looks, in layer {layer + 1}, head {head + 1}',
        row(*panels, gap=40, align=START),
        {"layer": layer + 1, "head": head + 1, "sentences": sentences},
        f"The model is {name_of(model)}. Of its {on_nouns.size} heads, this one gives the most "
        f'weight from "it" to the right noun in {len(PRONOUNS)} other, model-labelled sentences: '
        f"{on_nouns.max():.2f} on average, against {on_nouns.mean():.2f} for all the heads. The "
        "sentences shown had no part in the choice, so the head may get them wrong.",
    )


def all_heads(text: str = TIRED, model: Any = BERT) -> Sheet:
    """Every layer and head at a glance."""
    own = _own_attention(opened(model), text)
    _, heads, length, _ = own.weights.shape
    side = min(max(600 / heads, 24), 110) / length
    lines = [
        [
            label(""),
            *(aside(f"head {head + 1}" if heads <= 12 else f"{head + 1}") for head in range(heads)),
        ]
    ]
    for layer, maps in enumerate(np.sqrt(own.weights)):
        squares = (matrix(weights, digits=None, full=1, cell=(side, side)) for weights in maps)
        lines.append([aside(f"layer {layer + 1}"), *squares])
    return Sheet(
        "Heads differ in where they look",
        grid(lines, (4, 4)),
        {"tokens": own.key_tokens, "weights": own.weights.astype(float).round(4)},
        f"{name_of(model)} on: {' '.join(own.key_tokens)}. In each square a row looks at the "
        "columns, and the shade is the root of the weight. A diagonal is a head that looks at a "
        "neighbour, and a column is one token that all look at.",
    )


def residual_stream(text: str = TIRED, model: Any = BERT, word: str = "it") -> Sheet:
    """One token's vector, layer by layer."""
    loaded = opened(model)
    if (stream := traced(loaded, text).stream) is None:
        raise NlmError(f"{name_of(model)} has no residual stream.\nGive a Transformer.")
    vectors = stream[:, _place(loaded, text, word)]
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    kept = {
        "the layer before": (units[1:] * units[:-1]).sum(1),
        "the embedding": units[1:] @ units[0],
    }
    names = ["embedding", *(f"layer {number}" for number in range(1, len(vectors)))]
    start = units[:, :SHOWN_OF_A_VECTOR]

    def plot(axes: Axes) -> None:
        for (name, cosines), style in zip(kept.items(), ("o-", "s--"), strict=True):
            axes.plot(range(1, len(vectors)), cosines, style, label=name)
        axes.set(
            xlabel="layer", ylabel="cosine with", ylim=(min(0, *map(min, kept.values())), 1.03)
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        legend(axes)

    title, full = f"Its first {start.shape[1]} numbers, at length 1", 2.5 * float(start.std())
    return Sheet(
        f'Each block updates the vector of "{word}", and does not replace it',
        row(
            matrix(start, title, names, digits=None, full=full, cell=(5, 17)),
            chart(plot, 240, 190),
            gap=26,
        ),
        {"vectors": vectors, "cosine_with": kept},
        "Attention and the feed-forward layer each add to the vector that they read. Blue is above "
        f"zero, orange below. This is the word's first token, for {name_of(model)} on: {text}",
    )


def contextual_vectors(
    text: tuple[str, ...] = BANKS, model: Any = BERT, word: str = "bank"
) -> Sheet:
    """The vector of "bank", in different sentences."""
    loaded, found = opened(model), {}
    places = [_place(loaded, sentence, word) for sentence in text]
    for name, layer in {"embeddings": 0, "last layer": -1}.items():
        tokens = loaded.embed(text, settings={"embed.pooling": "none", "embed.layer": layer})
        vectors = np.array([own[at] for own, at in zip(tokens, places, strict=True)])
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        found[name] = units @ units.T
    numbered = [str(number) for number in range(1, len(text) + 1)]
    key = [[label(n), paragraph(own, 520, 12)] for n, own in zip(numbered, text, strict=True)]
    maps = (matrix(own, name, numbered, numbered, full=1.1) for name, own in found.items())
    return Sheet(
        f'"{word}" starts with one vector, and its sentence makes it another',
        column(grid(key, (10, 2), across=START), row(*maps, gap=30), gap=16),
        {"sentences": text, "cosines": found},
        f"The cosine between its first token's vectors in two sentences, in {name_of(model)}. "
        "The embeddings differ only by position. In word2vec every cosine would be 1.",
    )


def _own_attention(model: Model, text: str) -> AttentionMap:
    maps = traced(model, text).maps
    if "rnn" in maps:
        raise NlmError(f"{name_of(model)} has no self-attention.\nGive a Transformer.")
    return next(iter(maps.values()))


def _place(model: Model, text: str, word: str) -> int:
    """The index of the first token of a word, counting any special tokens and prefix."""
    text, pattern = composed(text), re.escape(composed(word))
    if not any(unicodedata.east_asian_width(letter) == "W" for letter in word):  # no spaces there
        pattern = rf"(?<!\w){pattern}(?!\w)"
    if len(word.split()) != 1 or not (found := re.search(pattern, text, re.IGNORECASE)):
        raise NlmError(f"{excerpt(text)} has no word {word!r}.\nName one with --set word=WORD.")
    if isinstance(model._folder.config.network, Word2VecConfig):
        raise NlmError(f"{name_of(model)} has one vector for a word.\nGive a contextual model.")
    prefix = composed(model._folder.prefix(model._config.data.prefix))
    (located,) = model.tokenizer.locate_all([(prefix + text,)])
    starts, stops = located.spans.T
    is_bare_space = np.isin(model.tokenizer.tokens(located.ids.tolist()), "\u2581")
    is_bare_space = is_bare_space[located.first : located.first + len(starts)]
    reached = (starts < stops) & (stops > len(prefix) + found.start()) & ~is_bare_space
    return located.first + int(reached.argmax())


def _to_its_noun(model: Model, sentence: str, noun: str) -> np.ndarray:
    weights = _own_attention(model, sentence).weights
    return weights[:, :, _place(model, sentence, "it"), _place(model, sentence, noun)]


def _fan(word: str, tokens: list[str], weights: np.ndarray) -> Box:
    source, ends = chip(word, ORANGE), [Box(2, 2) for _ in tokens]
    lines = [
        [end, label(token), bar(weight, length=80), label(shown(weight))]
        for end, token, weight in zip(ends, tokens, weights, strict=True)
    ]
    wires = (
        Wire(source, end, "rl", tint(BLUE, min(1, 0.15 + 2 * weight)), 0.5 + 4 * weight)
        for end, weight in zip(ends, weights, strict=True)
        if weight >= 0.02
    )
    targets = grid(lines, (6, 3), across=[START, START, START, END])
    return titled(f"… {' '.join(tokens[-4:-1])}", wired(row(source, targets, gap=60), wires))


FIGURES = coreference, all_heads, residual_stream, contextual_vectors
