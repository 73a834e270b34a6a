"""Self-attention, step by step."""

from functools import partial
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np

from nlm_jax import ops
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import CENTRE, END, Box, column, framed, grid, overlay, row, spaced
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.heads import BY_HAND, Heads, by_hand, embeddings, heads_of, kernels
from nlm_jax.figures.lectures.subjects import (
    MADE_UP,
    QUESTION,
    START_TOKEN,
    index_of,
    numbers_of,
    target_words,
    words_of,
)
from nlm_jax.figures.roles import ALIKE, ATTENTION, KEY, PLAIN, QUERY, TOKEN, VALUE
from nlm_jax.figures.shapes import LINE, arrow, bar, block, matrix, sign, span_of, vector
from nlm_jax.figures.text import aside, formula, label, named, shown, titled
from nlm_jax.figures.wires import Wire, wired

MOST_HEADS = 16
ROLES = {
    "Q": (QUERY, "query", "what the word\nlooks for"),
    "K": (KEY, "key", "what the word\ncan be found by"),
    "V": (VALUE, "value", "what the word\npasses on"),
}


def query_key_value(text: str = QUESTION) -> Sheet:
    """Each word's three roles."""
    found = by_hand(text)
    x = embeddings(found.tokens)
    w = kernels(0)
    made = {"Q": found.q[0], "K": found.k[0], "V": found.v[0]}
    whole_numbers = partial(matrix, digits=0, cell=(32, LINE + 2))
    cells = []
    for frame, (name, (colour, role, meaning)) in enumerate(ROLES.items(), start=1):
        about = column(label(role, colour, bold=True), aside(meaning), gap=2)
        kernel = whole_numbers(w[name], colour, formula(f"W^{name}", colour))
        result = whole_numbers(made[name], colour, formula(f"{name} = X W^{name}", colour))
        cells.append([from_frame(frame, box) for box in (about, kernel, result)])
    roles, matrices, results = zip(*cells, strict=True)
    source = whole_numbers(x, TOKEN, named("embeddings", "X"), found.tokens)
    body = grid([[Box(), *roles], [Box(), *matrices], [source, *results]], (44, 22), down=END)
    return Sheet(
        "Three matrices give each word a query, a key and a value",
        body,
        {"x": x, "kernels": w, "q": made["Q"], "k": made["K"], "v": made["V"]},
        f"Each row of X is one word, and so is each row of Q, K and V. {BY_HAND}",
        ["A word's query is its embedding times a matrix", "A second matrix gives its key"],
        origin=MADE_UP,
    )


def self_attention(
    text: str = QUESTION, word: str | None = None, model: Any = None, layer: int = 1, head: int = 1
) -> Sheet:
    """One word's output: scores, softmax, and the weighted sum of the values."""
    found = heads_of(text, word, model, layer, MOST_HEADS)
    at = found.word
    tokens = found.tokens
    h = index_of("head", head, len(found.q))
    head_numbers = {name: getattr(found, name)[h] for name in ("q", "k", "v", "scores", "weights")}
    q, k, v, scores, weights = head_numbers.values()
    products = k @ q[at]
    weighted = weights[at, :, None] * v
    down = float(np.clip(310 / len(tokens), LINE - 1, 44))

    def vectors(values: np.ndarray, colour: str, digits: int, like: np.ndarray) -> Box:
        values = np.atleast_2d(values)
        if model is None:
            return matrix(values, colour, digits=digits, cell=(31, down))
        cell = 100 / values.shape[1], down
        return matrix(values, colour, digits=None, cell=cell, span=span_of(like))

    is_plain = np.allclose(products / np.sqrt(k.shape[1]), scores[at], rtol=0.02, atol=0.05)
    is_masked = np.zeros(len(tokens), bool) if found.visible is None else ~found.visible[at]
    masked = np.where(is_masked, -np.inf, scores[at])
    shares = (
        aside("masked") if hidden else row(bar(w, length=54), label(shown(w)), gap=6)
        for w, hidden in zip(weights[at], is_masked, strict=True)
    )
    if model is not None:  # A value's shades fade with its weight.
        low = span_of(v)[0]
        weighted = low + weights[at, :, None] / weights[at].max() * (v - low)
    scaling = formula(rf"\div\, \sqrt{{{k.shape[1]}}}") if is_plain else label("score")
    scored = partial(vector, colour=ATTENTION, cell=(50, down))
    columns = (
        (1, Box(), _words(found, down)),
        (1, named("keys", "k_i", KEY), vectors(k, KEY, 0, k)),
        (2, formula(r"q \cdot k_i"), scored(products, digits=0 if model is None else 1)),
        (3, scaling, scored(masked, digits=1)),
        (4, named("softmax", r"\alpha_i", ATTENTION), spaced(shares, down)),
        (5, named("values", "v_i", VALUE), vectors(v, VALUE, 0, v)),
        (5, formula(r"\alpha_i\, v_i", VALUE), vectors(weighted, VALUE, 2, v)),
    )
    z = weights @ v
    query = [named("query", "q", QUERY), vectors(q[at], QUERY, 0, q)]
    total = [formula(r"z = \Sigma_i\, \alpha_i\, v_i", ATTENTION), vectors(z[at], ATTENTION, 2, z)]
    cells = [[from_frame(frame, own[part]) for frame, *own in columns] for part in (0, 1)]
    cells.append([*query, Box(), Box(), Box(), *(from_frame(6, box) for box in total)])
    note = f"Every word's output is made in this way, from its own query. {found.about}"
    if model is not None:
        note += f" The head is number {head}, and long vectors are shown as shades."
    if not is_plain:
        note += " This model's scores are not just q · k / √d: "
        note += "T5's, for one, have a bias for distance."
    return Sheet(
        f'The output for "{tokens[at]}" is a weighted sum of the values',
        grid(cells, (16, 8), [END] + [CENTRE] * 6),
        {"tokens": tokens, "word": at, **head_numbers, "z": z},
        note,
        [
            f'"{tokens[at]}" has a query, and every word has a key',
            "The query is multiplied with each key",
            "The products are scaled, to keep the softmax soft"
            if is_plain
            else "This model has its own way from products to scores",
            "The softmax turns the scores into weights",
            "Each value is multiplied by its weight",
        ],
        origin=numbers_of(model),
    )


