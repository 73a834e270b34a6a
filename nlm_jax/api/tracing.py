"""One text through a model, keeping what is usually thrown away."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import DecodeConfig, RunConfig
from nlm_jax.data.packing import power_of_two
from nlm_jax.errors import NlmError
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.layers.attention import AttentionTrace
from nlm_jax.models import EncoderDecoder, Seq2Seq
from nlm_jax.report.viewer import AttentionMap

MOST_TOKENS = 256  # at which BERT-base's page is 38 MB
MOST_WEIGHTS = 2**24  # in a map, which a model with more heads reaches sooner
Ids = Int[Array, "1 length"]


class Trace(NamedTuple):
    maps: dict[str, AttentionMap]
    ids: list[int]
    target: list[int]  # of a translator, with the end token
    read: list[int]  # by its decoder: the start token, and the target but for its last
    stream: Float[np.ndarray, "layers+1 length width"] | None = None  # from the embeddings on


def trace(
    folder: ModelFolder, predictor: Any, encoder: Any, texts: tuple[str, ...], config: RunConfig
) -> Trace:
    network, labels = folder.config.network, folder.tokenizer.labels
    if (
        not isinstance(network, TransformerConfig)
        and getattr(network, "attention", "none") == "none"
    ):
        raise NlmError(f"{folder.name} has no attention.\nGive a Transformer, or an RNN with it.")
    if folder.config.family == "encoder-decoder":
        return _translation(folder, predictor, texts, config)
    if encoder is not None:
        encoded = folder.checked(folder.tokenizer.encode_all([texts], max_length=2**30))
        ids, types = encoded.ids.tolist(), encoded.types.tolist()
    elif len(texts) > 1:
        raise NlmError(f"{folder.name} reads one text at a time.\nLeave out --pair.")
    else:
        ids = predictor.prompt(texts[0], config)
        types = [0] * len(ids)
    model = encoder or predictor.module
    stack = "encoder" if isinstance(model, EncoderDecoder) else "stack"
    stream, (attention,) = _through(model, stack, *_padded(folder, ids), _padded(folder, types)[0])
    maps = {
        "decoder" if model.config.causal else "encoder": _cropped(
            attention, labels(ids), labels(ids)
        )
    }
    return Trace(maps, ids, [], [], np.asarray(stream)[:, 0, : len(ids)])


def _translation(
    folder: ModelFolder, predictor: Any, texts: tuple[str, ...], config: RunConfig
) -> Trace:
    model, labels = predictor.module, folder.tokenizer.labels
    ids = predictor.prompt(texts[0], config)
    source = _padded(folder, ids)
    greedy = replace(config, decode=DecodeConfig(max_new_tokens=config.decode.max_new_tokens))
    target = predictor.target(ids, texts[1] if len(texts) > 1 else None, greedy)
    read = [folder.config.network.start_id, *target[:-1]]
    so_far = _padded(folder, read)
    if isinstance(model, Seq2Seq):
        weights = np.asarray(_aligned(model, source[0], so_far[0], source[1], so_far[1]))
        weights = weights[None, :, : len(target), : len(ids)]
        aligned = AttentionMap(labels(target), labels(ids), weights)
        return Trace({"rnn": aligned}, ids, target, read)
    stream, (within,) = _through(model, "encoder", *source)
    _, (behind, across) = _through(model, "decoder", *so_far, source=source)
    maps = {
        "encoder": _cropped(within, labels(ids), labels(ids)),
        "decoder": _cropped(behind, labels(read), labels(read)),
        "cross": _cropped(across, labels(target), labels(ids)),
    }
    return Trace(maps, ids, target, read, np.asarray(stream)[:, 0, : len(ids)])


_aligned = nnx.jit(Seq2Seq.alignments)


@nnx.jit(static_argnums=1)
def _through(
    model: Any,
    stack: str,
    ids: Ids,
    segments: Ids,
    types: Ids | None = None,
    source: tuple[Ids, Ids] | None = None,
) -> tuple[Float[Array, "layers+1 1 length width"], list[AttentionTrace]]:
    x = model.embeddings(ids, ops.segment_positions(segments), types, is_target=bool(source))
    outputs, traces = getattr(model, stack).trace(x, segments, source and model.encode(*source))
    return jnp.concatenate([x[None], outputs]), traces


def _padded(folder: ModelFolder, values: list[int]) -> tuple[Ids, Ids]:
    """A row and its segments, of one of few lengths, so that few shapes are compiled."""
    network = folder.config.network
    heads = network.layers * getattr(network, "heads", 1)
    most = min(MOST_TOKENS, int((MOST_WEIGHTS / heads) ** 0.5))
    most = min(most, network.max_positions) if network.has_last_position else most
    if not 0 < len(values) <= most:
        raise NlmError(
            f"The text has {len(values):,} tokens, and the attention of {folder.name} can be "
            f"shown for 1 to {most}.\nGive a text of that length."
        )
    rows = np.zeros((2, 1, power_of_two(max(len(values), 16))), np.int32)
    rows[0, 0, : len(values)], rows[1, 0, : len(values)] = values, 1
    return jnp.asarray(rows[0]), jnp.asarray(rows[1])


def _cropped(
    attention: AttentionTrace, query_tokens: list[str], key_tokens: list[str]
) -> AttentionMap:
    queries, keys, weights = (part[:, 0] for part in jax.device_get(attention))
    rows, columns = len(query_tokens), len(key_tokens)
    return AttentionMap(
        query_tokens,
        key_tokens,
        weights[..., :rows, :columns],
        queries[:, :, :rows],
        keys[:, :, :columns],
    )
