"""A model as a feature extractor: the vectors of any layer, for each token or pooled."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.data.packing import EMPTY, cover, fill
from nlm_jax.models import Decoder, Encoder, EncoderDecoder
from nlm_jax.parameters import Parameters, join_parameters, split_parameters
from nlm_jax.sharding import by_rows
from nlm_jax.tokenizers.encoded import Encoded

POOLINGS: dict[str, Callable[[Float[np.ndarray, "tokens width"]], np.ndarray]] = {
    "mean": lambda vectors: vectors.mean(0),
    "max": lambda vectors: vectors.max(0),
    "first": lambda vectors: vectors[0],
    "last": lambda vectors: vectors[-1],
    "none": lambda vectors: vectors,
}


def vectors_for(
    model: Encoder | Decoder | EncoderDecoder,
    encoded: Encoded,
    layer: int,
    pooling: str,
    mesh: Mesh,
) -> list[Float[np.ndarray, "*tokens width"]]:
    """For each example, in order. Layer 0 is the embeddings."""
    graph, parameters = split_parameters(model)
    found = {}
    for placement, length in cover(encoded.lengths, mesh.size):
        inputs = fill(encoded, placement, length)
        rows = np.asarray(_forward(graph, layer, parameters, jax.device_put(inputs, by_rows(mesh))))
        for row, slot in np.argwhere(placement != EMPTY):
            example, start = placement[row, slot], inputs["starts"][row, slot]
            own = rows[row, start : start + encoded.lengths[example]]
            found[example] = POOLINGS[pooling](own).copy()  # a view would keep the whole batch
    return [found[example] for example in range(len(encoded))]


def normalized(vectors: Float[np.ndarray, "*tokens width"]) -> Float[np.ndarray, "*tokens width"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


@partial(jax.jit, static_argnums=(0, 1))
def _forward(
    graph: nnx.GraphDef, layer: int, parameters: Parameters, inputs: dict[str, Array]
) -> Float[Array, "rows length width"]:
    model, segments = join_parameters(graph, parameters), inputs["segments"]
    stack = model.encoder if isinstance(model, EncoderDecoder) else model.stack
    x = model.embeddings(inputs["ids"], ops.segment_positions(segments), inputs["types"])
    return stack.up_to(layer, x, segments)
