"""`nlm tokenizer`: training a tokenizer on files, and seeing how one splits a text."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.arguments import checked_texts
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.data.layouts.corpus import read_corpus
from nlm_jax.errors import NlmError
from nlm_jax.files import atomically, to_json
from nlm_jax.tokenizers import Tokenizer, train_tokenizer
from nlm_jax.tokenizers.bpe import Merge

TRACE = "merges.jsonl"


def train_on_files(
    kind: str,
    sources: Sequence[str],
    vocab_size: int,
    out: Path,
    cross_spaces: bool,
    settings: Mapping[str, Any],
) -> tuple[Tokenizer, list[dict[str, Any]]]:
    """Train and save a tokenizer. Return it and, for the lecture's BPE, each of its merges."""
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise NlmError(f"{out} exists already.\nGive --out a new or empty folder.")
    config = apply(RunConfig(task=""), settings).data
    merges = list[Merge]()

    def texts() -> Iterator[str]:
        columns: list[tuple[str, ...]] = [(column,) for column in config.text] or [()]
        for source, column in itertools.product(sources, columns):
            corpus = read_corpus(source, dataclasses.replace(config, text=column))
            console.say(corpus.describe())
            yield from (passage.text for passage in corpus.passages())

    trace = merges.append if kind == "bpe" else None
    tokenizer = train_tokenizer(kind, texts(), vocab_size, cross_spaces=cross_spaces, trace=trace)
    steps = [{"pair": [m.left, m.right], "token": m.token, "count": m.times} for m in merges]
    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomically(out) as draft:
        tokenizer.save(draft)
        if trace:
            (draft / TRACE).write_text("".join(to_json(s) + "\n" for s in steps), encoding="utf-8")
    return tokenizer, steps


def split_texts(name: str, texts: Sequence[str]) -> list[dict[str, Any]]:
    """Return the `tokens` and `ids` that a model is given for each text."""
    # Opening a model imports JAX, which takes longer than training a small tokenizer does.
    from nlm_jax.hub.opening import find_tokenizer

    tokenizer = Tokenizer.load(find_tokenizer(name))
    encoded = map(tokenizer.encode, checked_texts(texts))
    return [{"tokens": tokenizer.tokens(ids), "ids": ids} for ids in encoded]
