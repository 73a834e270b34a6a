"""The numbers of one attention layer on one text: made up to be checked by hand, or a model's."""

import itertools
import string
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from nlm_jax import ops
from nlm_jax.api.model import Model
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.figures.lectures.subjects import (
    drawn,
    index_of,
    name_of,
    opened,
    own_attention,
    place_of,
    words_of,
)
from nlm_jax.report.viewer import AttentionMap

WIDTH, KEY_WIDTH, VALUE_WIDTH = 4, 4, 3  # The root of the keys' width is then a whole number.
SEED = 390  # With it, the example's heads differ, and their weights are far from even.
BY_HAND = "The embeddings and matrices are small whole numbers, drawn at random from a fixed seed."


class Heads(NamedTuple):
    tokens: list[str]
    word: int  # the index of the token whose output is followed
    about: str
    q: Float[np.ndarray, "heads length key_width"]
    k: Float[np.ndarray, "heads length key_width"]
    v: Float[np.ndarray, "heads length value_width"]
    scores: Float[np.ndarray, "heads length length"]
    weights: Float[np.ndarray, "heads length length"]
    output: Float[np.ndarray, "length width"]
    visible: Bool[np.ndarray, "length length"] | None = None  # if there is a mask


def embeddings(words: list[str]) -> Float[np.ndarray, "length width"]:
    """Make vectors of 0, 1 and 2, which differ between words and are never all zeros."""
    vectors: dict[str, list[float]] = {}
    for word in dict.fromkeys(words):
        draws = (drawn(word + "'" * attempt, WIDTH) for attempt in itertools.count())
        rounded = ((own * 1.2 + 0.8).round().clip(0, 2).tolist() for own in draws)
        vectors[word] = next(own for own in rounded if any(own) and own not in vectors.values())
    return np.array([vectors[word] for word in words])


def kernels(head: int) -> dict[str, Float[np.ndarray, "width head_width"]]:
    """Make a head's three matrices, of -1, 0 and 1."""
    widths = {"Q": KEY_WIDTH, "K": KEY_WIDTH, "V": VALUE_WIDTH}
    return {
        name: (1.4 * drawn(f"{name}{head + SEED}", WIDTH, own)).round()
        for name, own in widths.items()
    }


def by_hand(text: str, word: str | None = None, heads: int = 1) -> Heads:
    words = words_of(text)
    x = jnp.array(embeddings(words))
    q, k, v = (
        jnp.stack([ops.linear(x, jnp.array(kernels(head)[name])) for head in range(heads)])
        for name in "QKV"
    )
    weights = ops.attention_weights(scores := ops.scaled_dot_scores(q, k))
    output = ops.linear(ops.join_heads(weights @ v), jnp.array(output_kernel(heads)))
    bare = [_bare(own).casefold() for own in words]
    if word is not None and word not in words and word.casefold() not in bare:
        raise NlmError(f"{excerpt(text)} has no word {word!r}.\nName one with --set word=WORD.")
    wanted = word or ("it" if "it" in bare else words[-1])
    at = words.index(wanted) if wanted in words else bare.index(wanted.casefold())
    return Heads(words, at, BY_HAND, *map(np.asarray, (q, k, v, scores, weights, output)))


def output_kernel(heads: int) -> Float[np.ndarray, "joined width"]:
    return drawn("O", heads * VALUE_WIDTH, WIDTH).round()


def heads_of(text: str, word: str | None, model: Any, layer: int, heads: int) -> Heads:
    """Return a model's self-attention, which in a translator is the encoder's, or a made-up one."""
    if model is None:
        if layer != 1:
            raise NlmError("The worked example has one layer.\nGive --model too, to pick another.")
        return by_hand(text, word, heads)
    loaded = opened(model)
    sites = "queries", "keys", "values", "attention_scores", "attention_weights", "attention_output"
    attention, found = captured(loaded, text, layer, *sites)
    q, k, v, scores, weights, output = found
    # Several heads of queries may share their keys and values.
    q, k, v = (own.swapaxes(0, 1).repeat(len(weights) // own.shape[1], axis=0) for own in (q, k, v))
    if not getattr(loaded._spec.network, "scale_scores", True):
        q = q / np.sqrt(q.shape[-1])  # T5's are captured times √d, since it does not divide.
    about = f"The numbers are those of {name_of(model)}, in layer {layer}."
    tokens = attention.key_tokens
    at = followed(loaded, text, word)
    visible = None if attention.visible is None else attention.visible[layer - 1, 0]
    return Heads(tokens, at, about, q, k, v, scores, weights, output, visible)


def captured(
    model: Model, text: str, layer: int, *sites: str
) -> tuple[AttentionMap, list[np.ndarray]]:
    """Return the text's self-attention, with its tokens, and their activations in one layer."""
    attention = own_attention(model, text)
    is_translator = model._spec.config.family == "encoder-decoder"
    names = [f"encoder.{site}" if is_translator else site for site in sites]
    found = model.activations(text, *names)
    at = index_of("layer", layer, len(found[names[0]]))
    return attention, [found[name][at, 0] for name in names]


def followed(model: Model, text: str, word: str | None) -> int:
    """Find the word to follow: by default "it", or else the last, which sees all in any model."""
    words = [*map(_bare, text.split())]
    return place_of(model, text, word or ("it" if "it" in map(str.lower, words) else words[-1]))


def _bare(word: str) -> str:
    return word.strip(string.punctuation + "¿¡") or word
