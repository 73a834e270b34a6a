"""Modules built from a spec. Each parameter is read or drawn in its shards."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import PRNGKeyArray

from nlm_jax import heap, models, parameters
from nlm_jax.config.architecture import (
    BiLMConfig,
    HeadConfig,
    NetworkConfig,
    Seq2SeqConfig,
    TransformerConfig,
)
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.describing import network_of
from nlm_jax.hub.model_config import FolderConfig, has_alternating_sines
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.stored_forms import with_sines_alternating
from nlm_jax.models import MaskedLanguageModel, SequenceClassifier, TokenClassifier
from nlm_jax.models.classifier import NEXT_SENTENCE, SequenceHead, WordHead, token_head
from nlm_jax.models.transformer import AnyEncoder, encoder_for
from nlm_jax.models.word_vectors import BiLM
from nlm_jax.parameters import LowRank, ModuleType, Parameters, join_parameters, split_parameters
from nlm_jax.runtime.hosts import on_host
from nlm_jax.runtime.sharding import AnyMesh, put, shardings_of, shardings_of_any


def build_encoder(
    spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0
) -> AnyEncoder:
    """Build the encoder with no head."""
    return build(spec, network, mesh, encoder_for, seed)


def build_generator(spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
    """Build the model that predicts each next token."""
    transformer = models.Decoder if spec.config.family == "decoder" else models.EncoderDecoder
    kind: Any = {Seq2SeqConfig: models.Seq2Seq, BiLMConfig: BiLM}.get(type(network), transformer)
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
    _check_buildable(spec)
    reads_tokens = HEADS[task].reads_tokens
    kind: Any = TokenClassifier if reads_tokens else SequenceClassifier
    its_head = token_head if reads_tokens else SequenceHead
    drawn = _new_layers("head", (its_head, network.width, head), new, seed)
    return build(spec, network, mesh, partial(kind, head=head), seed, task=task, new=drawn)


def build_masked_model(
    spec: ModelSpec,
    network: NetworkConfig,
    mesh: AnyMesh,
    next_sentence: bool,
    new: Sequence[str] = (),
    seed: int = 0,
) -> MaskedLanguageModel:
    """Build the encoder under the head for masks and, if asked, the one for next sentences."""
    _check_buildable(spec)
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
    task: str | None = None,
    new: Parameters | None = None,
) -> ModuleType:
    """Build `make(network, rngs=...)` with the spec's weights, or at random if it has none.

    `task` says whose names a head is stored under, and `new` has arrays to take the place of
    stored ones. On an abstract mesh, each parameter has only a shape.
    """
    _check_buildable(spec)
    abstract = nnx.eval_shape(lambda: make(network, rngs=nnx.Rngs(0)))
    parameters.check_all_are_parameters(abstract)
    graph, shapes = split_parameters(abstract)
    shardings = shardings_of(abstract, mesh)
    # A head is always trained, and so is always in float32.
    held = {n: network.matrix_dtype for n in shapes if parameters.is_matrix(n) and "head." not in n}
    like = {
        name: jax.ShapeDtypeStruct(a.shape, held.get(name, a.dtype), sharding=shardings[name])
        for name, a in shapes.items()
    }
    if isinstance(mesh, AbstractMesh):
        return join_parameters(graph, like)
    kept = _trained_values(spec, abstract, like, task, new or {}) if spec.weights else {}
    if drawn := {name: shardings[name] for name in like if name not in kept}:

        def draw(key: PRNGKeyArray) -> Parameters:
            everything = split_parameters(make(network, rngs=nnx.Rngs(key)))[1]
            return {name: everything[name] for name in drawn}

        kept |= jax.jit(draw, out_shardings=drawn)(jax.random.key(seed))
    return join_parameters(graph, {name: kept[name] for name in like})


def load_into(spec: ModelSpec, module: ModuleType, mesh: Mesh) -> ModuleType:
    """Return a copy of a module with the spec's weights, each in its shards.

    The module may be abstract. It must have the names and shapes that the folder has, though it
    may leave out the head of a library's model.
    """
    if spec.weights is None:
        raise NlmError(f"{spec.name} has no stored weights.\nGive a model folder or a run folder.")
    graph, arrays = split_parameters(module)
    shardings = shardings_of_any(module, mesh)
    like = {name: _as_stored(array, shardings[name]) for name, array in arrays.items()}
    prefix = stored_prefix(spec.config, module)
    task = spec.config.task or spec.details.get("task")
    _check_fit(spec, {prefix + name: array.shape for name, array in like.items()}, task)
    values = _read(spec, prefix, like, task)
    is_in_halves = getattr(spec.network, "positions", None) == "sinusoidal_halves"
    if is_in_halves and has_alternating_sines(network_of(module)):
        stored = {name: on_host(array) for name, array in values.items()}
        reordered = with_sines_alternating(stored, spec.network.width)
        values = {name: put(array, shardings[name]) for name, array in reordered.items()}
    for name, array in arrays.items():
        if is_random_key(array):
            values[name] = jax.random.wrap_key_data(values[name], dtype=array.dtype)
    return join_parameters(graph, values)


def new_parameters(spec: ModelSpec, module: nnx.Module, task: str | None = None) -> frozenset[str]:
    """Name the parameters that a user's layer classes add to a trained model.

    A class that is new to the model keeps each trained array that has its name and shape.
    `module` may be abstract, and `task` says whose names its head is stored under.
    """
    parts = spec.network.replacements.keys() - spec.config.replaced.keys()
    if spec.weights is None or not parts:
        return frozenset()
    prefix = stored_prefix(spec.config, module)
    return frozenset(
        name
        for name, array in split_parameters(module)[1].items()
        if _is_of(parts, name) and not spec.weights.fits(prefix + name, array.shape, task)
    )


def stored_prefix(config: FolderConfig, module: nnx.Module) -> str:
    """Return what goes before a module's paths in a folder: an encoder is as if under a head."""
    return "encoder." if isinstance(module, AnyEncoder) and not config.module_class else ""


