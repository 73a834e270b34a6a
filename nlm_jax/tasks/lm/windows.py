"""Documents cut into windows, on which a decoder or ELMo is trained and scored."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nlm_jax import console
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.errors import NlmError
from nlm_jax.evaluation.metrics import BITS, perplexity
from nlm_jax.hub import ModelSpec
from nlm_jax.models.cost import training_flops
from nlm_jax.tasks.corpora import Corpora, MixedData, Mixture
from nlm_jax.tasks.next_token import cost, mean_loss, warn_of_unknowns, work_of
from nlm_jax.tasks.task import NOTHING_HELD_OUT, Defaults, EvalResults, LoadedModel, Metrics
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.training import are_numerals
from nlm_jax.training.interface import Batch


class Cut(NamedTuple):
    """The windows of one file."""

    file: TokenFile
    starts: Lengths
    sizes: Lengths


class SourceText(NamedTuple):
    """The span of a corpus that some tokens were made from, and what made them."""

    corpus: Any
    span: range
    tokenizer: Tokenizer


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
    """The windows of several files, numbered from the first file to the last.

    With the `text` that they were cut from, their scores include bits per byte.
    """

    def __init__(self, cuts: Sequence[Cut], text: SourceText | None = None) -> None:
        self.cuts, self._text = cuts, text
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

    @cached_property
    def scored_tokens(self) -> int:
        return int((self.targets(0) if self._has_unscored else self.sizes).sum())

    @cached_property
    def scored_bytes(self) -> int:
        """Count the bytes of UTF-8 that the scored tokens stand for, or 0 if that is not known."""
        if self._text is None or are_numerals(self._text.tokenizer):
            return 0
        corpus, span, tokenizer = self._text
        lengths = tokenizer.byte_lengths
        firsts = np.concatenate([file.ids[file.starts[file.lengths > 0]] for file, *_ in self.cuts])
        unscored = 0 if self._has_unscored else lengths[firsts[firsts < len(lengths)]].sum()
        if corpus.has_ids or corpus.has_chats:
            return int(self.targets(len(lengths))[: len(lengths)] @ lengths - unscored)
        # The text's own bytes are the same for every tokenizer, even one that cannot give it back.
        return int(corpus.bytes_in(span) - unscored)

    def metrics(self, model: LoadedModel) -> Metrics:
        return self._scores(mean_loss(model, self))

    def baseline(self, counts: Float[np.ndarray, " vocabulary"]) -> Metrics:
        """Score guessing by each token's count in training, with one added."""
        wanted = self.targets(len(counts))
        logs = np.log((counts + 1) / (counts + 1).sum())
        return self._scores(float(-(wanted @ logs) / wanted.sum()))

    def _scores(self, loss: float) -> Metrics:
        scores = {"perplexity": perplexity(loss), "loss": loss}
        if self.scored_bytes > 0:
            scores[BITS] = loss * self.scored_tokens / (math.log(2) * self.scored_bytes)
        return scores


def joined(sources: Sequence[Windows]) -> Windows:
    """Join the windows of several sources, and renumber them."""
    return Windows([each for windows in sources for each in windows.cuts])


def windows_of(
    text: SourceText, files: Sequence[TokenFile], length: int, only_whole: bool = False
) -> Windows:
    """Cut a text's files into windows. With `only_whole`, leave out each longer conversation."""
    if text.corpus.has_chats:
        source = text.corpus.source
        return Windows([conversations(file, length, source, only_whole) for file in files], text)
    return Windows([cut(file, length) for file in files], text)


def length_for(
    parts: Sequence[tuple[SourceText, Sequence[TokenFile]]], usual: int, most: int
) -> int:
    """Return the usual length of a window, or as much more as keeps each conversation whole."""
    lengths = (file.lengths for text, files in parts if text.corpus.has_chats for file in files)
    return max([usual, *(int(each[each <= most + 1].max(initial=0)) - 1 for each in lengths)])


def nothing_in(corpus: Any, purpose: str) -> str:
    """Say why a corpus gives no token a loss, and what to do."""
    if corpus.has_chats:
        return (
            f"{corpus.source} has no reply of the assistant to {purpose}.\n"
            "Give the replies that role, or set train.loss_on=all."
        )
    return f"{corpus.source} has no two tokens in a row to {purpose}.\nGive more text."


def window_data(
    corpora: Corpora, spec: ModelSpec, sources: list[Windows], held_out: list[Windows], length: int
) -> MixedData:
    """Mix the windows of the sources, and describe them. The last note is about evaluation."""
    for (corpus, _), windows in zip(corpora.trained_on, sources, strict=True):
        if not windows.sizes.size:
            raise NlmError(nothing_in(corpus, "learn from"))
    mixture = Mixture(corpora, spec, sources, held_out)
    train, unseen = joined(sources), joined(held_out).sizes
    warn_of_unknowns(spec, [each.file for each in train.cuts])

    def about(use: str, sizes: Lengths) -> str:
        return f"{use} on {sizes.sum():,} tokens, in {len(sizes):,} window(s) of up to {length}"

    has_bytes = any(windows.sizes.size and windows.scored_bytes for windows in held_out)
    evaluation = about("Evaluation", unseen) if unseen.size else NOTHING_HELD_OUT
    return MixedData(
        task=corpora.task,
        spec=spec,
        max_length=length,
        train=train,
        held_out=mixture if unseen.size else None,
        metric_names=("perplexity", "loss", BITS) if has_bytes else ("perplexity", "loss"),
        work=work_of(spec.network, mixture.mean_size),
        fingerprints=corpora.fingerprints,
        details=corpora.details | {"max_length": length},
        notes=[about("Training", train.sizes), *mixture.describe(), evaluation],
        step_flops=lambda network, shape: shape.rows * training_flops(network, shape.length),
        mixture=mixture,
    )


def window_defaults(data: MixedData, lr: float) -> Defaults:
    """Choose a batch of a usual number of tokens, and the length of the run."""
    tokens = 1024 if data.spec.is_trained else 2048
    windows = max(4, round(tokens / data.mixture.mean_size))
    settings = {
        "train.batch_size": min(windows, len(data.train.sizes)),
        "train.label_smoothing": 0.0,
        "train.patience": 0,
        "optim.beta2": 0.99,
        "optim.lr": lr,
    }
    if data.spec.is_trained:
        return Defaults(settings, fewest_steps=100, epochs=(1, 5))
    return Defaults(settings, fewest_steps=1000, epochs=(1, 100))


def window_results(model: LoadedModel, data: MixedData, examples: int) -> EvalResults:
    """Score the saved model on the held-out windows, beside a unigram model."""
    spent = cost(model.module, data.work, examples) | data.mixture.drawn(model.config, examples)
    size = max(data.spec.tokenizer.vocab_size, data.spec.network.vocab_size)
    return data.mixture.results(data.mixture.metrics(model), size, spent)
