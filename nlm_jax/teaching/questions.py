"""The questions of each worksheet, drawn from a seed, and their answers from the library's ops.

A draw is thrown away if it has a tie, or numbers that would be a chore to work by hand.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.decoding import beams
from nlm_jax.figures.roles import ATTENTION, KEY, OUTPUT, PLAIN, POSITION, QUERY, TOKEN, VALUE
from nlm_jax.tokenizers.bpe import learn_merges, merged

Draws = np.random.RandomState  # whose numbers stay the same in later releases of NumPy
SENTENCES = ("dogs chase cats", "time flies fast", "birds sing well", "we like maths")
MERGES = 3
WIDTH, STEPS = 2, 3  # of the beam search
BASE = 100.0  # of the sinusoids, which makes the second pair's angles a tenth of the first's


class Table(NamedTuple):
    """Numbers or words in rows, under the name that they have in the JSON."""

    name: str
    values: Any
    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    colour: str = TOKEN
    digits: int = 0


class Question(NamedTuple):
    text: str
    answers: Sequence[Table]


class Worksheet(NamedTuple):
    title: str
    introduction: str
    given: Sequence[Table]
    questions: Sequence[Question]


def attention(draws: Draws) -> Worksheet:
    words = SENTENCES[draws.randint(len(SENTENCES))].split()
    while True:
        x, w = draws.randint(0, 3, (1, 2)), draws.randint(-1, 2, (2, 4))
        k, v = draws.randint(-1, 3, (3, 4)), draws.randint(0, 5, (3, 2))
        products = (x @ w @ k.T)[0]
        if x.all() and len({*products}) == 3 and np.abs(products).max() <= 4:
            break
    q = ops.linear(_floats(x), _floats(w))
    scores = ops.scaled_dot_scores(q, _floats(k))
    weights = ops.attention_weights(scores)
    return Worksheet(
        "Attention by hand",
        f'In "{" ".join(words)}", the word "{words[-1]}" has the embedding x. One head has the '
        "query matrix W, and gives the three words the keys K and the values V. Round to two "
        "decimals.",
        [
            Table("x", x),
            Table("W", w, colour=QUERY),
            Table("K", k, words, colour=KEY),
            Table("V", v, colour=VALUE),
            _exponentials(np.arange(-4, 5) / 2),
        ],
        [
            Question("Work out the query, q = x W.", [Table("q", q, colour=QUERY)]),
            Question(
                "Take the dot product of q with each key, and divide it by the square root of a "
                "key's length.",
                [Table("scores", scores, (), words, ATTENTION, 1)],
            ),
            Question(
                "Turn the scores into weights with the softmax.",
                [Table("weights", weights, (), words, ATTENTION, 2)],
            ),
            Question(
                "Sum the values with those weights.",
                [Table("output", ops.linear(weights, _floats(v)), colour=ATTENTION, digits=2)],
            ),
        ],
    )


def masks(draws: Draws) -> Worksheet:
    names, length = list("abcde"), 5
    first, window = draws.randint(1, 4), draws.randint(2, 4)
    segments = np.array([1] * first + [2] * (length - 1 - first) + [0])
    scores = draws.randint(0, 3, (3, 3))
    places = jnp.arange(length)
    packed = ops.segment_mask(jnp.array(segments), jnp.array(segments)) & ops.causal_mask(length)
    local = ops.distance_mask(places, places, causal=True, window=window)
    weights = ops.attention_weights(_floats(scores), ops.causal_mask(3))
    return Worksheet(
        "Masks",
        "In a mask, a row is the token that looks, and a column is the token that it looks at. "
        "Write 1 where it may look, and 0 where it may not.",
        [
            Table("scores", scores, names[:3], names[:3], ATTENTION),
            _exponentials(np.arange(3.0)),
            Table("window", [[window]]),
            Table("segments", [segments], (), names),
        ],
        [
            Question(
                "A decoder gives three tokens these scores, which are already scaled. Apply the "
                "causal mask, and then the softmax to each row. Round to two decimals.",
                [Table("weights", weights, names[:3], names[:3], ATTENTION, 2)],
            ),
            Question(
                f"A decoder has a sliding window of {window}: a token sees itself and at most "
                f"{window - 1} before it. Fill in its mask.",
                [Table("local", local, names, names, PLAIN)],
            ),
            Question(
                "Two texts share one row, as the segments say, and 0 is padding. A token sees only "
                "its own text, and nothing after itself. Padding sees nothing. Fill in the mask.",
                [Table("packed", packed, names, names, PLAIN)],
            ),
        ],
    )


def positions(draws: Draws) -> Worksheet:
    position = draws.randint(1, 5)
    embedding = draws.randint(-9, 10, (1, 4)) / 10
    encoding = ops.sinusoidal_positions(jnp.array([position]), 4, base=BASE)
    q, k = draws.choice([-3, -2, -1, 1, 2, 3], (2, 2))
    first, second, shift = *draws.permutation(4)[:2], draws.randint(1, 4)
    angles = np.r_[np.arange(1, 5) / 10, np.arange(1, 5)]
    waves = [np.sin(angles), np.cos(angles)]

    def turned(offset: int) -> list[Table]:
        # The op turns by one radian for each position, so these positions are in quarter turns.
        quarters = (jnp.array([first, second]) + offset) * np.pi / 2
        both = ops.rotary_positions(_floats([q, k])[:, None], quarters)[:, 0]
        name = "shifted" if offset else "turned"
        product = ops.dot_scores(both[:1], both[1:])
        return [Table(name, both, ["q", "k"], colour=POSITION), Table(f"{name} product", product)]

    return Worksheet(
        "Positions",
        "With a width of 4 and a base of 100, the sinusoidal encoding of position p is [sin p, "
        "cos p, sin p/10, cos p/10]. A rotary encoding turns a vector instead. Here it makes a "
        "quarter turn for each position, which takes (a, b) to (-b, a).",
        [
            Table("position", [[position]]),
            Table("embedding", embedding, digits=1),
            Table("vectors", [q, k], ["q", "k"]),
            Table("positions", [[first], [second]], ["q", "k"]),
            Table("shift", [[shift]]),
            Table("waves", waves, ["sin", "cos"], [f"{angle:g}" for angle in angles], PLAIN, 2),
        ],
        [
            Question(
                f"Write down the sinusoidal encoding of position {position}, and then the model's "
                "input, which is its sum with the embedding.",
                [
                    Table("encoding", encoding, colour=POSITION, digits=2),
                    Table("input", encoding + embedding, digits=2),
                ],
            ),
            Question(
                f"The query q is at position {first}, and the key k at {second}. Turn each, and "
                "take their dot product.",
                turned(0),
            ),
            Question(
                f"Both move on by {shift}. Turn them again from the start, and take the product. "
                "On what about the positions does it depend?",
                [*turned(shift), Table("it depends on", [["their distance"]])],
            ),
        ],
    )


def bpe(draws: Draws) -> Worksheet:
    while True:
        *words, unseen = (_word(draws, length) for length in (3, 4, 4, 5, 6))
        counts = draws.randint(1, 6, len(words)).tolist()
        corpus = [word for word, count in zip(words, counts, strict=True) for _ in range(count)]
        merges = list(itertools.islice(learn_merges(corpus), MERGES))
        if len(merges) < MERGES or len({*words}) < len(words) or len(merged(unseen, merges)) > 4:
            continue
        if all(_has_one_best_pair([merged(w, merges[:n]) for w in corpus]) for n in range(MERGES)):
            break
    learned = [[merge.left, merge.right, merge.times] for merge in merges]
    split = [[" ".join(merged(word, merges))] for word in words]
    steps = [f"merge {n + 1}" for n in range(MERGES)]
    return Worksheet(
        "Byte-pair encoding",
        "A corpus has these words, each so many times. Begin with single letters. No pair reaches "
        "from one word into another.",
        [
            Table("corpus", [*zip(words, counts, strict=True)], (), ["word", "times"]),
            Table("new word", [[unseen]]),
        ],
        [
            Question(
                f"Count the pairs of neighbours, and merge the commonest. Do this {MERGES} times.",
                [Table("merges", learned, steps, ["left", "right", "count"])],
            ),
            Question("Write each word of the corpus as tokens.", [Table("split", split, words)]),
            Question(
                "Apply the merges, in their order, to the new word.",
                [Table("tokens", [[" ".join(merged(unseen, merges))]], [unseen])],
            ),
        ],
    )


def beam_search(draws: Draws) -> Worksheet:
    names = list("ABC")
    rows = [row for row in itertools.permutations(range(1, 8), 3) if sum(row) == 10]
    while True:
        table = np.array([rows[at] for at in draws.randint(len(rows), size=4)]) / 10
        if not _has_ties(table):
            (greedy,), kept = _search(table, 1)[-1], _search(table, WIDTH)
            if kept[-1][0][0] != greedy[0]:
                break

    def listed(name: str, texts: Sequence[tuple[list[int], float]]) -> Table:
        values = [[" ".join(names[token] for token in text), p] for text, p in texts]
        return Table(name, values, (), ["text", "probability"], OUTPUT, 3)

    return Worksheet(
        "Greedy decoding and beam search",
        f"A model writes {STEPS} tokens. The probability of the next one depends only on the last, "
        "as its row of the table gives it. A text's probability is the product of its tokens'.",
        [Table("next token", table, [*names, "start"], names, OUTPUT, 1)],
        [
            Question(
                "Decode greedily: take the likeliest token each time.", [listed("greedy", [greedy])]
            ),
            Question(
                f"Search with {WIDTH} beams: extend each by every token, and keep the {WIDTH} "
                "likeliest texts. List them after the first two steps, the likelier first.",
                [listed(f"step {n + 1}", kept[n]) for n in range(STEPS - 1)],
            ),
            Question("Which text wins after the last step?", [listed("best", kept[-1][:1])]),
        ],
    )


TOPICS: dict[str, Callable[[Draws], Worksheet]] = {
    "bpe": bpe,
    "attention": attention,
    "masks": masks,
    "positions": positions,
    "beam-search": beam_search,
}


def _floats(values: Any) -> Float[Array, "..."]:
    return jnp.asarray(np.array(values), jnp.float32)


def _exponentials(of: Float[np.ndarray, " some"]) -> Table:
    return Table("exponentials", [np.exp(of)], ["exp"], [f"{x:g}" for x in of], PLAIN, 3)


def _word(draws: Draws, length: int) -> str:
    """Draw a word in which no letter follows itself."""
    letters = np.cumsum([draws.randint(4), *draws.randint(1, 4, length - 1)]) % 4
    return "".join("anot"[letter] for letter in letters)


def _has_one_best_pair(words: Sequence[Sequence[str]]) -> bool:
    """Say whether one pair is the commonest, and is not a token twice, which could overlap."""
    pairs = Counter(pair for tokens in words for pair in itertools.pairwise(tokens))
    ((left, right), most), *others = pairs.most_common(2)
    return left != right and all(count < most for _, count in others)


def _has_ties(table: Float[np.ndarray, "4 3"]) -> bool:
    """Say whether two of the likeliest texts of some length have the same probability."""

    def probabilities(length: int) -> Iterator[float]:
        for text in itertools.product(range(3), repeat=length):
            yield round(float(table[[3, *text[:-1]], text].prod()), 6)

    tops = (sorted(probabilities(length))[-5:] for length in range(2, STEPS + 1))
    return any(len({*top}) < len(top) for top in tops)


def _search(table: Float[np.ndarray, "4 3"], width: int) -> list[list[tuple[list[int], float]]]:
    """Return the texts that the library's search keeps after each step, the likeliest first."""
    # With room for one more step, no text is taken as finished.
    state = beams.begin(jnp.array([3]), (), STEPS + 1, width)
    kept = []
    for step in range(1, STEPS + 1):
        state = _advance(jnp.log(table), state)
        texts, logs = jax.device_get((state.beams[0, :, :step], state.log_probabilities[0]))
        both = zip(texts.tolist(), np.exp(logs).tolist(), strict=True)
        kept.append(sorted(both, key=lambda beam: -beam[1]))
    return kept


@jax.jit
def _advance(logits: Float[Array, "4 3"], state: beams.Searched) -> beams.Searched:
    def step(tokens: Array, cache: Any) -> tuple[Array, Any]:
        return logits[tokens], cache

    return beams.advance(step, state, state.steps + 1, jnp.array([STEPS + 1]), jnp.array([-1]), 1.0)