def attention_formula(text: str = "the old library") -> Sheet:
    """The same for all the words at once, as matrices."""
    found = by_hand(text)
    _, length, key_width = found.k.shape
    value_width = found.v.shape[-1]
    weights = found.weights[0]
    side = max(LINE, min(30, 150 / length))
    words, shape = found.tokens, partial(matrix, digits=None, span=(0, 1), cell=(side, side))
    pale = np.full((length, key_width), 0.35)
    steps = row(
        shape(pale, QUERY, formula("Q", QUERY), words),
        sign(r"\cdot"),
        shape(pale.T, KEY, formula(r"K^\top", KEY), (), words),
        arrow("scale,\nsoftmax"),
        shape(weights, ATTENTION, "weights"),
        sign(r"\cdot"),
        block(length, value_width, VALUE, formula("V", VALUE), side),
        sign("="),
        block(length, value_width, ATTENTION, formula("Z", ATTENTION), side),
        gap=12,
    )
    whole = (
        r"\mathrm{Attention}(Q, K, V) = \mathrm{softmax}\left(\dfrac{Q K^\top}{\sqrt{d_k}}\right) V"
    )
    key = aside("A word is a row of Q, V, Z and the weights, and a column of the transposed K.")
    return Sheet(
        "Two matrix products give every word's output at once",
        column(formula(whole, size=28), steps, key, gap=22),
        {"weights": weights, "z": weights @ found.v[0]},
        f"Each row of the weights sums to 1. {BY_HAND}",
        origin=MADE_UP,
    )


