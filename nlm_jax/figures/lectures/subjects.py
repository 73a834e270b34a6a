"""What the figures are drawn from: models, their traces, and vectors for bare words."""

import functools
import zlib
from typing import Any

import numpy as np
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.api.model import Model, load
from nlm_jax.api.tracing import Trace
from nlm_jax.errors import NlmError

BERT = "google-bert/bert-base-uncased"
MOST_TOKENS, MOST_WORDS = 40, 9  # that stay readable, without numbers and with them
UNTRAINED = "The embeddings and weights are random, from a fixed seed."


def opened(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    return _bert() if model == BERT else load(model)


@functools.cache
def _bert() -> Model:
    """Any other name may be a folder that has been trained again since."""
    return load(BERT)


def name_of(model: Any) -> str:
    return model._folder.name if isinstance(model, Model) else str(model)


def traced(model: Model, text: str, pair: str | None = None) -> Trace:
    trace = model._trace(text, pair)
    if (count := max(len(trace.ids), len(trace.target))) > MOST_TOKENS:
        raise NlmError(
            f"The text has {count} tokens, and a figure has room for {MOST_TOKENS}.\n"
            "Shorten it, or use nlm attention."
        )
    return trace


def words_of(text: str) -> list[str]:
    if len(words := text.split()) > MOST_WORDS:
        raise NlmError(f"The text has {len(words)} words.\nThis figure has room for {MOST_WORDS}.")
    return list(map(console.visible, words))


def drawn(name: str, *shape: int) -> Float[np.ndarray, "*shape"]:
    """Random numbers that depend only on the name, with one decimal, to be checked by hand."""
    draws = np.random.default_rng(zlib.crc32(name.encode()))
    return draws.uniform(-1, 1, shape).round(1)


def embedded(words: list[str], width: int) -> Float[np.ndarray, "words width"]:
    return np.array([drawn(word, width) for word in words])
