"""Language modelling: documents cut into windows, and perplexity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nlm_jax import console
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.evaluation.metrics import perplexity
from nlm_jax.training.interface import Batch

METRICS = ("perplexity", "loss")


class Cut(NamedTuple):
    """The windows of one file."""

    file: TokenFile
    starts: Lengths
    sizes: Lengths


def cut(file: TokenFile, length: int) -> Cut:
    """Cut each document into windows, in which every token but its first is predicted once."""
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
    _, starts, sizes = cut(file, length)
    if file.scored is None or not file.size:
        return Cut(file, starts, sizes)
    silent = np.add.reduceat(file.scored.ids, file.starts, dtype=int) == 0
    console.warn_of(silent.sum(), f"conversation(s) in {source} have no reply to learn.")
    # A document's first token is never predicted, and may have a flag all the same.
    edges = np.stack([starts + 1, starts + 1 + sizes], axis=1).ravel()
    kept = np.add.reduceat(file.scored.ids, edges[edges < file.size], dtype=int)[::2] > 0
    if leaves_out:
        kept &= ~too_long[file.starts.searchsorted(starts, "right") - 1]
    return Cut(file, starts[kept], sizes[kept])


class Windows:
    """The windows of several files, numbered from the first file to the last."""

    def __init__(self, cuts: Sequence[Cut]) -> None:
        self.cuts = cuts
        self.sizes = np.concatenate([np.empty(0, np.int32), *(each.sizes for each in cuts)])
        self._ends = np.cumsum([len(each.sizes) for each in cuts])
        self._has_unscored = any(each.file.scored for each in cuts)

    def read(self, window: int) -> tuple[Int[np.ndarray, " size+1"], Int[np.ndarray, " size+1"]]:
        """Return a window's tokens with the one after them, and 1 for each that has a loss."""
        number = int(self._ends.searchsorted(window, "right"))
        file, starts, sizes = self.cuts[number]
        at = window - self._ends[number]  # from the file's end
        span = slice(starts[at], starts[at] + sizes[at] + 1)
        ids = file.ids[span].astype(np.int32)
        return ids, file.scored.ids[span].copy() if file.scored else np.ones_like(ids)

    def fill(self, placement: Placement, length: int) -> Batch:
        ids, segments, targets = np.zeros((3, len(placement), length), np.int32)
        weights = np.zeros(ids.shape, np.float32)
        for row, windows in enumerate(placement.tolist()):
            used = 0
            for slot, window in enumerate(windows):
                if window != EMPTY:
                    tokens, scored = self.read(window)
                    span = row, slice(used, used + len(tokens) - 1)
                    ids[span] = tokens[:-1]
                    segments[span] = slot + 1
                    targets[span] = tokens[1:]
                    weights[span] = scored[1:]
                    used += len(tokens) - 1
        inputs = {"ids": ids, "segments": segments}
        return {"inputs": inputs, "targets": targets, "weights": weights}

    def counts(self, vocab_size: int) -> Float[np.ndarray, " vocabulary"]:
        """Count each token in the files."""
        return sum((each.file.counts(vocab_size) for each in self.cuts), np.zeros(vocab_size))

    def targets(self, vocab_size: int) -> Float[np.ndarray, " vocabulary"]:
        """Count how often each token has a loss. Unlike `counts`, this may read every window."""
        if not self._has_unscored:
            return self.counts(vocab_size)
        windows = map(self.read, range(len(self.sizes)))
        scored = [np.empty(0, int), *(ids[1:][flags[1:] > 0] for ids, flags in windows)]
        return np.bincount(np.concatenate(scored), minlength=vocab_size)

    def scored_tokens(self) -> int:
        """Count the tokens that have a loss."""
        return int((self.targets(0) if self._has_unscored else self.sizes).sum())


def joined(sources: Sequence[Windows]) -> Windows:
    """Join the windows of several sources, and renumber them."""
    return Windows([each for windows in sources for each in windows.cuts])


def windows_of(
    corpus: Any, files: Sequence[TokenFile], length: int, only_whole: bool = False
) -> Windows:
    """Cut a corpus's files into windows. With `only_whole`, leave out each longer conversation."""
    if corpus.has_chats:
        return Windows([conversations(file, length, corpus.source, only_whole) for file in files])
    return Windows([cut(file, length) for file in files])


def length_for(parts: Sequence[tuple[Any, Sequence[TokenFile]]], usual: int, most: int) -> int:
    """Return the usual length of a window, or as much more as keeps each conversation whole."""
    lengths = (file.lengths for corpus, files in parts if corpus.has_chats for file in files)
    return max([usual, *(int(each[each <= most + 1].max(initial=0)) - 1 for each in lengths)])


def nothing_in(corpus: Any, purpose: str) -> str:
    """Say why a corpus gives no token a loss, and what to do."""
    if corpus.has_chats:
        return (
            f"{corpus.source} has no reply of the assistant to {purpose}.\n"
            "Give the replies that role, or set train.loss_on=all."
        )
    return f"{corpus.source} has no two tokens in a row to {purpose}.\nGive more text."


def metrics(loss: float) -> dict[str, float]:
    return {"perplexity": perplexity(loss), "loss": loss}


def unigram_loss(counts: Float[np.ndarray, " vocabulary"], held_out: Windows) -> float:
    """Return the loss of guessing by each token's count in training, with one added."""
    wanted = held_out.targets(len(counts))
    return float(-(wanted @ np.log((counts + 1) / (counts + 1).sum())) / wanted.sum())
