"""Labelled examples in tokens, of which a subset is taken without tokenising again."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from nlm_jax.data.layouts.examples import Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.tasks.batches import Rows
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded, Located, Window, Windowed

Indices = Int[np.ndarray, " some"]
Outputs = Float[np.ndarray, "some outputs"]  # for each example, or for each token
CopyKey = tuple[bytes, ...]  # the tokens of each of an example's texts


class HeadRows(Rows, Protocol):
    """The rows of a task with a head. The examples need labels only for training and scoring."""

    examples: Sequence[Example]
    encoded: Encoded  # every sequence that the encoder reads
    owners: Int[np.ndarray, " items"]  # the example that each item is of
    truncated: Bool[np.ndarray, " examples"]

    @property
    def targets(self) -> np.ndarray:
        """What the outputs are compared with."""

    def subset(self, examples: Indices) -> Self:
        """Return the rows of these examples, in this order."""

    def copy_keys(self, tokenizer: Tokenizer, max_length: int) -> list[CopyKey]:
        """Return keys whose parts are equal for texts that the model cannot tell apart."""

    def outputs(self, module: Any, mesh: Mesh) -> Outputs:
        """Run the module on all the examples."""


def is_labelled(examples: Sequence[Example]) -> bool:
    return all(example.label is not None for example in examples)


def picked(values: Sequence[Any], indices: Indices) -> list[Any]:
    return [values[index] for index in indices.tolist()]


def parts_of(counts: Int[np.ndarray, " wholes"], wholes: Indices) -> Indices:
    """Return the indices of the parts of some wholes, where each whole has so many in a row."""
    firsts, some = (counts.cumsum() - counts)[wholes], counts[wholes]
    return np.arange(some.sum()) + np.repeat(firsts - (some.cumsum() - some), some)


def encoded_subset(encoded: Encoded, items: Indices) -> Encoded:
    tokens = parts_of(encoded.lengths, items)
    return Encoded(
        encoded.ids[tokens], encoded.types[tokens], encoded.lengths[items], encoded.truncated[items]
    )


def windowed_subset(windowed: Windowed, examples: Indices) -> Windowed:
    encoded = encoded_subset(windowed.encoded, parts_of(np.bincount(windowed.owners), examples))
    starts = iter(encoded.offsets.tolist())

    def moved(window: Window, start: int) -> Window:
        return Window(window.covered, window.at - window.start + start, start)

    windows = [
        [moved(window, next(starts)) for window in some]
        for some in picked(windowed.windows, examples)
    ]
    return Windowed(picked(windowed.located, examples), windows, encoded)


def uncut_keys(located: Sequence[Located]) -> list[CopyKey]:
    """Return the copy keys of texts or pairs that are read whole."""
    return [(ids[:first].tobytes(), ids[first:].tobytes()) for ids, _, first, *_ in located]


def cut_keys(
    texts: Sequence[Texts], encoded: Encoded, tokenizer: Tokenizer, max_length: int
) -> list[CopyKey]:
    """Return the copy keys of texts or pairs, with each text cut as it would be alone."""
    before, after = map(len, tokenizer.frame)

    def unframed(encoded: Encoded) -> list[Int[np.ndarray, " length"]]:
        each = np.split(encoded.ids, encoded.offsets[1:])
        return [ids[before : len(ids) - after] for ids in each]

    if len(texts[0]) == 1:
        return [(ids.tobytes(),) for ids in unframed(encoded)]
    separators = tokenizer.separators

    def halves(ids: Int[np.ndarray, " length"], is_cut: bool) -> CopyKey:
        if is_cut or not separators:
            return ()
        found = np.flatnonzero(ids == separators[0])
        if len(found) != separators.count(separators[0]):
            return ()
        return ids[: found[0]].tobytes(), ids[found[0] + len(separators) :].tobytes()

    keys = list(map(halves, unframed(encoded), encoded.truncated))
    # The tokens of these pairs do not show both texts, so each text is tokenised by itself.
    if unclear := [number for number, key in enumerate(keys) if not key]:
        alone = [(text,) for number in unclear for text in texts[number]]
        each = iter(unframed(tokenizer.encode_all(alone, max_length)))
        for number in unclear:
            keys[number] = next(each).tobytes(), next(each).tobytes()
    return keys
