"""One token's vector on its way along the residual stream."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np

from nlm_jax import ops
from nlm_jax.figures.boxes import END, START, Box, column, framed, grid, row
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.heads import captured, followed
from nlm_jax.figures.lectures.subjects import (
    BERT,
    QUESTION,
    RANDOM,
    START_TOKEN,
    TIRED,
    drawn,
    embedded,
    name_of,
    numbers_of,
    opened,
    target_words,
    words_of,
)
from nlm_jax.figures.roles import ATTENTION, FEED_FORWARD, OUTPUT, PLAIN, POSITION, TOKEN
from nlm_jax.figures.shapes import chip, part, plus, signed
from nlm_jax.figures.text import aside, formula, label, titled
from nlm_jax.figures.wires import Wire, wired

SHOWN_OF_A_VECTOR = 16
WIDTH = 4  # of the made-up model
SUBLAYERS = {"self-\nattention": ATTENTION, "feed-\nforward": FEED_FORWARD}


def residual_stream(
    text: str = TIRED, model: Any = BERT, word: str | None = None, layer: int = 1
) -> Sheet:
    """One token's vector on its way through a block."""
    loaded = opened(model)
    sites = "residual_in", "attention_output", "residual_mid", "feed_forward_output", "residual"
    attention, found = captured(loaded, text, layer, *sites)
    at = followed(loaded, text, word)
    vectors = {site: own[at] for site, own in zip(sites, found, strict=True)}
    norm_first = loaded._spec.network.norm_first  # type: ignore[attr-defined]
    starts = [own[None, :SHOWN_OF_A_VECTOR] for own in vectors.values()]
    most = float(np.quantile(np.abs(starts), 0.95))
    before, update, middle, second_update, after = (
        signed(own, ATTENTION, (6, 34), most) for own in starts
    )
    line = [Box()]
    above, below = [Box()], [titled(aside(f'"{attention.key_tokens[at]}", in'), before)]
    wires = []
    for (name, colour), added, state in zip(
        SUBLAYERS.items(), (update, second_update), (middle, after), strict=True
    ):
        sublayer, total = part(f"norm,\n{name}" if norm_first else name, colour), plus()
        norm = Box() if norm_first else part("norm", PLAIN)
        wires += [
            Wire(line[-1], sublayer, "tl", TOKEN, elbow=True),
            Wire(sublayer, added, "rl", colour),
        ]
        wires.append(Wire(added, total, "bt", colour, 2.5))
        line += [Box(), total, norm, Box()]
        above += [column(Box(0, 22), sublayer, gap=6), titled(label("update"), added), Box(), Box()]
        below += [Box(), Box(), Box(), titled(aside("out" if state is after else "between"), state)]
    # The line is drawn whole, behind what stands on it.
    ends = Box(), Box()
    wires.append(Wire(*ends, "rl", TOKEN, 5, behind=True))
    cells = [[Box(), *above], [Box(0, 40)], [ends[0], *line, ends[1]], [Box(), *below]]
    rule = (
        r"x \leftarrow x + \mathrm{Sublayer}(\mathrm{Norm}(x))"
        if norm_first
        else r"x \leftarrow \mathrm{LayerNorm}(x + \mathrm{Sublayer}(x))"
    )
    key = aside("Blue is above zero, white is zero, and grey is below.")
    return Sheet(
        "Each sublayer adds an update to the residual stream",
        column(wired(grid(cells, (8, 12)), wires), formula(rule, size=26), key, gap=26),
        vectors,
        f"The shades are the first {starts[0].size} numbers of each vector in block {layer}, on "
        f"one scale, for the word's first token. The model is {name_of(model)}, and the text is: "
        f"{text}",
        origin=numbers_of(model),
    )


