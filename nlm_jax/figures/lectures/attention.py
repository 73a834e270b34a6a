"""Attention by hand: small enough that every number can be shown."""

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from nlm_jax import ops
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, aside, chart, column, grid, label, row, titled
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import UNTRAINED, drawn, embedded, words_of
from nlm_jax.figures.shapes import bars, legend, logarithmic, matrix, sign, vector

WIDTH, HEAD_WIDTH, MOST_HEADS = 4, 3, 16
THINKING, LIBRARY = "Thinking Machines", "Where is the library"


def attention_step(text: str = LIBRARY) -> Sheet:
    """One step of an RNN's attention: scores, weights, context."""
    words = words_of(text)
    states, query = jnp.array(embedded(words, WIDTH)), jnp.array(drawn("decoder", 1, WIDTH))
    weights = ops.attention_weights(scores := ops.dot_scores(query, states))
    context = ops.linear(weights, states)
    steps = row(
        matrix(states, "encoder states h", words),
        sign("→", "s · h"),
        vector(scores[0], "scores"),
        sign("→", "softmax"),
        vector(weights[0], "weights α", full=1),
    )
    return Sheet(
        "The decoder reads a weighted sum of the encoder's states",
        column(
            matrix(query, "decoder state s"), steps, matrix(context, "context c = Σ α h"), gap=16
        ),
        {
            "states": states,
            "query": query,
            "scores": scores,
            "weights": weights,
            "context": context,
        },
        "The decoder does this for each token that it writes. The states here are random.",
    )


def score_functions(text: str = LIBRARY) -> Sheet:
    """The six ways to score a state."""
    words = words_of(text)
    h, s = jnp.array(embedded(words, WIDTH)), jnp.array(2 * drawn("decoder", 1, WIDTH))
    w, u, v = (jnp.array(drawn(name, WIDTH, WIDTH)) for name in "wuv")
    by_place = jnp.array(drawn("places", WIDTH, len(words)))
    scores = {
        "cosine": ("s · h / (‖s‖ ‖h‖)", ops.cosine_scores(s, h)),
        "additive": ("v · tanh(W [s; h])", ops.additive_scores(s, h, w, u, v[0])),
        "location": ("(W s) at h's position", ops.location_scores(s, jnp.arange(len(h)), by_place)),
        "general": ("s W h", ops.general_scores(s, h, w)),
        "dot": ("s · h", ops.dot_scores(s, h)),
        "scaled dot": ("s · h / √d", ops.scaled_dot_scores(s, h)),
    }
    weights = {name: ops.attention_weights(own)[0] for name, (_, own) in scores.items()}
    panels = [
        titled(name, column(aside(formula), bars(words, weights[name], 90, 2), gap=4))
        for name, (formula, _) in scores.items()
    ]
    return Sheet(
        "Six score functions weigh the same states differently",
        grid([panels[:3], panels[3:]], (30, 18)),
        {"s": s, "h": h, "weights": weights},
        f"The bars are the softmax of each score, for one decoder state s. {UNTRAINED}",
    )


def score_scaling() -> Sheet:
    """What dividing by √d does to the softmax."""
    widths, draws = [4**power for power in range(6)], np.random.default_rng(0)
    largest: dict[str, list[float]] = {"q · k": [], "q · k / √d": []}
    for width in widths:
        queries, keys = (jnp.array(draws.normal(size=(n, width))) for n in (500, 16))
        for name, score in zip(largest, (ops.dot_scores, ops.scaled_dot_scores), strict=True):
            largest[name].append(float(ops.attention_weights(score(queries, keys)).max(-1).mean()))

    def plot(axes: Axes) -> None:
        for (name, values), style in zip(largest.items(), ("o-", "s--"), strict=True):
            axes.plot(widths, values, style, label=name)
        logarithmic(axes, "x", widths)
        axes.set(xlabel="width d of a head", ylabel="largest of 16 weights", ylim=(0, 1))
        legend(axes)

    return Sheet(
        "Without the √d, a wide head puts nearly all its weight on one key",
        chart(plot, 440),
        {"widths": widths, "largest_weight": largest},
        "The mean over 500 queries. Queries and keys are standard normal, so q · k has the "
        "deviation √d. A softmax that is nearly one-hot passes almost no gradient.",
    )


