"""Scores and masks, small enough that every number can be shown."""

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from nlm_jax import ops
from nlm_jax.figures.boxes import END, START, Box, column, grid, overlay, row, spaced
from nlm_jax.figures.charts import chart, lines
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.heads import BY_HAND, by_hand
from nlm_jax.figures.lectures.subjects import (
    DIAGRAM,
    MADE_UP,
    QUESTION,
    RANDOM,
    UNTRAINED,
    drawn,
    embedded,
    words_of,
)
from nlm_jax.figures.roles import ATTENTION, QUERY, VALUE
from nlm_jax.figures.shapes import LINE, Line, arrow, bar, matrix, table, vector
from nlm_jax.figures.text import aside, formula, label, named, shown, titled
from nlm_jax.figures.wires import Wire, wired
from nlm_jax.report.style import BLUE, INK

WIDTH = 3
SPANISH = "<s> Dónde está la biblioteca"
QUERY_STATE = [[2.0, 1.0, -2.0]]


def attention_step(text: str = QUESTION) -> Sheet:
    """One step of an RNN's attention: scores, weights, context."""
    words = words_of(text)
    states = jnp.array(embedded(words, WIDTH))
    query = jnp.array(QUERY_STATE)
    weights = ops.attention_weights(scores := ops.dot_scores(query, states))
    context = ops.linear(weights, states)
    down = float(np.clip(250 / len(words), LINE, 40))
    s = matrix(query, QUERY, named("decoder state", "s", QUERY), digits=1, cell=(54, down))
    encoder = named("encoder states", "h_i", VALUE)
    h = matrix(states, VALUE, encoder, words, digits=1, cell=(54, down))
    e = vector(scores[0], ATTENTION, named("score", r"s \cdot h_i"), cell=(70, down))
    bars = (row(bar(own, length=80), label(shown(own)), gap=6) for own in weights[0].tolist())
    alpha = titled(named("softmax", r"\alpha_i", ATTENTION), spaced(bars, down))
    rule = formula(r"c = \Sigma_i\, \alpha_i\, h_i", ATTENTION)
    c = matrix(context, ATTENTION, rule, cell=(54, down))
    cells = [[Box(), s], [h, from_frame(2, e), from_frame(3, alpha), from_frame(4, c)]]
    wires = Wire(s, e, "bt", QUERY), Wire(h, e, "rl"), Wire(e, alpha, "rl"), Wire(alpha, c, "rl")
    return Sheet(
        "The context is a weighted sum of the encoder's states",
        wired(grid(cells, (34, 34)), (*wires, Wire(h, c, "bb", VALUE, turn=22))),
        {
            "states": states,
            "query": query,
            "scores": scores,
            "weights": weights,
            "context": context,
        },
        "The decoder does this for each token that it writes. The states here are made up.",
        [
            "The encoder has a state for each word",
            "Each encoder state gets a score",
            "The softmax turns the scores into weights",
        ],
        origin=MADE_UP,
    )


def score_functions(text: str | None = None) -> Sheet:
    """The six ways to score a state, and with a text, their weights on its words."""
    words = words_of(text or QUESTION)
    h, s = jnp.array(embedded(words, WIDTH)), jnp.array(drawn("decoder", 1, WIDTH))
    w, u, v = (jnp.array(drawn(name, WIDTH, WIDTH)) for name in "wuv")
    by_place = jnp.array(drawn("places", WIDTH, len(words)))
    scores = {
        "cosine": ops.cosine_scores(s, h),
        "additive": ops.additive_scores(s, h, w, u, v[0]),
        "location": ops.location_scores(s, jnp.arange(len(h)), by_place),
        "general": ops.general_scores(s, h, w),
        "dot": ops.dot_scores(s, h),
        "scaled dot": ops.scaled_dot_scores(s, h),
    }
    described = (
        (r"s^\top h_i\ /\ (\Vert s \Vert\, \Vert h_i \Vert)", "", "Graves et al. 2014"),
        (r"v^\top \tanh(W\, [s; h_i])", r"v,\ W", "Bahdanau et al. 2015"),
        (r"(W s)_i", "W", "Luong et al. 2015"),
        (r"s^\top W\, h_i", "W", "Luong et al. 2015"),
        (r"s^\top h_i", "", "Luong et al. 2015"),
        (r"s^\top h_i\ /\ \sqrt{d}", "", "Vaswani et al. 2017"),
    )
    weights = {name: np.asarray(ops.attention_weights(own)[0]) for name, own in scores.items()}
    cells: list[Line] = []
    for name, (tex, learned, paper) in zip(scores, described, strict=True):
        facts: Line = [formula(learned, size=24) if learned else "nothing", aside(paper)]
        cells.append([name, formula(tex, size=24), *(map(shown, weights[name]) if text else facts)])
    header = ["name", "score", *(words if text else ["learns", "from"])]
    note = "s is the decoder's state, and h an encoder's. "
    note += "The figure scores-compared shows them trained."
    return Sheet(
        "Six ways to score an encoder state for a decoder state",
        table(header, cells, START, (24 if text else 44, 20)),
        {"s": s, "h": h, "weights": weights} if text else {},
        f"{note} The numbers are the softmax of each score. {UNTRAINED}" if text else note,
        origin=RANDOM if text else DIAGRAM,
    )