def is_random_key(array: Any) -> bool:
    """Say whether an array holds random keys, which a file can store only as their bits."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _check_buildable(spec: ModelSpec) -> None:
    """Refuse the folder of a user's module, which has no code."""
    if kind := spec.module_class:
        raise NlmError(
            f"{spec.name} holds the weights of a {kind}, whose code is not stored.\n"
            f"In Python, build one and pass it as load(..., module={kind}(...))."
        )


def _as_stored(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    """Return the shape and the type in which a leaf of any module is read."""
    if isinstance(array, LowRank):
        array = array.base
    elif is_random_key(array):
        array = jax.eval_shape(jax.random.key_data, array)
    return jax.ShapeDtypeStruct(np.shape(array), jnp.result_type(array), sharding=sharding)


def _check_fit(spec: ModelSpec, shapes: dict[str, tuple[int, ...]], task: str | None) -> None:
    """Refuse a module whose parameters are not the ones that a folder has."""
    assert spec.weights
    remedy = f"Build the module as {spec.module_class or 'the model'} was built when it was saved."
    for name, shape in shapes.items():
        if not spec.weights.fits(name, shape, task):
            raise NlmError(
                f"The module has {name} of shape {shape}, but {spec.name} does not.\n{remedy}"
            )
    layers = max(spec.network.layers, getattr(spec.network, "decoder_layers", None) or 0)
    if unused := spec.weights.unused(shapes, task, layers):
        raise NlmError(f"{spec.name} has {listing(unused, 4)}, but the module does not.\n{remedy}")


def _read(spec: ModelSpec, prefix: str, like: Parameters, task: str | None) -> Parameters:
    """Read parameters from the largest down, since each takes its size again for a moment."""
    assert spec.weights
    names = sorted(like, key=lambda name: -like[name].size)
    values = {name: spec.weights.read(prefix + name, like[name], task) for name in names}
    heap.return_freed_memory()
    return values


def _trained_values(
    spec: ModelSpec, module: nnx.Module, like: Parameters, task: str | None, new: Parameters
) -> Parameters:
    """Read the parameters that are not drawn with the rest of the model."""
    assert spec.weights
    prefix = stored_prefix(spec.config, module)
    ours = (n for n in spec.weights.names if ".blocks." in n and _is_of(spec.config.replaced, n))
    if unused := [name for name in ours if name.removeprefix(prefix) not in like]:
        raise NlmError(
            f"{spec.name} has weights for {listing(unused)}, which your class now lacks.\n"
            "Pass the code that it was trained with."
        )
    untrained = new_parameters(spec, module, task) | new.keys()
    values = _read(spec, prefix, {n: like[n] for n in like if n not in untrained}, task)
    return values | {n: put(np.asarray(new[n]), like[n].sharding) for n in like if n in new}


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
