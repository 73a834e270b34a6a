"""What the heads of a pretrained Transformer look at."""

from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.patches import Rectangle

from nlm_jax.api.model import Model
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, Box, Page, column, framed, grid, overlay, row, spaced
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import (
    BERT,
    TIRED,
    index_of,
    name_of,
    numbers_of,
    opened,
    own_attention,
    place_of,
)
from nlm_jax.figures.roles import ATTENTION, MARK, QUERY
from nlm_jax.figures.shapes import LINE
from nlm_jax.figures.text import aside, label, shown, titled
from nlm_jax.figures.wires import Wire, wired
from nlm_jax.report.style import tint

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
PRONOUN = 'from "it" to its noun'
WIDE = TIRED.replace("tired", "wide")


def coreference(
    text: tuple[str, ...] = (TIRED, WIDE),
    model: Any = BERT,
    word: tuple[str, ...] = ("it",),
    layer: int | None = None,
    head: int | None = None,
) -> Sheet:
    """Where "it" looks, when the animal is too tired."""
    if len(word) not in (1, len(text)):
        raise NlmError(
            f"There are {len(word)} words for {len(text)} texts.\nGive one, or one for each."
        )
    loaded = opened(model)
    panels = []
    sentences = []
    is_ours = layer is head is None and model == BERT and text == (TIRED, WIDE)
    layer, head, how = _head_for_pronouns(loaded, layer, head)
    for sentence, pronoun in zip(text, word * (len(text) // len(word)), strict=True):
        own = own_attention(loaded, sentence)
        at = place_of(loaded, sentence, pronoun)
        weights = own.weights[layer, head, at]
        tokens = own.key_tokens
        most = tokens[weights.argmax()]
        sentences.append({"tokens": tokens, "word": tokens[at], "weights": weights, "most": most})
        panels.append(_arches(tokens, at, weights, max(40, 300 / len(text) - 110)))
    if is_ours:
        panels.append(
            aside("One head is no proof of understanding: it is the street that is too wide.")
        )
    looks = (f'"{own["word"]}" looks most at "{own["most"]}"' for own in sentences[:2])
    return Sheet(
        f"In layer {layer + 1}, head {head + 1}, {', and '.join(dict.fromkeys(looks))}"
        if len(text) <= 2
        else f"Where a word looks in layer {layer + 1}, head {head + 1}",
        column(*panels, gap=16),
        {"layer": layer + 1, "head": head + 1, "sentences": sentences},
        f"The model is {name_of(model)}. {how}",
        origin=numbers_of(model),
    )


def all_heads(
    text: str = TIRED, model: Any = BERT, layer: int | None = None, head: int = 1
) -> Sheet:
    """Every layer and head at a glance, and one of them with its tokens."""
    own = own_attention(opened(model), text)
    layers, heads, length, _ = own.weights.shape
    chosen = index_of("layer", layer or min(3, layers), layers), index_of("head", head, heads)
    side = max(LINE + 4, 340 / max(layers, heads))

    def paint(page: Page, x: float, y: float) -> None:
        # One image of all the squares, with a line of pixels between them, is quick to draw.
        margins = (0, 0), (0, 0), (1, 1), (1, 1)
        padded = np.pad(np.sqrt(own.weights), margins, constant_values=np.nan)
        image = padded.swapaxes(1, 2).reshape(layers * (length + 2), -1)
        edges = x, x + heads * side, y + layers * side, y
        page.imshow(image, "Blues", extent=edges, aspect="auto", interpolation="none", clim=(0, 1))
        corner = x + chosen[1] * side, y + chosen[0] * side
        page.add_artist(Rectangle(corner, side, side, fill=False, ec=MARK, lw=3))

    def numbered(count: int) -> list[Box]:
        return [overlay(label(str(n + 1)), Box(side, side)) for n in range(count)]

    across = titled(aside("head"), row(*numbered(heads), gap=0))
    down = column(*numbered(layers), gap=0)
    squares = Box(heads * side, layers * side, paint)
    overview = grid([[Box(), Box(), across], [aside("layer"), down, squares]], (4, 0))
    name = label(f"layer {chosen[0] + 1}, head {chosen[1] + 1}", bold=True)
    return Sheet(
        "Each head has its own pattern of attention",
        row(overview, titled(name, _lines_between(own.key_tokens, own.weights[chosen])), gap=50),
        {"tokens": own.key_tokens, "weights": own.weights.astype(float).round(4)},
        f"The model is {name_of(model)}. In each square a row looks at the columns, and the shade "
        "is the root of the weight. A diagonal is a head that looks at a neighbour, and a column "
        "is one token that all look at. On the right, each token on the left looks at those on "
        "the right.",
        origin=numbers_of(model),
    )


def head_relations(text: str = TIRED, model: Any = BERT) -> Sheet:
    """Three heads that have each learned another relation between tokens."""
    loaded = opened(model)
    own = own_attention(loaded, text)
    chosen: dict[str, Any] = {
        name: np.unravel_index(means.argmax(), means.shape)
        for name, means in {
            "the token before": np.diagonal(own.weights, -1, 2, 3).mean(-1),
            "the token after": np.diagonal(own.weights, 1, 2, 3).mean(-1),
            "the token itself": np.diagonal(own.weights, 0, 2, 3).mean(-1),
        }.items()
    }
    drawn = {name: own.weights[at] for name, at in chosen.items()}
    if "it" in own.key_tokens:
        del chosen["the token itself"]
        chosen[PRONOUN] = at = _head_for_pronouns(loaded, None, None)[:2]
        drawn[PRONOUN] = own.weights[at] * (np.array(own.key_tokens) == "it")[:, None]
    panels = [
        column(
            label(name, bold=True),
            aside(f"layer {layer + 1}, head {head + 1}"),
            _lines_between(own.key_tokens, drawn[name] * (drawn[name] > 0.15), 90),
            gap=4,
        )
        for name, (layer, head) in chosen.items()
    ]
    return Sheet(
        "Different heads follow different relations",
        row(*panels, gap=44),
        {name: [int(index) + 1 for index in at] for name, at in chosen.items()},
        f"Each is the head of {name_of(model)} that gives the most weight to its relation. A token "
        "on the left looks at those on the right, and weights under 0.15 are left out. Most other "
        "heads have no such simple name.",
        origin=numbers_of(model),
    )


def _head_for_pronouns(model: Model, layer: int | None, head: int | None) -> tuple[int, int, str]:
    """Return the indices of the user's head, or of the best of those that the user leaves open."""
    network: Any = model._spec.network
    counts = {"layer": (layer, network.layers), "head": (head, getattr(network, "heads", 1))}
    allowed = [
        [index_of(name, n, most)] if n else [*range(most)] for name, (n, most) in counts.items()
    ]
    if layer and head:
        return layer - 1, head - 1, "The layer and the head were given."
    on_nouns = []
    for sentence, noun in PRONOUNS:
        weights = own_attention(model, sentence).weights
        query, key = (place_of(model, sentence, word) for word in ("it", noun))
        on_nouns.append(weights[:, :, query, key])
    among = np.mean(on_nouns, axis=0)[np.ix_(*allowed)]
    best = np.unravel_index(among.argmax(), among.shape)
    how = (
        f'Of {among.size} heads, this one gives the most weight from "it" to the right noun in '
        f"{len(PRONOUNS)} other, model-labelled sentences: {among.max():.2f} on average, against "
        f"{among.mean():.2f} for all of them."
    )
    return allowed[0][best[0]], allowed[1][best[1]], how


def _arches(tokens: list[str], at: int, weights: np.ndarray, rise: float) -> Box:
    words = [
        framed(label(token), QUERY, pad=3, fill=0.3)
        if n == at
        else framed(label(token), ATTENTION, pad=3, fill=0.7 * weight)
        for n, (token, weight) in enumerate(zip(tokens, weights, strict=True))
    ]
    strong = [n for n in range(len(tokens)) if weights[n] >= 0.02]
    below = [overlay(label(shown(w)), Box(48)) if w >= 0.04 else Box() for w in weights]
    far = max([1, *(abs(n - at) for n in strong)])
    wires = []
    for n in strong:
        colour = tint(ATTENTION, min(1, 0.25 + 1.5 * weights[n]))
        arch = max(30, rise * (abs(n - at) / far) ** 0.7)
        weight = 1 + 12 * weights[n]
        wires.append(Wire(words[at], words[n], "tt", colour, weight, arch=arch, head=False))
    return column(Box(0, rise), wired(grid([words, below], (2, 6)), wires), gap=6)


def _lines_between(tokens: list[str], weights: np.ndarray, across: float = 130) -> Box:
    down = max(LINE - 0.5, min(34, 340 / len(tokens)))

    def paint(page: Page, x: float, y: float) -> None:
        pairs = np.argwhere(weights >= 0.02)
        ends = [[(x, y + (i + 0.5) * down), (x + across, y + (j + 0.5) * down)] for i, j in pairs]
        strength = weights[*pairs.T].clip(0, 1)
        page.add_collection(LineCollection(ends, colors=ATTENTION, alpha=strength, linewidths=3))

    left = spaced((label(token, QUERY) for token in tokens), down, END)
    right = spaced(map(label, tokens), down, START)
    return row(left, Box(across, down * len(tokens), paint), right, gap=8)
