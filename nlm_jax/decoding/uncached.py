"""Decoding without a KV cache, for a user's layer that mixes tokens outside of attention.

The cache holds only keys and values, so a step would show such a layer one token alone.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.models import Decoder, EncoderDecoder
from nlm_jax.parameters import join_parameters, split_parameters

LENGTH, PROMPT, PADDING = 12, 6, 2  # tokens of the trial
TOLERANCE = 1e-3  # as a share of the logits' deviation


class Texts(NamedTuple):
    """The tokens so far, padded on the right as in training."""

    ids: Int[Array, "rows room"]
    lengths: Int[Array, " rows"]


class Uncached(nnx.Module):
    """A generator whose every step reads the whole text again."""

    def __init__(self, model: Decoder | EncoderDecoder) -> None:
        self.model, self.config = model, model.config

    def start(
        self, ids: Int[Array, "rows length"], segments: Int[Array, "rows length"], room: int
    ) -> tuple[Int[Array, " rows"], Texts, Any]:
        lengths = (segments != 0).sum(1)
        moved, flags = (jax.vmap(jnp.roll)(x, lengths) for x in (ids, segments))
        if isinstance(self.model, Decoder):
            return (
                ids[:, -1],
                Texts(jnp.pad(moved, ((0, 0), (0, room))), jnp.maximum(lengths - 1, 0)),
                None,
            )
        empty = Texts(jnp.zeros((len(ids), room), ids.dtype), jnp.zeros_like(lengths))
        return jnp.full(len(ids), self.config.start_id, jnp.int32), empty, (moved, flags)

    def step(
        self, tokens: Int[Array, " rows"], texts: Texts, source: Any
    ) -> tuple[Float[Array, "rows vocabulary"], Texts]:
        rows, model = jnp.arange(len(tokens)), self.model
        ids = texts.ids.at[rows, texts.lengths].set(tokens)
        segments = (jnp.arange(ids.shape[1]) <= texts.lengths[:, None]).astype(jnp.int32)
        ids = ids * segments
        if isinstance(model, Decoder):
            x = model.vectors(ids, segments)
        else:
            source_ids, flags = (x.repeat(len(ids) // len(x), axis=0) for x in source)
            x = model.vectors(source_ids, ids, flags, segments)
        return model.logits(x[rows, texts.lengths], model.embeddings), Texts(ids, texts.lengths + 1)


def for_decoding(model: Any) -> Any:
    """Return a generator that computes what the model was trained to."""
    config = model.config
    return Uncached(model) if config.replacements and not _cache_agrees(_small(config)) else model


def check_causal(config: Any) -> None:
    """Refuse a generator with a layer of the user's that reads the future."""
    if config.replacements:
        _cache_agrees(_small(config))


def _small(config: TransformerConfig) -> TransformerConfig:
    """Return the shallowest decoder that has the user's layers, whatever a run has chosen."""
    plain: Any = {
        "precision": "float32",
        "matrix_dtype": "float32",
        "attention_kernel": "blockwise",
    }
    plain |= {"dropout": 0.0, "attention_dropout": 0.0, "rematerialize": False}
    plain |= {"packed": True, "most_texts": None, "max_positions": LENGTH + PADDING}
    return replace(config, layers=1, vocab_size=2 * LENGTH, causal=True, padding_id=None, **plain)


@lru_cache(maxsize=8)
def _cache_agrees(config: TransformerConfig) -> bool:
    whole, changed, cached = jax.device_get(jax.jit(_trial, static_argnums=0)(config))
    tolerance = TOLERANCE * whole.std()
    if np.abs(whole - changed)[:PROMPT].max() > tolerance:
        names = listing(kind.__name__ for kind in config.replacements.values())
        raise NlmError(
            f"With {names}, a token's logits depend on the tokens after it, so the model would "
            "read what it is to predict.\nMake the layer causal, as by padding only on the left."
        )
    return bool(np.abs(whole[PROMPT] - cached).max() <= tolerance)


def _trial(config: TransformerConfig) -> tuple[Array, Array, Array]:
    """Return a text's logits, those with another ending, and those of one step with the cache."""
    graph, parameters = split_parameters(Decoder(config, rngs=nnx.Rngs(0)))
    # A parameter that starts at zero would hide what its layer can come to read.
    noise = jax.random.normal(jax.random.key(0), (max(p.size for p in parameters.values()),))
    noisy = {name: p + 0.1 * noise[: p.size].reshape(p.shape) for name, p in parameters.items()}
    model, ids = join_parameters(graph, noisy), jnp.arange(LENGTH)
    whole, changed = model(jnp.stack([ids, ids.at[PROMPT:].add(LENGTH)]))
    prompt = jnp.pad(
        jnp.stack([ids[: PROMPT + 1], jnp.ones(PROMPT + 1, int)]), ((0, 0), (PADDING, 0))
    )
    cached, _ = model.step(*model.start(prompt[:1], prompt[1:], room=1))
    return whole, changed, cached[0]
