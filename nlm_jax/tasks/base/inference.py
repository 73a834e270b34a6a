"""Running a model over many examples."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax.data.covering import Capacity, cover
from nlm_jax.data.packing import EMPTY, Lengths, Placement, fill, fill_tokens, token_places
from nlm_jax.hardware import present_devices
from nlm_jax.layers.kernel_choice import for_inference
from nlm_jax.models import SequenceClassifier, TokenClassifier
from nlm_jax.models.cost import block_activation_bytes
from nlm_jax.parameters import Graph, Parameters, join_parameters, split_parameters
from nlm_jax.sharding import by_rows, put, replicated, row_devices, tracing_on
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.unstacking import arranged

Function = Callable[[Any, Any], Any]  # of a model and a batch
About = TypeVar("About")


def outputs_for(
    model: SequenceClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples outputs"]:
    """The head's outputs for each example, in order."""
    return _by_example(model, _call, model.head.config.outputs, encoded, mesh)


def features_for(
    model: SequenceClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples width"]:
    """What the head reads for each example, in order."""
    return _by_example(model, _features, model.encoder.config.width, encoded, mesh)


def _by_example(
    model: nnx.Module, function: Function, width: int, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples width"]:
    outputs = np.empty((len(encoded), width), np.float32)
    work = ((p, fill(encoded, p, length)) for p, length in batches(model, encoded.lengths, mesh))
    for placement, found in results(model, mesh, function, work):
        used = placement != EMPTY
        outputs[placement[used]] = found[used]
    return outputs


def token_outputs_for(
    model: TokenClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "tokens outputs"]:
    """The head's outputs for each token of `encoded.ids`."""
    return _by_token(model, model.head.config.outputs, encoded, mesh)


def token_features_for(
    model: TokenClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "tokens width"]:
    """What the head reads for each token of `encoded.ids`."""
    return _by_token(model.encoder, model.encoder.config.width, encoded, mesh)


def _by_token(
    model: nnx.Module, width: int, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "tokens width"]:
    outputs = np.empty((len(encoded.ids), width), np.float32)
    work = (
        (token_places(encoded, *batch), fill_tokens(encoded, *batch))
        for batch in batches(model, encoded.lengths, mesh)
    )
    for places, found in results(model, mesh, _call, work):
        used = places != EMPTY
        outputs[places[used]] = found[used]
    return outputs


def _call(model: Any, inputs: dict[str, Array]) -> Any:
    return model(**inputs)


def _features(model: SequenceClassifier, inputs: dict[str, Array]) -> Array:
    return model.features(**inputs)


def batches(model: Any, lengths: Lengths, mesh: Mesh) -> Iterator[tuple[Placement, int]]:
    """As large as suits the devices. A CPU's products are at full speed in a small one."""
    config, devices = getattr(model, "config", None) or model.encoder.config, present_devices()
    # By the model's limit, so that every call gets the shapes that were warmed up.
    for_a_token = block_activation_bytes(config, config.max_positions) + 4 * config.vocab_size
    tokens = devices.fitting(for_a_token, on_a_cpu=1024, most=2**15)
    return cover(lengths, Capacity(row_devices(mesh), tokens, 1 if devices.memory else 4))


def results(
    model: nnx.Module, mesh: Mesh, function: Function, work: Iterable[tuple[About, dict]]
) -> Iterator[tuple[About, Any]]:
    """Run `function(model, batch)`, compiled, with the rows split over the mesh.

    Each NumPy result comes with what came with its batch. The host stays a batch ahead, so
    the devices never wait for it.
    """
    graph, parameters = split_parameters(for_inference(model))
    parameters, running = arranged(parameters), deque[tuple[About, Any]]()
    for about, batch in work:
        placed = batch if mesh.size == 1 else put(batch, by_rows(mesh))
        running.append((about, _forward(function, graph, mesh, parameters, placed)))
        if len(running) > 1:
            yield _fetched(*running.popleft())
    yield from starmap(_fetched, running)


def summed(model: nnx.Module, mesh: Mesh, function: Function, work: Iterable[dict]) -> np.ndarray:
    """The sum of the numbers that `function` gives for each batch."""
    found = results(model, mesh, function, ((None, batch) for batch in work))
    return np.sum([numbers for _, numbers in found], axis=0, dtype=float)


def _fetched(about: About, result: Any) -> tuple[About, Any]:
    return about, jax.device_get(result)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(
    function: Callable, graph: Graph, mesh: Mesh, parameters: Parameters, batch: dict
) -> Any:
    with tracing_on(mesh):
        outputs = function(join_parameters(graph, parameters), batch)
    return jax.lax.with_sharding_constraint(outputs, replicated(mesh))
