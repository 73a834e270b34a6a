"""Language modelling: documents cut into windows, and perplexity."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.data.corpus import Corpus, Passage
from nlm_jax.data.packing import Placement, lay_out
from nlm_jax.data.token_cache import Run, TokenFile, cached_tokens
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.models.cost import training_flops
from nlm_jax.tasks.base.metrics import perplexity
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.parts import PART, parts

METRICS = ("perplexity", "loss")
PARTS_AT_ONCE = 128


class Windows:
    """Each token but a document's first is predicted once, from those before it in its window."""

    def __init__(self, tokens: TokenFile, length: int) -> None:
        self.tokens = tokens
        predicted = np.maximum(tokens.lengths - 1, 0)
        counts = -(-predicted // length)
        first = np.cumsum(counts) - counts  # the number of each document's first window
        self.starts = np.repeat(tokens.starts - first * length, counts)
        self.starts += np.arange(0, counts.sum() * length, length)
        self.sizes = np.full(counts.sum(), length, np.int32)
        self.sizes[(first + counts - 1)[counts > 0]] = (predicted[counts > 0] - 1) % length + 1

    @property
    def mean_tokens(self) -> float:
        return float(self.sizes.mean())

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        stored = self.tokens.ids
        ids, segments = lay_out(stored, self.starts, self.sizes, placement, length)
        targets, _ = lay_out(stored[1:], self.starts, self.sizes, placement, length)
        return {"inputs": {"ids": ids, "segments": segments}, "targets": targets}

    def flops(self, config: NetworkConfig, length: int | None = None) -> float:
        return training_flops(config, length or self.mean_tokens)


def tokenised(corpus: Corpus, span: range, model: Blueprint) -> TokenFile:
    tokenizer = model.tokenizer
    before, after = tokenizer.frame
    after = (after or model.end_ids[:1]) if corpus.has_records else []
    passages: Iterable[Passage] = corpus.passages(span)
    if corpus.has_chats:
        before, after = [], []  # the template has its own special tokens
        passages = (Passage(tokenizer.chat(json.loads(p.text), reply=False)) for p in passages)
    key = "lm", corpus.fingerprint, corpus.has_chats, span, tokenizer.fingerprint(), before, after
    runs = _runs(passages, tokenizer, before, after)
    return model.checked_file(cached_tokens(key, runs, tokenizer.vocab_size))


def warn_of_cut_conversations(corpus: Corpus, tokens: TokenFile, length: int) -> None:
    if corpus.has_chats and (cut := int((tokens.lengths > length + 1).sum())):
        console.warn(
            f"{cut:,} of {len(tokens.lengths):,} conversation(s) are cut into windows of {length} "
            f"tokens, whose later ones lack the start. data.max_length={tokens.lengths.max() - 1} "
            "keeps them all whole, if the model has so many positions."
        )


def _runs(
    passages: Iterable[Passage], tokenizer: Tokenizer, before: list[int], after: list[int]
) -> Iterator[Run]:
    # Some tokenizers mark the start of a text. A stand-in takes that mark for a later part.
    stand_in, pieces = tokenizer.encode_bare(["a"])[0], _in_parts(passages)
    while some := list(itertools.islice(pieces, PARTS_AT_ONCE)):
        texts = [text if first else "a" + text for text, first, _ in some]
        for (text, first, last), ids in zip(some, tokenizer.encode_bare(texts), strict=True):
            if first:
                ids = before + ids
            elif ids[: len(stand_in)] == stand_in:
                ids = ids[len(stand_in) :]
            else:
                (ids,) = tokenizer.encode_bare([text])
            yield ids + after * last, first


def _in_parts(passages: Iterable[Passage]) -> Iterator[tuple[str, bool, bool]]:
    """Each part, whether it begins a document, and whether it ends a passage."""
    for text, first in passages:
        cut = list(parts(text, PART))
        for number, part in enumerate(cut, start=1):
            yield part, first and number == 1, number == len(cut)


def metrics(loss: float) -> dict[str, float]:
    return {"perplexity": perplexity(loss), "loss": loss}


def unigram_loss(train: TokenFile, held_out: TokenFile, vocab_size: int) -> float:
    """Of a model that ignores the context: each token's frequency in training, with one added."""
    counts, wanted = train.counts(vocab_size) + 1, held_out.counts(vocab_size)
    return float(-(wanted @ np.log(counts / counts.sum())) / wanted.sum())
