"""From a corpus of text, conversations or token ids to the tokens that a language model reads."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nlm_jax.config.architecture import IGNORED
from nlm_jax.data.batching.token_cache import Run, TokenFile, cached_tokens
from nlm_jax.data.layouts.conversations import Message, parsed
from nlm_jax.data.layouts.corpus import Corpus, Passage
from nlm_jax.data.layouts.token_ids import COLUMN, TokenArrays
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.scripts import PART, parts

PARTS_AT_ONCE = 128


def tokenised(
    corpus: Corpus | TokenArrays, span: range, spec: ModelSpec, loss_on: str
) -> list[TokenFile]:
    """Tokenise a span of a corpus, or find its tokens in the cache."""
    if corpus.has_ids and corpus.largest_id >= (size := spec.network.vocab_size):
        raise NlmError(
            f"{corpus.source} has the id {corpus.largest_id:,}, but {spec.name} has {size:,} "
            "tokens.\nGive the model whose tokenizer made these ids, or that as tokenizer.name."
        )
    if isinstance(corpus, TokenArrays):
        return corpus.within(span)
    if corpus.has_ids:
        return [_of_ids(corpus, span)]
    if corpus.has_completions and not spec.tokenizer.has_chat_template:
        return [spec.checked_file(_of_completions(corpus, span, spec, loss_on))]
    if corpus.has_chats:
        return [spec.checked_file(_of_chats(corpus, span, spec.tokenizer, loss_on))]
    tokenizer = spec.tokenizer
    before, after = tokenizer.frame
    after = (after or spec.end_ids[:1]) if corpus.has_records else []
    key = "lm", corpus.fingerprint, False, span, tokenizer.fingerprint(), before, after
    runs = _runs(corpus.passages(span), tokenizer, before, after)
    return [spec.checked_file(cached_tokens(key, runs, tokenizer.vocab_size))]


def _of_ids(corpus: Corpus, span: range) -> TokenFile:
    def records() -> Iterator[dict[str, list[int]]]:
        return (json.loads(passage.text) for passage in corpus.passages(span))

    key = "ids", corpus.fingerprint, span
    tokens = cached_tokens(key, ((r[COLUMN], True) for r in records()), corpus.largest_id + 1)
    if not corpus.has_labels:
        return tokens
    flags = (([i != IGNORED for i in r.get("labels", r[COLUMN])], True) for r in records())
    return replace(tokens, scored=cached_tokens((*key, "scored"), flags, 2))


def _of_chats(corpus: Corpus, span: range, tokenizer: Tokenizer, loss_on: str) -> TokenFile:
    """Lay out each conversation by the template, which has its own special tokens for a frame."""

    def chats() -> Iterator[tuple[list[Message], dict[str, Any]]]:
        return (parsed(passage.text) for passage in corpus.passages(span))

    def runs() -> Iterator[Run]:
        texts = (tokenizer.chat(messages, reply=False, **more) for messages, more in chats())
        while some := list(itertools.islice(texts, PARTS_AT_ONCE)):
            yield from ((ids, True) for ids in tokenizer.encode_bare(some))

    key = "chats", corpus.fingerprint, span, tokenizer.fingerprint()
    tokens = cached_tokens(key, runs(), tokenizer.vocab_size)
    if loss_on == "all" and not corpus.has_labels:
        return tokens
    flags = ((tokenizer.loss_mask(m, loss_on, **more).tolist(), True) for m, more in chats())
    return replace(tokens, scored=cached_tokens((*key, loss_on), flags, 2))


def _of_completions(corpus: Corpus, span: range, spec: ModelSpec, loss_on: str) -> TokenFile:
    """Join each prompt to its completion as they are written, and end the text there."""
    tokenizer = spec.tokenizer
    before, after = tokenizer.frame
    after = after or spec.end_ids[:1]

    def joined() -> Iterator[tuple[list[int], bytes]]:
        for passage in corpus.passages(span):
            messages, more = parsed(passage.text)
            if more or [message["role"] for message in messages] != ["user", "assistant"]:
                raise NlmError(
                    f"{corpus.source} has messages or tools, but {spec.name} has no chat template."
                    "\nGive each prompt and completion as one text, or use a chat model."
                )
            prompt, text = messages[0]["content"], "".join(m["content"] for m in messages)
            ids, of_reply = tokenizer.encode_marking(text, [range(len(prompt), len(text))])
            of_reply = np.concatenate([[False] * len(before), of_reply, [True] * len(after)])
            is_learned = messages[1].get("weight") != 0
            yield before + ids + after, np.where(of_reply, is_learned, loss_on == "all").tobytes()

    flags: list[bytes] = []

    def runs() -> Iterator[Run]:
        for ids, scored in joined():
            flags.append(scored)
            yield ids, True

    key = "completions", corpus.fingerprint, span, tokenizer.fingerprint(), before, after
    tokens = cached_tokens(key, runs(), tokenizer.vocab_size)
    # Tokens that come from the cache have left no flags, and may have had another `loss_on`.
    marks = ((list(scored), True) for scored in flags or (scored for _, scored in joined()))
    return replace(tokens, scored=cached_tokens((*key, loss_on), marks, 2))


def _runs(
    passages: Iterable[Passage], tokenizer: Tokenizer, before: list[int], after: list[int]
) -> Iterator[Run]:
    # Some tokenizers mark the start of a text. A stand-in takes that mark for a later part.
    (stand_in,) = tokenizer.encode_bare(["a"])
    pieces = _in_parts(passages)
    while some := list(itertools.islice(pieces, PARTS_AT_ONCE)):
        texts = [text if first else "a" + text for text, first, _ in some]
        for (text, first, last), ids in zip(some, tokenizer.encode_bare(texts), strict=True):
            if first:
                ids = before + ids
            elif ids[: len(stand_in)] == stand_in:
                ids = ids[len(stand_in) :]
            else:
                (ids,) = tokenizer.encode_bare([text])
            yield (ids + after if last else ids), first


def _in_parts(passages: Iterable[Passage]) -> Iterator[tuple[str, bool, bool]]:
    """Yield each part, whether it begins a document, and whether it ends a passage."""
    for text, first in passages:
        cut = list(parts(text, PART))
        for number, part in enumerate(cut, start=1):
            yield part, first and number == 1, number == len(cut)