def all_together(text: str = QUESTION, pair: str | None = None) -> Sheet:
    """One token's vector through every part of the encoder, and of the decoder."""
    source, target = words_of(text), [START_TOKEN, *target_words(text, pair)][:3]
    encoded = _block(source)
    decoded = _block(target, encoded[-1])
    top, first, _ = _line(source[-1], encoded, ["self-\nattention", "feed-\nforward"], 1)
    names = ["masked self-\nattention", "cross-\nattention", "feed-\nforward"]
    bottom, second, sublayers = _line(target[-1], decoded, names, 4)
    token, ending = chip("next token", OUTPUT), part("linear, softmax", OUTPUT)
    output = wired(row(token, ending, gap=26), [Wire(ending, token, "lr")])
    memory = from_frame(6, label("keys and values,\nfrom every\nsource token", ATTENTION))
    stacks = column(row(top, memory, gap=22), from_frame(4, bottom), gap=26, align=START)
    wires = [Wire(second, ending, "br", TOKEN, 2, elbow=True)]
    wires.append(Wire(first, sublayers[1], "bt", ATTENTION, 3, turn=36))
    return Sheet(
        "The last vector gives the probabilities of the next token",
        wired(column(stacks, row(from_frame(8, output), Box(50)), gap=12, align=END), wires),
        {"source": source, "target": target, "encoder": encoded, "decoder": decoded},
        "One token is followed in each stack, through a block with random weights, which is "
        "repeated N times. Each sublayer's output is added to its input, and the sum is "
        "normalised.",
        [
            "A source token's vector is its embedding plus its position",
            "Self-attention adds what the other source tokens offer",
            "The feed-forward network ends the block, which repeats",
            "A target token starts in the same way",
            "Masked self-attention adds what the earlier tokens offer",
            "Cross-attention adds what the encoder's output offers",
            "A feed-forward network ends the decoder's block too",
        ],
        RANDOM,
    )


def _block(words: list[str], source: np.ndarray | None = None) -> list[np.ndarray]:
    """Return the tokens' vectors before a random post-norm block, and after each sublayer."""
    x = jnp.array(embedded(words, WIDTH)) + ops.sinusoidal_positions(jnp.arange(len(words)), WIDTH)

    def attended(x: Any, context: Any, visible: Any = None) -> Any:
        q, k, v = (
            y @ drawn(name, WIDTH, WIDTH)
            for name, y in zip("qkv", (x, context, context), strict=True)
        )
        return ops.multi_head_attention(q, k, v, visible, heads=1)

    def network(x: Any) -> Any:
        up, down = jnp.array(drawn("up", WIDTH, 8)), jnp.array(drawn("down", 8, WIDTH))
        return ops.feed_forward(x, up, None, down, None)

    mask = None if source is None else jnp.tri(len(words), dtype=bool)
    sublayers = [lambda x: attended(x, x, mask), network]
    if source is not None:
        sublayers.insert(1, lambda x: attended(x, jnp.array(source)))
    states = [x]
    for sublayer in sublayers:
        states.append(ops.layer_norm(states[-1] + sublayer(states[-1]), jnp.ones(WIDTH), None))
    return list(map(np.asarray, states))


def _line(
    word: str, states: Sequence[np.ndarray], names: Sequence[str], frame: int
) -> tuple[Box, Box, list[Box]]:
    """Draw a block along its last token's stream. Return it, its last vector, and its sublayers."""
    vectors = [signed(own[-1][:, None], ATTENTION, (16, 11), 1.8) for own in states]
    sublayers = [part(name, FEED_FORWARD if "feed" in name else ATTENTION) for name in names]
    above: list[Box] = [Box()]
    line, wires = [vectors[0]], []
    for n, (sublayer, (before, after)) in enumerate(
        zip(sublayers, pairwise(vectors), strict=True), 1
    ):
        total, norm = plus(22), part("norm", PLAIN)
        above += [from_frame(frame + n, sublayer), Box(), Box(), Box()]
        line += [Box(), *(from_frame(frame + n, box) for box in (total, norm, after))]
        wires += [Wire(before, sublayer, "tl", elbow=True), Wire(sublayer, total, "rt", elbow=True)]
        wires += [
            Wire(*ends, "rl", TOKEN, 3, head=False)
            for ends in pairwise([before, total, norm, after])
        ]
    block = framed(wired(grid([above, line], (10, 10)), wires), PLAIN, pad=12, fill=0.04)
    name = label(f"{'decoder' if len(names) > 2 else 'encoder'}\nblock × N", bold=True)
    embedding = part("embed,\n+ position", POSITION)
    start = column(name, token := chip(word), embedding, gap=12)
    whole = row(start, block, gap=14, align=END)
    return (
        wired(whole, [Wire(token, embedding, "bt"), Wire(embedding, vectors[0], "rl")]),
        vectors[-1],
        sublayers,
    )
