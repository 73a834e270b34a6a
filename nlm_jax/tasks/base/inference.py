"""Running a model over many examples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax.data.packing import EMPTY, cover, fill, fill_tokens, token_places
from nlm_jax.models import SequenceClassifier, TokenClassifier
from nlm_jax.parameters import Graph, Parameters, join_parameters, split_parameters
from nlm_jax.sharding import by_rows, put, replicated, row_devices, tracing_on
from nlm_jax.tokenizers.encoded import Encoded


def outputs_for(
    model: SequenceClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples outputs"]:
    """The head's outputs for each example, in order."""
    return _by_example(runner(model, mesh), model.head.config.outputs, encoded, mesh)


def features_for(
    model: SequenceClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples width"]:
    """What the head reads for each example, in order."""
    return _by_example(runner(model, mesh, _features), model.encoder.config.width, encoded, mesh)


def _by_example(
    run: Callable[[dict], Any], width: int, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples width"]:
    outputs = np.empty((len(encoded), width), np.float32)
    for placement, length in cover(encoded.lengths, row_devices(mesh)):
        used = placement != EMPTY
        outputs[placement[used]] = run(fill(encoded, placement, length))[used]
    return outputs


def token_outputs_for(
    model: TokenClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "tokens outputs"]:
    """The head's outputs for each token of `encoded.ids`."""
    return _by_token(runner(model, mesh), model.head.config.outputs, encoded, mesh)


def token_features_for(
    model: TokenClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "tokens width"]:
    """What the head reads for each token of `encoded.ids`."""
    return _by_token(runner(model.encoder, mesh), model.encoder.config.width, encoded, mesh)


def _by_token(
    run: Callable[[dict], Any], width: int, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "tokens width"]:
    outputs = np.empty((len(encoded.ids), width), np.float32)
    for placement, length in cover(encoded.lengths, row_devices(mesh)):
        used = (places := token_places(encoded, placement, length)) != EMPTY
        outputs[places[used]] = run(fill_tokens(encoded, placement, length))[used]
    return outputs


def _call(model: Any, inputs: dict[str, Array]) -> Any:
    return model(**inputs)


def _features(model: SequenceClassifier, inputs: dict[str, Array]) -> Array:
    return model.features(**inputs)


def runner(
    model: nnx.Module, mesh: Mesh, function: Callable[[Any, Any], Any] = _call
) -> Callable[[dict], Any]:
    """`function(model, batch)`, compiled, with the rows split over the mesh. It returns NumPy."""
    graph, parameters = split_parameters(model)
    return lambda batch: jax.device_get(
        _forward(function, graph, mesh, parameters, put(batch, by_rows(mesh)))
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(
    function: Callable, graph: Graph, mesh: Mesh, parameters: Parameters, batch: dict
) -> Any:
    with tracing_on(mesh):
        outputs = function(join_parameters(graph, parameters), batch)
    return jax.lax.with_sharding_constraint(outputs, replicated(mesh))