def score_scaling() -> Sheet:
    """What dividing by √d does to the softmax."""
    widths = [4**power for power in range(6)]
    draws = np.random.default_rng(0)
    largest: dict[str, list[float]] = {"not scaled": [], "scaled": []}
    for width in widths:
        queries, keys = (jnp.array(draws.normal(size=(n, width))) for n in (500, 16))
        for name, score in zip(largest, (ops.dot_scores, ops.scaled_dot_scores), strict=True):
            largest[name].append(float(ops.attention_weights(score(queries, keys)).max(-1).mean()))

    def plot(axes: Axes) -> None:
        curves = {name: (widths, own) for name, own in largest.items()}
        lines(axes, curves, "width d of a head", "largest of 16 weights", log_x=widths)
        axes.set_ylim(0, 1.03)

    plain = formula(r"q \cdot k", BLUE, 26)
    scaled = formula(r"q \cdot k\ /\ \sqrt{d}", INK, 26)
    return Sheet(
        "Unscaled, a wide head puts nearly all weight on one key",
        row(chart(plot, 660), column(plain, Box(0, 190), scaled, align=START), gap=4, align=START),
        {"widths": widths, "largest_weight": largest},
        "Each point is the mean over 500 queries. Queries and keys are standard normal, so q · k "
        "has the standard deviation √d. A softmax that is nearly one-hot passes almost no "
        "gradient.",
        origin="Random queries and keys",
    )


def masks(text: str = SPANISH, window: int = 2) -> Sheet:
    """Causal, padding and window masks."""
    words = words_of(text)
    padded = [*words, "<pad>", "<pad>"]
    places = jnp.arange(len(words))
    real = jnp.array([1] * len(words) + [0, 0])
    found = {
        "causal": (ops.causal_mask(len(words)), words),
        "padding": (ops.segment_mask(jnp.ones_like(real), real), padded),
        f"window of {window}": (ops.distance_mask(places, places, window=window), words),
    }
    panels = (
        matrix(mask, ATTENTION, label(name, bold=True), names, names, digits=None, span=(0, 1.2))
        for name, (mask, names) in found.items()
    )
    key = aside("A row sees the columns that are blue.")
    return Sheet(
        "A mask says which tokens each token may see",
        column(row(*panels, gap=30, align=START), key, gap=20),
        {name.split()[0]: mask for name, (mask, _) in found.items()},
        "The tokens that a row cannot see get a weight of zero. A decoder is causal, so that it "
        "cannot read the word that it is to predict.",
        origin=DIAGRAM,
    )


def masked_scores(text: str = SPANISH) -> Sheet:
    """The causal mask, applied to the scores."""
    found = by_hand(text)
    words = found.tokens
    scores = found.scores[0]
    mask = ops.causal_mask(len(found.tokens))
    weights = ops.attention_weights(jnp.array(scores), mask)
    cell = (54, 36)
    before, after = (
        matrix(own, ATTENTION, "scores", words, words, digits=1, cell=cell)
        for own in (scores, np.where(mask, scores, -np.inf))
    )
    mixed = matrix(weights, ATTENTION, "weights", (), words, span=(0, 1), cell=cell)
    softmax = column(arrow("softmax"), Box(0, len(words) * cell[1] / 2 - 46))
    masked = overlay(from_frame(1, before, 1), from_frame(2, after))
    return Sheet(
        "After the softmax, no token looks at a later one",
        row(masked, from_frame(3, softmax), from_frame(3, mixed), align=END),
        {"scores": scores, "weights": weights},
        "A row is a query, and a column is a key. exp(−∞) is 0, so each row still sums to 1. "
        f"{BY_HAND}",
        [
            "Every token has a score for every other",
            "The mask sets the scores of later tokens to −∞",
        ],
        origin=MADE_UP,
    )
