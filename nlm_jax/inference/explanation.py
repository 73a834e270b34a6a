"""Which words decided a prediction, by integrated gradients (Sundararajan et al. 2017).

The baseline is the same text with each token masked. Along the straight line from its embeddings x'
to the text's own x, a token's score is (x - x') . the mean gradient of the logit. The scores then
add up to the change in that logit, which is how the integral's accuracy is checked.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.data.batching.packing import power_of_two
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import results
from nlm_jax.layers.activations import edit
from nlm_jax.models import Encoder, SequenceClassifier
from nlm_jax.runtime.sharding import row_devices
from nlm_jax.tokenizers.scripts import UNSPACED

FEWEST_POINTS = 16  # on the line
MOST_POINTS = 1024
TOLERANCE = 0.01  # of the change in the logit
TOKENS_AT_ONCE = 2048
WORD_FIELDS = ("words", "pair_words")
Word = dict[str, Any]


class Attribution(NamedTuple):
    words: list[list[Word]]  # of each text
    logit: float
    baseline_logit: float

    @property
    def error(self) -> float:
        total = sum(word["score"] for words in self.words for word in words)
        change = self.logit - self.baseline_logit
        return abs(total - change) / max(abs(change), 1e-4)


def can_explain(model: Any) -> bool:
    return isinstance(model, SequenceClassifier) and isinstance(model.encoder, Encoder)


class Explainer(NamedTuple):
    spec: ModelSpec
    model: SequenceClassifier
    mesh: Mesh
    max_length: int
    in_windows: bool

    def explain(
        self, texts: tuple[str, ...], output: int, most_points: int = MOST_POINTS, row: int = 0
    ) -> Attribution:
        """Double the points until the scores add up. Rows are padded to `row` tokens or more."""
        if self.in_windows and len(texts) > 1:
            raise NlmError("A pair cannot be explained in windows.\nSet data.windows=false.")
        windows = self.spec.tokenizer.encodings(texts, self.max_length)
        windows = windows if self.in_windows else windows[:1]
        shares = np.array([len(window) for window in windows]) / sum(map(len, windows))
        points = FEWEST_POINTS
        while True:
            tokens = list[Any]()
            ends = np.zeros(2)
            for window, share in zip(windows, shares, strict=True):
                scores, logits = self._integrated(window, output, points, row)
                tokens += zip(window.sequence_ids, window.offsets, share * scores, strict=False)
                ends += share * logits
            words = [
                _words(text, [t[1:] for t in tokens if t[0] == n]) for n, text in enumerate(texts)
            ]
            found = Attribution(words, float(ends[1]), float(ends[0]))
            points *= 2
            if found.error <= TOLERANCE or points > most_points:
                return found

    def _integrated(
        self, window: Any, output: int, points: int, row: int
    ) -> tuple[Float[np.ndarray, " length"], Float[np.ndarray, "2"]]:
        """Return each token's score by Gauss-Legendre quadrature, and the logits at both ends."""
        tokenizer = self.spec.tokenizer
        network = self.model.encoder.config
        blanks = tokenizer.mask_id, tokenizer.padding_id, tokenizer.unknown_id, tokenizer.end_id, 0
        blank = next(i for i in blanks if i is not None and i < network.vocab_size)
        each = zip(window.ids, window.sequence_ids, strict=True)
        columns = {
            "ids": window.ids,
            "baseline": [index if text is None else blank for index, text in each],
            "segments": [1] * len(window),
            "types": window.type_ids if self.spec.has_token_types else [0] * len(window),
        }
        length = power_of_two(max(len(window), row, 16))
        rows = row_devices(self.mesh) * int(np.clip(TOKENS_AT_ONCE // length, 1, FEWEST_POINTS))
        batch = {
            name: np.tile(np.pad(np.array(column, np.int32), (0, length - len(window))), (rows, 1))
            for name, column in columns.items()
        }
        # The two ends have no weight, and take the places of two of the points.
        nodes, weights = np.polynomial.legendre.leggauss(points - 2)
        along = np.pad([0, 1, *(nodes + 1) / 2], (0, -points % rows)).astype(np.float32)
        batch["output"] = np.full(rows, output, np.int32)
        work = ((None, batch | {"along": some}) for some in along.reshape(-1, rows))
        found = [pair for _, pair in results(self.model, self.mesh, _slopes, work)]
        slopes, logits = (np.concatenate(parts) for parts in zip(*found, strict=True))
        return weights / 2 @ slopes[2:points], logits[:2]


def _slopes(
    model: Any, batch: dict[str, Array]
) -> tuple[Float[Array, "rows length"], Float[Array, " rows"]]:
    """Return (x - x') . the gradient for each token, and the logit, at each row's point."""
    ids, segments, types = batch["ids"], batch["segments"], batch["types"]
    positions = ops.segment_positions(segments)
    start, end = (
        model.encoder.embeddings(some, positions, types) for some in (batch["baseline"], ids)
    )

    def logits_at(x: Array) -> Array:
        outputs = edit(model, "residual_in", lambda _: x, layer=0)(ids, segments, types)
        return jnp.take_along_axis(outputs, batch["output"][:, None], 1)[:, 0]

    logits, backward = jax.vjp(logits_at, start + batch["along"][:, None, None] * (end - start))
    (gradient,) = backward(jnp.ones_like(logits))
    return (gradient * (end - start)).sum(-1), logits


def _words(text: str, tokens: Sequence[tuple[tuple[int, int], float]]) -> list[Word]:
    """Add up the scores of each word's tokens. A token of spaces goes with the next word."""
    words: list[Word] = []
    waiting = 0.0
    for (start, end), score in tokens:
        piece = text[start:end]
        start, end = start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip())
        # A normaliser may drop an accent, which then has no token.
        while start < end < len(text) and unicodedata.category(text[end])[0] == "M":
            end += 1
        if start >= end:
            waiting += score
            continue
        last = words[-1]["end"] if words else -1
        if not (start < last or (start == last and _is_within_a_word(text, start))):
            words.append({"text": "", "start": start, "end": end, "score": 0.0})
        word = words[-1]
        word["end"] = max(end, word["end"])
        word["text"] = text[word["start"] : word["end"]]
        word["score"] = float(word["score"] + score + waiting)
        waiting = 0.0
    if words:
        words[-1]["score"] += float(waiting)
    return words


def _is_within_a_word(text: str, at: int) -> bool:
    def is_letter(character: str) -> bool:
        is_unspaced = re.match(f"[{UNSPACED}]", character)
        return unicodedata.category(character)[0] in "LMN" and not is_unspaced

    around = text[max(0, at - 2) : at + 2]
    is_contraction = re.search(r"\w['\u2019]\w", around) and {text[at - 1], text[at]} & {*"'\u2019"}
    return bool(is_contraction) or all(map(is_letter, text[at - 1 : at + 1]))


def _shaded(text: str, words: Sequence[Word], strongest: float) -> Iterator[tuple[str, float]]:
    """Yield a text in pieces, each with its score as a share of the strongest, from -1 to 1."""
    at = 0
    for word in words:
        yield text[at : word["start"]], 0.0
        yield word["text"], word["score"] / (strongest or 1)
        at = word["end"]
    yield text[at:], 0.0


def pieces_of(texts: Sequence[str], explanation: dict[str, Any]) -> list[list[tuple[str, float]]]:
    """Cut each text into the pieces that are to be coloured."""
    each = [explanation[field] for field in WORD_FIELDS if field in explanation]
    strongest = max((abs(word["score"]) for words in each for word in words), default=0)
    return [list(_shaded(text, words, strongest)) for text, words in zip(texts, each, strict=True)]


def as_fields(found: Attribution) -> dict[str, Any]:
    logits = {"logit": found.logit, "baseline_logit": found.baseline_logit}
    return dict(zip(WORD_FIELDS, found.words, strict=False)) | logits
