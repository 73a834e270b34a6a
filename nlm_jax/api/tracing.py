"""Capture activations and attention weights while a model reads one text."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import DecodeConfig
from nlm_jax.data.batching.packing import power_of_two
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.text_generator import alignment
from nlm_jax.layers.activations import capture, stacks_of
from nlm_jax.layers.hooks import SITES
from nlm_jax.models import EncoderDecoder, Seq2Seq
from nlm_jax.report.viewer import AttentionMap
from nlm_jax.tasks.task import LoadedModel, Task, refuse_pairs

MOST_TOKENS = 256  # at which BERT-base's page is 38 MB
MOST_WEIGHTS = 2**24  # in a map, which a model with more heads reaches sooner
OF_A_MAP = ("attention_weights", "queries", "keys")
Ids = Int[Array, "1 length"]


class Trace(NamedTuple):
    maps: dict[str, AttentionMap]
    ids: list[int]
    target: list[int]  # of a translator, with the end token
    read: list[int]  # by its decoder: the start token, and the target but for its last
    stream: Float[np.ndarray, "layers+1 length width"] | None = None  # from the embeddings on


class Inputs(NamedTuple):
    """One example as a model reads it."""

    ids: list[int]
    types: list[int]
    target: list[int]  # These two are as in Trace.
    read: list[int]


def inputs_of(task: Task, model: LoadedModel, texts: tuple[str, ...]) -> Inputs:
    """Tokenise one example. A translator without a second text reads its own translation."""
    spec = model.spec
    if spec.config.family == "encoder":
        encoded = spec.checked(spec.tokenizer.encode_all([texts], max_length=2**30))
        return Inputs(encoded.ids.tolist(), encoded.types.tolist(), [], [])
    writer: Any = task
    (ids,) = writer.prompts(model, texts[:1])
    if spec.config.family == "decoder":
        refuse_pairs(spec, [texts])
        return Inputs(ids, [0] * len(ids), [], [])
    decode = DecodeConfig(max_new_tokens=model.config.decode.max_new_tokens)
    greedy = model._replace(config=replace(model.config, decode=decode))
    target = writer.target(greedy, ids, texts[1] if len(texts) > 1 else None)
    return Inputs(ids, [], target, [spec.network.start_id, *target[:-1]])


def arguments_for(spec: ModelSpec, inputs: Inputs) -> dict[str, Ids]:
    """Return the padded arrays with which the module is called."""
    ids, segments = _padded(inputs.ids)
    arguments = {"ids": ids, "segments": segments}
    if spec.config.family == "encoder":
        arguments["types"] = _padded(inputs.types)[0]
    elif inputs.read:
        arguments = dict(zip(arguments, _padded(inputs.read), strict=True))
        arguments |= {"source_ids": ids, "source_segments": segments}
    return arguments


def activations(
    spec: ModelSpec, body: Any, inputs: Inputs, sites: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Return what `capture` gives for one example, without the padding. `body` has no head."""
    spec.check_length(max(len(inputs.ids), len(inputs.read)))
    arguments = arguments_for(spec, inputs)
    found = {}
    for name, array in jax.device_get(_captured(body, sites, arguments)).items():
        site = name.rpartition(".")[2]
        source = len(inputs.ids)
        own = len(inputs.read) if inputs.read and name.startswith("decoder.") else source
        keys = source if site.startswith("cross_") else own
        lengths = {"position": keys if site.endswith(("keys", "values")) else own, "key": keys}
        found[name] = array[:, *(slice(lengths.get(axis)) for axis in SITES[site])]
    return found


@nnx.jit(static_argnums=1)
def _captured(body: Any, sites: tuple[str, ...], arguments: dict[str, Ids]) -> dict[str, Array]:
    return capture(body, *sites)(**arguments)[1]


def trace(spec: ModelSpec, body: Any, inputs: Inputs) -> Trace:
    """Gather the attention maps of one example, and its residual stream."""
    network = spec.network
    labels = spec.tokenizer.labels
    ids, _, target, read = inputs
    is_transformer = isinstance(network, TransformerConfig)
    if not is_transformer and getattr(network, "attention", "none") == "none":
        raise NlmError(f"{spec.name} has no attention.\nGive a Transformer, or an RNN with it.")
    for some in [ids, read] if read else [ids]:
        _check_length(spec, len(some))
    if isinstance(body, Seq2Seq):
        weights = alignment(body, ids, read)[None, None]
        return Trace({"rnn": AttentionMap(labels(target), labels(ids), weights)}, ids, target, read)

    first = "encoder." if isinstance(body, EncoderDecoder) else ""
    # Each map has the start of its sites' names, its queries' tokens and its keys'.
    maps = {"decoder" if body.config.causal else "encoder": (first, ids, ids)}
    if read:
        maps |= {"decoder": ("decoder.", read, read), "cross": ("decoder.cross_", target, ids)}
    sites = [start + site for start, _, _ in maps.values() for site in OF_A_MAP]
    found = activations(spec, body, inputs, (*sites, f"{first}residual_in", f"{first}residual"))
    found = {name: array[:, 0] for name, array in found.items()}

    specials = tuple(labels([i for i in spec.tokenizer.special_ids if i in {*ids, *target, *read}]))

    def attention(start: str, query_ids: list[int], key_ids: list[int]) -> AttentionMap:
        weights, *vectors = (found[start + site] for site in OF_A_MAP)
        queries, keys = (array.swapaxes(1, 2) for array in vectors)
        config = stacks_of(body)[start.removesuffix("cross_")].config
        visible = None if "cross_" in start else visible_in(config, len(key_ids))
        tokens = labels(query_ids), labels(key_ids)
        return AttentionMap(*tokens, weights, queries, keys, visible, specials)

    stream = np.concatenate([found[f"{first}residual_in"][:1], found[f"{first}residual"]])
    return Trace(
        {name: attention(*parts) for name, parts in maps.items()}, ids, target, read, stream
    )


def visible_in(config: TransformerConfig, length: int) -> np.ndarray | None:
    """Return each layer's mask for self-attention over one text, if any layer hides anything."""
    indices = jnp.arange(length)
    layers = map(config.of_layer, range(config.layers))
    masks = [ops.distance_mask(indices, indices, causal=c.causal, window=c.window) for c in layers]
    return None if np.all(masks) else np.array(masks)[:, None]


def _check_length(spec: ModelSpec, length: int) -> None:
    network = spec.network
    heads = network.layers * getattr(network, "heads", 1)
    most = min(MOST_TOKENS, int((MOST_WEIGHTS / heads) ** 0.5))
    most = min(most, network.max_positions) if network.has_last_position else most
    if not 0 < length <= most:
        raise NlmError(
            f"The text has {length:,} tokens, and the attention of {spec.name} can be "
            f"shown for 1 to {most}.\nGive a text of that length."
        )


def _padded(values: list[int]) -> tuple[Ids, Ids]:
    """Return a row and its segments, of one of few lengths, so that few shapes are compiled."""
    rows = np.zeros((2, 1, power_of_two(max(len(values), 16))), np.int32)
    rows[0, 0, : len(values)] = values
    rows[1, 0, : len(values)] = 1
    return jnp.asarray(rows[0]), jnp.asarray(rows[1])
