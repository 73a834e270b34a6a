"""How BERT is trained, and what a pretrained Transformer does with a sentence."""

import dataclasses
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.patches import Rectangle

from nlm_jax.api.model import Model
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, Box, Page, column, framed, grid, overlay, row, spaced
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.heads import captured, followed
from nlm_jax.figures.lectures.subjects import (
    BERT,
    TIRED,
    check_known,
    config_of,
    embedded,
    index_of,
    name_of,
    opened,
    own_attention,
    place_of,
    words_of,
)
from nlm_jax.figures.roles import ATTENTION, FEED_FORWARD, OUTPUT, PLAIN, QUERY, TOKEN
from nlm_jax.figures.shapes import LINE, chip, matrix, part, span_of, strip
from nlm_jax.figures.text import aside, formula, label, paragraph, shown, titled
from nlm_jax.figures.wires import Wire, rightwards, wired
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
BANKS = (
    "She keeps all her money in a bank.",
    "He asked the bank for a loan.",
    "The bank raised its interest rates.",
    "We fished from the bank of the river.",
    "Reeds grow along the bank of the stream.",
    "The boat drifted to the muddy bank.",
)
SHOWN_OF_A_VECTOR = 24
SUBLAYERS = {"self-attention": ATTENTION, "feed-forward": FEED_FORWARD}


