"""Language modelling: documents cut into windows, and perplexity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement, lay_out
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.evaluation.metrics import perplexity
from nlm_jax.models.cost import training_flops

METRICS = ("perplexity", "loss")


class Cut(NamedTuple):
    """The windows of one file."""

    file: TokenFile
    starts: Lengths
    sizes: Lengths


def cut(file: TokenFile, length: int) -> Cut:
    """Each token but a document's first is predicted once, from those before it in its window."""
    predicted = np.maximum(file.lengths - 1, 0)
    counts = -(-predicted // length)
    first = np.cumsum(counts) - counts  # the number of each document's first window
    starts = np.repeat(file.starts - first * length, counts)
    starts += np.arange(0, counts.sum() * length, length)
    sizes = np.full(counts.sum(), length, np.int32)
    sizes[(first + counts - 1)[counts > 0]] = (predicted[counts > 0] - 1) % length + 1
    return Cut(file, starts, sizes)


def conversations(file: TokenFile, length: int, source: str, only_whole: bool) -> Cut:
    """Cut conversations into windows, and keep those that have a token to score."""
    too_long = file.lengths > length + 1
    leaves_out = only_whole and file.scored is not None
    if too_long.any():
        fate = "left out" if leaves_out else "cut into windows that lack the start"
        console.warn(
            f"{too_long.sum():,} of {len(too_long):,} conversation(s) in {source} are over "
            f"{length:,} tokens, and are {fate}. data.max_length={file.lengths.max() - 1} keeps "
            "them all whole, if the model has so many positions."
        )
    _, starts, sizes = windows = cut(file, length)
    if file.scored is None or not file.size:
        return windows
    silent = np.add.reduceat(file.scored.ids, file.starts, dtype=int) == 0
    console.warn_of(silent.sum(), f"conversation(s) in {source} have no reply to learn.")
    # A document's first token is never predicted, and may have a flag all the same.
    edges = np.stack([starts + 1, starts + 1 + sizes], axis=1).ravel()
    kept = np.add.reduceat(file.scored.ids, edges[edges < file.size], dtype=int)[::2] > 0
    if leaves_out:
        kept &= ~too_long[file.starts.searchsorted(starts, "right") - 1]
    return Cut(file, starts[kept], sizes[kept])


class Windows:
    """Those of several files, numbered on."""

    def __init__(self, cuts: Sequence[Cut]) -> None:
        self.cuts, self._ends = cuts, np.cumsum([len(each.sizes) for each in cuts])
        self.sizes = np.concatenate([np.empty(0, np.int32), *(each.sizes for each in cuts)])
        self._has_unscored = any(each.file.scored for each in cuts)

    @property
    def mean_tokens(self) -> float:
        return float(self.sizes.mean())

    def read(self, window: int) -> tuple[Int[np.ndarray, " size+1"], Int[np.ndarray, " size+1"]]:
        """Its tokens with the one after them, and 1 for each of those that has a loss."""
        number = int(self._ends.searchsorted(window, "right"))
        file, starts, sizes = self.cuts[number]
        at = window - self._ends[number]  # from the file's end
        span = slice(starts[at], starts[at] + sizes[at] + 1)
        ids = file.ids[span].astype(np.int32)
        return ids, file.scored.ids[span].copy() if file.scored else np.ones_like(ids)

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        used = placement[placement != EMPTY]
        pieces = [(np.empty(0, int),) * 2, *map(self.read, used)]
        tokens, flags = map(np.concatenate, zip(*pieces, strict=True))
        local = np.full_like(placement, EMPTY)
        local[placement != EMPTY], sizes = range(len(used)), self.sizes[used]
        where = (sizes + 1).cumsum() - (sizes + 1), sizes, local, length
        ids, segments = lay_out(tokens, *where)
        batch = {
            "inputs": {"ids": ids, "segments": segments},
            "targets": lay_out(tokens[1:], *where)[0],
        }
        return batch | ({"scored": lay_out(flags[1:], *where)[0]} if self._has_unscored else {})

    def flops(self, config: NetworkConfig, length: int | None = None) -> float:
        return training_flops(config, length or self.mean_tokens)

    def counts(self, vocab_size: int) -> Float[np.ndarray, " vocabulary"]:
        return sum((each.file.counts(vocab_size) for each in self.cuts), np.zeros(vocab_size))

    def targets(self, vocab_size: int) -> Float[np.ndarray, " vocabulary"]:
        """How often each token has a loss. Unlike `counts`, this may read every window."""
        if not self._has_unscored:
            return self.counts(vocab_size)
        windows = map(self.read, range(len(self.sizes)))
        scored = [np.empty(0, int), *(ids[1:][flags[1:] > 0] for ids, flags in windows)]
        return np.bincount(np.concatenate(scored), minlength=vocab_size)

    def scored_tokens(self, vocab_size: int) -> int:
        return int((self.targets(vocab_size) if self._has_unscored else self.sizes).sum())


def windows_of(
    corpus: Any, files: Sequence[TokenFile], length: int, only_whole: bool = False
) -> Windows:
    """A run of format 2 has an order of `only_whole` conversations."""
    if corpus.has_chats:
        return Windows([conversations(file, length, corpus.source, only_whole) for file in files])
    return Windows([cut(file, length) for file in files])


def length_for(parts: Sequence[tuple[Any, Sequence[TokenFile]]], usual: int, most: int) -> int:
    """The usual length of a window, or as much more as keeps each conversation whole."""
    lengths = (file.lengths for corpus, files in parts if corpus.has_chats for file in files)
    return max([usual, *(int(each[each <= most + 1].max(initial=0)) - 1 for each in lengths)])


def nothing_in(corpus: Any, purpose: str) -> str:
    if corpus.has_chats:
        return (
            f"{corpus.source} has no reply of the assistant to {purpose}.\n"
            "Give the replies that role, or set train.loss_on=all."
        )
    return f"{corpus.source} has no two tokens in a row to {purpose}.\nGive more text."


def metrics(loss: float) -> dict[str, float]:
    return {"perplexity": perplexity(loss), "loss": loss}


def unigram_loss(counts: Float[np.ndarray, " vocabulary"], held_out: Windows) -> float:
    """Of a model that ignores the context: each token's frequency in training, with one added."""
    wanted = held_out.targets(len(counts))
    return float(-(wanted @ np.log((counts + 1) / (counts + 1).sum())) / wanted.sum())