def self_attention(text: str = THINKING) -> Sheet:
    """Words through Q, K, V, scores, softmax and output."""
    words = words_of(text)
    x = jnp.array(embedded(words, WIDTH))
    kernels = {name: jnp.array(drawn(name, WIDTH, HEAD_WIDTH)) for name in "QKV"}
    q, k, v = made = [ops.linear(x, kernel) for kernel in kernels.values()]
    weights = ops.attention_weights(scores := ops.scaled_dot_scores(q, k))
    z = ops.linear(weights, v)
    roles = "queries Q", "keys K", "values V"
    projections = [
        column(
            matrix(kernel, f"W_{name}"), sign("↓", f"X W_{name}"), matrix(own, role, words), gap=4
        )
        for (name, kernel), own, role in zip(kernels.items(), made, roles, strict=True)
    ]
    mixing = row(
        matrix(scores, "scores Q Kᵀ / √3", words, words),
        sign("→", "softmax"),
        matrix(weights, "weights", (), words, full=1),
        sign("→", "times V"),
        matrix(z, "output Z"),
        align=END,
    )
    return Sheet(
        "Self-attention: each word's output is a weighted mix of all the values",
        column(matrix(x, "embeddings X", words), row(*projections, gap=26), mixing, gap=22),
        {
            "x": x,
            "kernels": kernels,
            "q": q,
            "k": k,
            "v": v,
            "scores": scores,
            "weights": weights,
            "z": z,
        },
        f"A row of the weights is how much that word takes from each. {UNTRAINED}",
    )


def multi_head(text: str = THINKING, heads: int = 8) -> Sheet:
    """Eight heads, joined and projected."""
    if heads > MOST_HEADS:
        raise NlmError(f"heads is {heads}.\nThe figure has room for {MOST_HEADS}.")
    words, wide = words_of(text), heads * HEAD_WIDTH
    x = jnp.array(embedded(words, WIDTH))
    q, k, v = (ops.linear(x, jnp.array(2 * drawn(name, WIDTH, wide))) for name in "QKV")
    scores = ops.scaled_dot_scores(ops.split_heads(q, heads), ops.split_heads(k, heads))
    weights, joined = ops.attention_weights(scores), ops.multi_head_attention(q, k, v, heads=heads)
    output = ops.linear(joined, kernel := jnp.array(drawn("O", wide, WIDTH) / heads))
    full, side = float(abs(joined).max()), min(24, 72 / len(words))
    each = [
        [aside("weights"), *(matrix(w, digits=None, full=1, cell=(side, side)) for w in weights)],
        [
            aside("outputs"),
            *(matrix(z, digits=None, full=full) for z in ops.split_heads(joined, heads)),
        ],
    ]
    names = [label(""), *(label(f"head {number + 1}", bold=True) for number in range(heads))]
    projection = row(
        matrix(joined, f"joined: {len(words)} × {wide}", words, digits=None),
        sign("·"),
        matrix(kernel, "W_O", digits=None, cell=(12, 5)),
        sign("="),
        matrix(output, "Z"),
    )
    return Sheet(
        "Each head attends in its own way, and one matrix mixes their outputs",
        column(grid([names, *each]), sign("↓"), projection),
        {"x": x, "weights": weights, "joined": joined, "kernel": kernel, "z": output},
        f"Each head has its own W_Q, W_K and W_V. Blue is above zero, orange below. {UNTRAINED}",
    )


def masks(text: str = "<SOS> Dónde está la biblioteca", window: int = 2) -> Sheet:
    """Causal, padding and window masks."""
    words = words_of(text)
    padded, places = [*words, "<pad>", "<pad>"], jnp.arange(len(words))
    real = jnp.array([1] * len(words) + [0, 0])
    found = {
        "causal": (ops.causal_mask(len(words)), words),
        "padding": (ops.segment_mask(jnp.ones_like(real), real), padded),
        f"window of {window}": (ops.distance_mask(places, places, window=window), words),
    }
    panels = (
        matrix(mask, name, names, names, digits=None, full=1.2, cell=(22, 22))
        for name, (mask, names) in found.items()
    )
    return Sheet(
        "A mask says which tokens each token may see",
        row(*panels, gap=26, align=START),
        {name.split()[0]: mask for name, (mask, _) in found.items()},
        "A row sees the columns that are blue. The others get a weight of zero. A decoder is "
        "causal, so that it cannot read the word that it is to predict.",
    )


FIGURES = attention_step, score_functions, score_scaling, self_attention, multi_head, masks