def text_classification(text: str = "This movie is great") -> Sheet:
    """From words to a matrix to a class."""
    words = words_of(text)
    x = matrix(embedded(words, 6), TOKEN, "word vectors", words, digits=None, cell=(30, 30))
    classes = column(chip("positive", OUTPUT, 110), chip("negative", OUTPUT, 110))
    network = part("neural\nnetwork", ATTENTION)
    return Sheet(
        "A classifier reads a text as a matrix of word vectors",
        rightwards(x, network, part("linear,\nsoftmax", OUTPUT), classes, gap=44),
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


def coreference(
    text: tuple[str, ...] = (TIRED,),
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
    is_ours = layer is head is None and model == BERT and text == (TIRED,)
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
        how += ' One head is no proof of understanding: with "too wide" in place of "too tired", '
        how += 'this one still prefers "animal" to "street".'
    looks = (f'"{own["word"]}" looks most at "{own["most"]}"' for own in sentences[:2])
    return Sheet(
        f"In layer {layer + 1}, head {head + 1}, {', and '.join(dict.fromkeys(looks))}"
        if len(text) <= 2
        else f"Where a word looks in layer {layer + 1}, head {head + 1}",
        column(*panels, gap=16),
        {"layer": layer + 1, "head": head + 1, "sentences": sentences},
        f"The model is {name_of(model)}. {how}",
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
        page.add_artist(Rectangle(corner, side, side, fill=False, ec=OUTPUT, lw=3))

    def numbered(count: int) -> list[Box]:
        return [overlay(label(str(n + 1)), Box(side, side)) for n in range(count)]

    across = titled(aside("head"), row(*numbered(heads), gap=0))
    down = column(*numbered(layers), gap=0)
    squares = Box(heads * side, layers * side, paint)
    overview = grid([[Box(), Box(), across], [aside("layer"), down, squares]], (4, 0))
    name = label(f"layer {chosen[0] + 1}, head {chosen[1] + 1}", OUTPUT, bold=True)
    return Sheet(
        "Each head has its own pattern of attention",
        row(overview, titled(name, _lines_between(own.key_tokens, own.weights[chosen])), gap=50),
        {"tokens": own.key_tokens, "weights": own.weights.astype(float).round(4)},
        f"The model is {name_of(model)}. In each square a row looks at the columns, and the shade "
        "is the root of the weight. A diagonal is a head that looks at a neighbour, and a column "
        "is one token that all look at. On the right, each token on the left looks at those on "
        "the right.",
    )


def residual_stream(
    text: str = TIRED, model: Any = BERT, word: str | None = None, layer: int = 1
) -> Sheet:
    """One token's vector on its way through a block."""
    loaded = opened(model)
    sites = "residual_in", "attention_output", "residual_mid", "feed_forward_output", "residual"
    attention, found = captured(loaded, text, layer, *sites)
    tokens = attention.key_tokens
    at = followed(loaded, text, word)
    vectors = {site: own[at] for site, own in zip(sites, found, strict=True)}
    norm_first = loaded._spec.network.norm_first  # type: ignore[attr-defined]
    starts = [own[:SHOWN_OF_A_VECTOR] for own in vectors.values()]
    shades = partial(strip, width=130, height=30, span=span_of(starts))
    states = [shades(own, TOKEN) for own in starts[::2]]
    stream = [states[0]]
    branches = []
    wires = []
    for n, (name, colour) in enumerate(SUBLAYERS.items()):
        sublayer = part(f"norm,\n{name}" if norm_first else name, colour)
        update = shades(starts[2 * n + 1], colour)
        total = part("add" if norm_first else "add, norm", PLAIN)
        stream += [total, states[n + 1]]
        branches += [column(Box(0, 22), sublayer, gap=6), titled(label("update", colour), update)]
        wires += [Wire(states[n], sublayer, "tb", TOKEN), Wire(sublayer, update, "rl", colour)]
        wires.append(Wire(update, total, "bt", colour, 2.5))
    wires = [Wire(*ends, "rl", TOKEN, 4) for ends in pairwise(stream)] + wires
    into = aside(f'"{tokens[at]}", into\nblock {layer}')
    below = [into, Box(), Box(), Box(), aside(f"out of\nblock {layer}")]
    diagram = wired(grid([branches, [Box(0, 50)], stream, below], (44, 10)), wires)
    rule = (
        r"x \leftarrow x + \mathrm{Sublayer}(\mathrm{Norm}(x))"
        if norm_first
        else r"x \leftarrow \mathrm{LayerNorm}(x + \mathrm{Sublayer}(x))"
    )
    return Sheet(
        "Each sublayer adds an update to the residual stream",
        column(diagram, formula(rule, size=26), gap=34),
        vectors,
        f"The shades are the first {len(starts[0])} numbers of each vector, on one scale, for the "
        f"word's first token. The model is {name_of(model)}, and the text is: {text}",
    )


def contextual_vectors(
    text: tuple[str, ...] = BANKS, model: Any = BERT, word: str = "bank"
) -> Sheet:
    """The vector of "bank", in different sentences."""
    loaded = opened(model)
    found = {}
    check_known(loaded, " ".join(text))
    places = [place_of(loaded, sentence, word) for sentence in text]
    for name, layer in {"embeddings": 0, "last layer": -1}.items():
        tokens = loaded.embed(text, settings={"embed.pooling": "none", "embed.layer": layer})
        vectors = np.array([own[at] for own, at in zip(tokens, places, strict=True)])
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        found[name] = units @ units.T
    numbered = [str(number) for number in range(1, len(text) + 1)]
    sentences = [paragraph(own, 480) for own in text]
    down = max(min(48, 300 / len(text)), *(own.height for own in sentences))
    cosines = found["last layer"]
    span = float(cosines.min()) - 0.05, 1.15
    heading = f'cosine of two "{word}" vectors'
    shades = matrix(cosines, TOKEN, heading, numbered, numbered, span=span, cell=(56, down))
    note = (
        f"The vectors are those of the word's first token, in the last layer of {name_of(model)}. "
        "In word2vec every cosine would be 1."
    )
    if text == BANKS and model == BERT:
        note += ' The slide\'s "sit on a bank and relax" is left out, '
        note += "since BERT does not take it for a river's."
    return Sheet(
        f'Each sentence gives "{word}" its own vector'
        if len(text) > 1 and np.triu(cosines, 1).max() < 0.995
        else f'How alike the vectors of "{word}" are',
        row(spaced(sentences, down), shades, align=END),
        {"sentences": text, "cosines": found},
        note,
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


def _lines_between(tokens: list[str], weights: np.ndarray) -> Box:
    down, across = max(LINE - 0.5, min(34, 340 / len(tokens))), 130

    def paint(page: Page, x: float, y: float) -> None:
        pairs = np.argwhere(weights >= 0.02)
        ends = [[(x, y + (i + 0.5) * down), (x + across, y + (j + 0.5) * down)] for i, j in pairs]
        strength = weights[*pairs.T].clip(0, 1)
        page.add_collection(LineCollection(ends, colors=ATTENTION, alpha=strength, linewidths=3))

    left = spaced((label(token, QUERY) for token in tokens), down, END)
    right = spaced(map(label, tokens), down, START)
    return row(left, Box(across, down * len(tokens), paint), right, gap=8)
