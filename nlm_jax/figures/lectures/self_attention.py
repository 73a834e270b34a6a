"""Self-attention, step by step."""

from functools import partial
from typing import Any

import numpy as np

from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import CENTRE, END, Box, column, framed, grid, row, spaced
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.heads import BY_HAND, Heads, by_hand, embeddings, heads_of, kernels
from nlm_jax.figures.lectures.subjects import QUESTION, index_of
from nlm_jax.figures.roles import ATTENTION, KEY, OUTPUT, QUERY, TOKEN, VALUE
from nlm_jax.figures.shapes import LINE, arrow, bar, block, matrix, sign, span_of, strip, vector
from nlm_jax.figures.text import aside, formula, label, named, shown
from nlm_jax.figures.wires import Wire, wired

THINKING = "Thinking Machines"
MOST_HEADS = 16
ROLES = {
    "Q": (QUERY, "query", "what the word\nlooks for"),
    "K": (KEY, "key", "what the word\ncan be found by"),
    "V": (VALUE, "value", "what the word\npasses on"),
}


def query_key_value(text: str = THINKING) -> Sheet:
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
    total = [formula(r"z = \Sigma_i\, \alpha_i\, v_i", OUTPUT), vectors(z[at], OUTPUT, 2, z)]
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
    )


def attention_formula(text: str = QUESTION) -> Sheet:
    """The same for all the words at once, as matrices."""
    found = by_hand(text)
    _, length, key_width = found.k.shape
    value_width = found.v.shape[-1]
    weights = found.weights[0]
    side = min(26, 150 / length)
    shades = matrix(weights, ATTENTION, "weights", digits=None, span=(0, 1), cell=(side, side))
    steps = row(
        block(length, key_width, QUERY, formula("Q", QUERY), side),
        sign(r"\cdot"),
        block(key_width, length, KEY, formula(r"K^\top", KEY), side),
        arrow("scale,\nsoftmax"),
        shades,
        sign(r"\cdot"),
        block(length, value_width, VALUE, formula("V", VALUE), side),
        sign("="),
        block(length, value_width, OUTPUT, formula("Z", OUTPUT), side),
    )
    whole = (
        r"\mathrm{Attention}(Q, K, V) = \mathrm{softmax}\left(\dfrac{Q K^\top}{\sqrt{d_k}}\right) V"
    )
    key = aside("Each row of Q, V, Z and the weights is one word.")
    return Sheet(
        "Two matrix products give every word's output at once",
        column(formula(whole, size=28), steps, key, gap=34),
        {"weights": weights, "z": weights @ found.v[0]},
        f"Each row of the weights sums to 1. {BY_HAND}",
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
    at = found.word
    tokens = found.tokens
    count = len(found.q)
    weights = found.weights[:, at]
    z = (found.weights @ found.v)[:, at]
    across, down = max(36, min(90, 680 / count)), float(np.clip(190 / len(tokens), LINE - 1, 34))
    names = [str(n + 1) for n in range(count)]
    digits = 2 if across >= 50 else None
    looks = matrix(
        weights.T, ATTENTION, "", (), names, digits=digits, span=(0, 1), cell=(across, down)
    )
    words = _words(found, down)

    def outputs(width: float) -> list[Box]:
        return [strip(own, VALUE, width, span=span_of(z)) for own in z]

    apart = outputs(across - 14)
    output = strip(found.output[at], OUTPUT, 2 * across)
    pieces = [framed(own, VALUE, pad=3, fill=1) for own in outputs(across * 0.7)]
    whole = row(*pieces, gap=0)
    cells = (
        (1, column(aside("head"), words, gap=3, align=END), looks),
        (2, named("outputs", "z_h", VALUE), row(*apart, gap=14)),
        (3, label("concatenated", VALUE), whole),
        (4, named("times", "W^O", OUTPUT), output),
    )
    rows = [[from_frame(n, box) for box in own] for n, *own in cells]
    body = grid(rows, (12, 22 if len(tokens) > 6 else 40), [END, CENTRE], END)
    wires = [Wire(*ends, "bt", VALUE) for ends in zip(apart, pieces, strict=True)]
    return Sheet(
        "One matrix mixes the outputs of all the heads",
        wired(body, [*wires, Wire(whole, output, "bt")]),
        {
            "tokens": tokens,
            "word": at,
            "weights": found.weights,
            "joined": z.ravel(),
            "z": found.output[at],
        },
        f'A column is one head\'s weights for "{tokens[at]}". A head has its own matrices for '
        f"queries, keys and values. Vectors are shown as shades. {found.about}",
        [
            f'Each head has its own weights for "{tokens[at]}"',
            "Each head sums its own values",
            "The heads' outputs are concatenated",
        ],
    )


def _words(found: Heads, pitch: float) -> Box:
    words = [label(token) for token in found.tokens]
    words[found.word] = label(found.tokens[found.word], QUERY, bold=True)
    return spaced(words, pitch)
