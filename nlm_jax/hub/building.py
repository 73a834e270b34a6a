"""Modules built from a spec. Each parameter is read or drawn in its shards."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh
from jaxtyping import PRNGKeyArray

from nlm_jax import heap
from nlm_jax.config.architecture import HeadConfig, NetworkConfig, TransformerConfig
from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.models import (
    Decoder,
    EncoderDecoder,
    MaskedLanguageModel,
    Seq2Seq,
    SequenceClassifier,
    TokenClassifier,
)
from nlm_jax.models.bilm import BiLM
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.models.encoder import AnyEncoder, encoder_for
from nlm_jax.models.masked import NEXT_SENTENCE, WordHead
from nlm_jax.models.tagger import token_head
from nlm_jax.parameters import (
    ModuleType,
    Parameters,
    check_all_are_parameters,
    is_matrix,
    join_parameters,
    split_parameters,
)
from nlm_jax.runtime.sharding import AnyMesh, put, shardings_of


def build_encoder(
    spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0
) -> AnyEncoder:
    """Build the encoder with no head."""
    return build(spec, network, mesh, encoder_for, seed)


def build_generator(spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
    """Build the model that predicts each next token."""
    transformer = Decoder if spec.config.family == "decoder" else EncoderDecoder
    kind: Any = {Seq2SeqConfig: Seq2Seq, BiLMConfig: BiLM}.get(type(network), transformer)
    return build(spec, network, mesh, kind, seed)


def build_classifier(
    spec: ModelSpec,
    network: NetworkConfig,
    mesh: AnyMesh,
    task: str,
    head: HeadConfig,
    new: Sequence[str] = (),
    seed: int = 0,
) -> SequenceClassifier | TokenClassifier:
    """Build the encoder under a task's head. In a trained model, only `new` layers are random."""
    reads_tokens = HEADS[task].reads_tokens
    kind: Any = TokenClassifier if reads_tokens else SequenceClassifier
    its_head = token_head if reads_tokens else SequenceHead

    def make(network: NetworkConfig, rngs: nnx.Rngs) -> SequenceClassifier | TokenClassifier:
        return kind(network, head, rngs=rngs)

    drawn = _new_layers("head", (its_head, network.width, head), new, seed)
    return build(spec, network, mesh, make, seed, task=task, new=drawn)


def build_masked_model(
    spec: ModelSpec,
    network: NetworkConfig,
    mesh: AnyMesh,
    next_sentence: bool,
    new: Sequence[str] = (),
    seed: int = 0,
) -> MaskedLanguageModel:
    """Build the encoder under the head for masks and, if asked, the one for next sentences."""
    assert isinstance(network, TransformerConfig)
    drawn = _new_layers("word_head", (WordHead, network), new, seed)
    drawn |= _new_layers("head", (SequenceHead, network.width, NEXT_SENTENCE), new, seed + 1)
    make = partial(MaskedLanguageModel, next_sentence=next_sentence)
    return build(spec, network, mesh, make, seed, task="mlm", new=drawn)


def build(
    spec: ModelSpec,
    network: NetworkConfig,
    mesh: AnyMesh,
    make: Callable[..., ModuleType],
    seed: int = 0,
    *,
    task: str | None = None,
    new: Parameters | None = None,
) -> ModuleType:
    """Build `make(network, rngs=...)` with the spec's weights, or at random if it has none.

    `task` says whose names a head is stored under, and `new` has arrays to take the place of
    stored ones. On an abstract mesh, each parameter has only a shape.
    """
    abstract = nnx.eval_shape(lambda: make(network, rngs=nnx.Rngs(0)))
    check_all_are_parameters(abstract)
    graph, shapes = split_parameters(abstract)
    shardings = shardings_of(abstract, mesh)
    # A head is always trained, and so is always in float32.
    held = {n: network.matrix_dtype for n in shapes if is_matrix(n) and "head." not in n}
    like = {
        name: jax.ShapeDtypeStruct(a.shape, held.get(name, a.dtype), sharding=shardings[name])
        for name, a in shapes.items()
    }
    if isinstance(mesh, AbstractMesh):
        return join_parameters(graph, like)
    kept = _trained_values(spec, abstract, like, task, new or {})
    heap.return_freed_memory()
    if drawn := {name: shardings[name] for name in like if name not in kept}:

        def draw(key: PRNGKeyArray) -> Parameters:
            everything = split_parameters(make(network, rngs=nnx.Rngs(key)))[1]
            return {name: everything[name] for name in drawn}

        kept |= jax.jit(draw, out_shardings=drawn)(jax.random.key(seed))
    return join_parameters(graph, {name: kept[name] for name in like})


def new_parameters(spec: ModelSpec, module: nnx.Module, task: str | None = None) -> frozenset[str]:
    """Name the parameters that a user's layer classes add to a trained model.

    A class that is new to the model keeps each trained array that has its name and shape.
    `module` may be abstract, and `task` says whose names its head is stored under.
    """
    parts = spec.network.replacements.keys() - spec.config.replaced.keys()
    if spec.weights is None or not parts:
        return frozenset()
    prefix = stored_prefix(module)
    return frozenset(
        name
        for name, array in split_parameters(module)[1].items()
        if _is_of(parts, name) and not spec.weights.fits(prefix + name, array.shape, task)
    )


def stored_prefix(module: nnx.Module) -> str:
    """Return what goes before a module's paths in a folder: an encoder is as if under a head."""
    return "encoder." if isinstance(module, AnyEncoder) else ""


def _trained_values(
    spec: ModelSpec, module: nnx.Module, like: Parameters, task: str | None, new: Parameters
) -> Parameters:
    """Read the parameters that are not drawn with the rest of the model."""
    if (weights := spec.weights) is None:
        return {}
    prefix = stored_prefix(module)
    ours = (n for n in weights.names if ".blocks." in n and _is_of(spec.config.replaced, n))
    if unused := [name for name in ours if name.removeprefix(prefix) not in like]:
        raise NlmError(
            f"{spec.name} has weights for {listing(unused)}, which your class now lacks.\n"
            "Pass the code that it was trained with."
        )
    untrained = new_parameters(spec, module, task)
    values = {}
    # The largest goes first, since reading one takes its size again for a moment.
    for name, array in sorted(like.items(), key=lambda item: -item[1].size):
        if name in new:
            values[name] = put(np.asarray(new[name]), array.sharding)
        elif name not in untrained:
            values[name] = weights.read(prefix + name, array, task)
    return values


def _is_of(parts: Iterable[str], parameter: str) -> bool:
    """Say whether a parameter is within one of these replaceable parts of a block."""
    return any(f"{part}." in parameter for part in parts)


def _new_layers(name: str, head: tuple[Any, ...], new: Sequence[str], seed: int) -> Parameters:
    """Draw random weights for the `new` layers of the head that has this name in its model."""
    if not any(layer.partition(".")[0] == name for layer in new):
        return {}
    named = {f"{name}.{path}": array for path, array in _draw(head, jax.random.key(seed)).items()}
    return {path: array for path, array in named.items() if path.startswith(tuple(new))}


@partial(jax.jit, static_argnums=0)
def _draw(head: tuple[Any, ...], key: PRNGKeyArray) -> Parameters:
    """Draw a head, given as a class and its arguments. All the folds share this program."""
    kind, *arguments = head
    return split_parameters(kind(*arguments, rngs=nnx.Rngs(key)))[1]
