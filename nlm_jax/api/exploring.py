"""`nlm explore`: gathering every number of one forward pass."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from nlm_jax.api import tracing
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.layers import Stack
from nlm_jax.layers.activations import sites_of, stacks_of
from nlm_jax.layers.hooks import SITES
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.models.transformer import EncoderThenDecoder
from nlm_jax.report.viewer import Explorer

MOST_TOKENS = 32  # whose scores can still be read on one screen
MOST_NUMBERS = 40_000_000  # which make a page of about 100 MB
SHOWN_LOGITS = 10


def explore(spec: ModelSpec, module: Any, body: Any, inputs: tracing.Inputs) -> Explorer:
    """Gather a page of every step for one example. `body` is the module without any head."""
    config = spec.network
    if not isinstance(config, TransformerConfig) or isinstance(body, EncoderThenDecoder):
        raise NlmError(
            f"{spec.name} is not an encoder, a decoder or a translator of Transformer blocks.\n"
            "Give one that is, or see its attention with nlm attention."
        )
    for_a_token = config.layers * (9 * config.width + config.feed_forward_width) + config.vocab_size
    most = min(MOST_TOKENS, MOST_NUMBERS // for_a_token)
    if not 0 < (length := max(len(inputs.ids), len(inputs.read))) <= most:
        raise NlmError(
            f"The text or its translation has {length:,} tokens, and {spec.name} can be explored "
            f"for 1 to {most}.\nGive a text of that length."
        )
    found = tracing.activations(spec, body, inputs, tuple(sites_of(body)))
    stacks = [
        _about(spec, body, stack, prefix, inputs)
        | {
            name.removeprefix(prefix): _by_head(name, array[:, 0])
            for name, array in found.items()
            if name.startswith(prefix)
        }
        for prefix, stack in sorted(stacks_of(body).items(), reverse=True)
    ]
    return Explorer(spec.shared_name, stacks, _output(spec, module, body, inputs))


def _by_head(name: str, array: np.ndarray) -> np.ndarray:
    """Arrange an activation as the page takes it: (layers, heads, rows, columns)."""
    axes = SITES[name.rpartition(".")[2]]
    return array[:, None] if "head" not in axes else array.swapaxes(1, axes.index("head"))


def _about(
    spec: ModelSpec, body: Any, stack: Stack, prefix: str, inputs: tracing.Inputs
) -> dict[str, Any]:
    """Describe one stack, with the tokens that it reads and the terms of their embeddings."""
    config = stack.config
    is_target = prefix == "decoder."
    ids = inputs.read if is_target else inputs.ids
    types = np.array([inputs.types]) if inputs.types else None
    terms = body.embeddings.terms(np.array([ids]), np.arange(len(ids))[None], types, is_target)
    described = (
        "norm_first",
        "positions",
        "gated",
        "activation",
        "causal",
        "experts",
        "scale_scores",
        "embedding_norm",
    )
    return {name: getattr(config, name) for name in described} | {
        "name": "decoder" if config.causal else "encoder",
        "ids": ids,
        "tokens": spec.tokenizer.labels(ids),
        "terms": [{"name": name, "vectors": np.asarray(term[0])} for name, term in terms.items()],
        "visible": tracing.visible_in(config, len(ids)),
    }


def _output(
    spec: ModelSpec, module: Any, body: Any, inputs: tracing.Inputs
) -> dict[str, Any] | None:
    """Describe the logits and the likeliest outputs, if they go through a softmax."""
    is_encoder = spec.config.family == "encoder"
    labels = spec.config.labels
    if is_encoder and (module is body or not hasattr(module, "head")):
        return None
    arguments = tracing.arguments_for(spec, inputs)
    fills_masks = isinstance(module, MaskedLanguageModel)
    if fills_masks:
        arguments["masked"] = np.arange(arguments["ids"].shape[1])[None]  # type: ignore[assignment]
    logits = np.asarray(jax.tree.leaves(_called(module, arguments))[0][0])
    by_token = logits.ndim == 2
    has_classes = is_encoder and not fills_masks
    logits = logits[: len(inputs.read or inputs.ids)] if by_token else logits[None]
    if has_classes and (
        len(labels) != logits.shape[1] or len(labels) < 2 or spec.config.multi_label
    ):
        return None  # Its outputs go through no softmax.
    best = np.argsort(-logits, axis=1)[:, :SHOWN_LOGITS]
    names = [
        [labels[i] for i in row] if has_classes else spec.tokenizer.labels(row)
        for row in best.tolist()
    ]
    top = logits.max(1, keepdims=True)
    # Only their gaps to the largest are stored, which float16 holds best where they matter.
    return {
        "kind": "class" if has_classes else "token" if fills_masks else "next token",
        "by_token": by_token,
        "best": best.tolist(),
        "names": names,
        "largest": top[:, 0].tolist(),
        "gaps": logits - top,
    }


@nnx.jit
def _called(module: Any, arguments: dict[str, Any]) -> Any:
    return module(**arguments)