def multi_head(
    text: str = QUESTION,
    word: str | None = None,
    model: Any = None,
    layer: int = 1,
    heads: int | None = None,
) -> Sheet:
    """Several heads, concatenated and projected."""
    if heads and (model is not None or heads > MOST_HEADS):
        raise NlmError(f"heads is {heads}.\nGive up to {MOST_HEADS}, and only without a model.")
    found = heads_of(text, word, model, layer, heads or 8)
    count, length, _ = found.q.shape
    z = found.weights @ found.v
    down = min(20, 76 / length)
    drawn_heads = list(range(count)) if count <= len(ALIKE) else [0, 1, count - 1]
    colours = dict(zip(drawn_heads, ALIKE, strict=False))

    def shades(values: np.ndarray, colour: str, width: float) -> Box:
        cell = width / values.shape[1], down
        low, high = span_of(values)
        return matrix(values, colour, digits=None, span=(low - (high - low) / 4, high), cell=cell)

    titles = [formula(name, ROLES[name][0]) for name in "QKV"]
    headings = [Box(), row(*(overlay(own, Box(52)) for own in titles), gap=5)]
    cells = [[*headings, from_frame(2, label("weights")), from_frame(2, formula("Z_h"))]]
    x = block(length, 4, TOKEN, formula("X"), down)
    joined = row(*(shades(z[h], colours.get(h, PLAIN), 200 / count) for h in range(count)), gap=0)
    wires = []
    for h, colour in colours.items():
        if h > 2 and count > len(ALIKE):
            cells.append([formula(r"\vdots")])
        name = framed(label(f"head {h + 1}"), colour, pad=5, fill=0.25)
        made = zip((found.q[h], found.k[h], found.v[h]), (QUERY, KEY, VALUE), strict=True)
        roles = row(*(shades(values, role, 52) for values, role in made), gap=5)
        weights = matrix(found.weights[h], colour, digits=None, span=(0, 1), cell=(down, down))
        own = [name, roles, weights, shades(z[h], colour, 40)]
        cells.append([name, roles, *(from_frame(2, box) for box in own[2:])])
        wires += [Wire(*ends, "rl") for ends in pairwise([x, *own])]
        wires.append(Wire(own[-1], joined, "rl", colour, 2))
    times = row(sign(r"\times"), block(6, 4, PLAIN, "", 14), formula("W^O"), gap=8)
    result = row(sign("="), shades(found.output, TOKEN, 4 * down), formula("Z"), gap=8)
    ending = (
        from_frame(3, titled(label("concatenated"), joined)),
        from_frame(4, times),
        from_frame(4, result),
    )
    body = row(x, grid(cells, (24, 12)), column(*ending, gap=20), gap=44)
    return Sheet(
        "One matrix mixes the outputs of all the heads",
        column(wired(body, wires), aside("A row of each matrix is one word."), gap=12),
        {
            "tokens": found.tokens,
            "word": found.word,
            "weights": found.weights,
            "joined": z[:, found.word].ravel(),
            "z": found.output[found.word],
        },
        "A head has its own matrices for queries, keys and values. Numbers are shown as shades, "
        f"but X and the last matrix only as shapes. {found.about}",
        [
            "Each head makes its own queries, keys and values",
            "Each head attends by itself, and gives its own output",
            "The heads' outputs are put side by side",
        ],
        numbers_of(model),
    )


def cross_attention_steps(text: str = QUESTION, pair: str | None = None) -> Sheet:
    """Cross-attention worked out: the target's queries, and the source's keys and values."""
    source = words_of(text)
    target = [START_TOKEN, *target_words(text, pair)][:3]
    x, w = embeddings(source + target), kernels(0)
    q, k, v = x[len(source) :] @ w["Q"], x[: len(source)] @ w["K"], x[: len(source)] @ w["V"]
    weights = np.asarray(ops.attention_weights(ops.scaled_dot_scores(jnp.array(q), jnp.array(k))))
    down = float(np.clip(130 / len(source), LINE, 28))
    whole_numbers = partial(matrix, digits=0, cell=(32, down))
    keys = whole_numbers(k, KEY, formula("K", KEY), source)
    values = whole_numbers(v, VALUE, formula("V", VALUE))
    queries = whole_numbers(q, QUERY, formula("Q", QUERY), target)
    shares = matrix(weights, ATTENTION, span=(0, 1), cell=(50, down))
    rule = formula(r"\mathrm{softmax}(Q K^\top / \sqrt{d_k})", ATTENTION)
    mixed = matrix(weights @ v, ATTENTION, "output", digits=1, cell=(48, down))
    weighted = titled(rule, shares)
    cells = [
        [label("from the\nencoder", bold=True), Box(), keys, values],
        [
            label("from the\ndecoder", bold=True),
            queries,
            from_frame(2, weighted),
            from_frame(3, mixed),
        ],
    ]
    wires = [Wire(queries, weighted, "rl", QUERY, 2), Wire(keys, weighted, "bt", KEY, 2)]
    wires += [Wire(weighted, mixed, "rl", ATTENTION, 2), Wire(values, mixed, "bt", VALUE, 2)]
    key = from_frame(
        2, aside("The weights have a row for each target word, and a column for each source word.")
    )
    return Sheet(
        "Each target word gets its own mix of the source's values",
        column(wired(grid(cells, (34, 44)), wires), key, gap=22),
        {"q": q, "k": k, "v": v, "weights": weights, "z": weights @ v},
        f"There is no mask, since the whole source is known. {BY_HAND}",
        [
            "The target's queries meet the source's keys",
            "Each target word weighs every source word",
        ],
        MADE_UP,
    )


def _words(found: Heads, pitch: float) -> Box:
    words = [label(token) for token in found.tokens]
    words[found.word] = label(found.tokens[found.word], QUERY, bold=True)
    return spaced(words, pitch)
