"""Decoding without a KV cache, for a user's module, or a layer that mixes tokens outside attention.

The cache holds only keys and values, so a step would show such a layer one token alone.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.models import Decoder, EncoderDecoder, Generator, Seq2Seq
from nlm_jax.models.protocols import has_shortcut
from nlm_jax.parameters import join_parameters, split_parameters

# These count the tokens of the trial.
LENGTH = 12
PROMPT = 6
PADDING = 2
TOLERANCE = 1e-3  # as a share of the logits' deviation


class Texts(NamedTuple):
    """The tokens so far, padded on the right as in training."""

    ids: Int[Array, "rows room"]
    lengths: Int[Array, " rows"]


class Uncached(nnx.Module):
    """A module's `start` and `step`, where every step reads the whole text again.

    A text that is longer than `positions` is cut to its last tokens.
    """

    def __init__(self, module: nnx.Module, positions: int | None = None) -> None:
        self.module: Any = module
        self.positions = positions

    def start(
        self, ids: Int[Array, "rows length"], segments: Int[Array, "rows length"], room: int
    ) -> tuple[Int[Array, " rows"], Texts, Any]:
        """Move the prompts' padding to the right, and return the first step's arguments."""
        lengths = (segments != 0).sum(1)
        moved, flags = (jax.vmap(jnp.roll)(x, lengths) for x in (ids, segments))
        if reads_source(self.module):
            first = jnp.full(len(ids), self.module.config.start_id, jnp.int32)
            empty = Texts(jnp.zeros((len(ids), room), ids.dtype), jnp.zeros_like(lengths))
            return first, empty, (moved, flags)
        prompts = Texts(jnp.pad(moved, ((0, 0), (0, room))), jnp.maximum(lengths - 1, 0))
        return ids[:, -1], prompts, None

    def step(
        self, tokens: Int[Array, " rows"], texts: Texts, source: Any
    ) -> tuple[Float[Array, "rows vocabulary"], Texts]:
        """Add a token to each text, and return next-token logits and the longer texts."""
        rows = jnp.arange(len(tokens))
        texts = Texts(texts.ids.at[rows, texts.lengths].set(tokens), texts.lengths + 1)
        ids, lengths = _last_tokens(texts, self.positions)
        segments = (jnp.arange(ids.shape[1]) < lengths[:, None]).astype(jnp.int32)
        inputs = [ids * segments, segments]
        if source is not None:
            source_ids, source_segments = (x.repeat(len(ids) // len(x), axis=0) for x in source)
            inputs = [source_ids, ids * segments, source_segments, segments]
        if is_generator(self.module):  # It can leave out the logits of the earlier tokens.
            return self.module.to_logits(self.module.vectors(*inputs)[rows, lengths - 1]), texts
        return self.module(*inputs, key=None)[rows, lengths - 1].astype(jnp.float32), texts


def _last_tokens(texts: Texts, most: int | None) -> Texts:
    """Cut the rows to at most so many tokens, and keep the end of each text."""
    if most is None or texts.ids.shape[1] <= most:
        return texts
    skipped = jnp.maximum(texts.lengths - most, 0)
    ids = jnp.take_along_axis(texts.ids, skipped[:, None] + jnp.arange(most), axis=1)
    return Texts(ids, texts.lengths - skipped)


def is_generator(module: object) -> TypeGuard[Generator]:
    """Say whether a module has a config, and steps that stand for calling it."""
    has_config = isinstance(getattr(module, "config", None), NetworkConfig)
    return has_config and all(has_shortcut(module, name) for name in ("start", "step", "to_logits"))


def reads_source(module: object) -> TypeGuard[EncoderDecoder | Seq2Seq]:
    """Say whether a module translates its prompt, and does not continue it."""
    return isinstance(module, EncoderDecoder | Seq2Seq)


def can_use_cache(module: object) -> bool:
    """Say whether a module's own steps compute what it was trained to."""
    if not is_generator(module):
        return False
    return not module.config.replacements or _cache_agrees(_small(module.config))


def check_causal(config: NetworkConfig) -> None:
    """Refuse a generator with a layer of the user's that reads the future."""
    if config.replacements:
        _cache_agrees(_small(config))


def _small(config: NetworkConfig) -> TransformerConfig:
    """Return the shallowest decoder that has the user's layers, whatever a run has chosen."""
    assert isinstance(config, TransformerConfig)
    return replace(
        config,
        layers=1,
        vocab_size=2 * LENGTH,
        max_positions=LENGTH + PADDING,
        causal=True,
        padding_id=None,
        precision="float32",
        matrix_dtype="float32",
        attention_kernel="blockwise",
        dropout=0.0,
        attention_dropout=0.0,
        rematerialize=False,
        packed=True,
        most_texts=None,
    )


@lru_cache(maxsize=8)
def _cache_agrees(config: TransformerConfig) -> bool:
    """Say whether a step gives the whole text's logits. Refuse a model that reads the future."""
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
    model = join_parameters(graph, noisy)
    ids = jnp.arange(LENGTH)
    whole, changed = model(jnp.stack([ids, ids.at[PROMPT:].add(LENGTH)]))
    prompt, segments = (jnp.pad(x[: PROMPT + 1], (PADDING, 0)) for x in (ids, jnp.ones_like(ids)))
    cached, _ = model.step(*model.start(prompt[None], segments[None], room=1))
    return whole, changed, cached[0]
