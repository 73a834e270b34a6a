"""A model as a feature extractor: the vectors of any layer, for each token or pooled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.data.batching.packing import EMPTY, fill
from nlm_jax.hub.sentence_dense import DenseStep, through
from nlm_jax.inference.forward import batches, results
from nlm_jax.models import Elmo, EncoderDecoder, Seq2Seq, WordVectors
from nlm_jax.tokenizers.encoded import Encoded

AT_ONCE = 32  # vectors
POOLINGS: dict[str, Callable[[Float[np.ndarray, "tokens width"]], np.ndarray]] = {
    "mean": lambda vectors: vectors.mean(0),
    "max": lambda vectors: vectors.max(0),
    "first": lambda vectors: vectors[0],
    "last": lambda vectors: vectors[-1],
    "none": lambda vectors: vectors,
}


def vectors_for(
    model: nnx.Module,
    encoded: Encoded,
    layer: int,
    pooling: str,
    mesh: Mesh,
    dense: Sequence[DenseStep] = (),
) -> list[Float[np.ndarray, "*tokens width"]]:
    """For each example, in order. Layer 0 is the embeddings."""
    laid_out = (
        (p, fill(encoded, p, length)) for p, length in batches(model, encoded.lengths, mesh)
    )
    work, found = (((p, inputs["starts"]), inputs) for p, inputs in laid_out), {}
    for (placement, starts), rows in results(model, mesh, _UpTo(layer), work):
        for row, slot in np.argwhere(placement != EMPTY):
            example, start = placement[row, slot], starts[row, slot]
            tokens = rows[row, start : start + encoded.lengths[example]]
            found[example] = POOLINGS[pooling](tokens).copy()  # a view would keep the whole batch
    vectors = [found[example] for example in range(len(encoded))]
    return _through_dense(dense, np.array(vectors)) if dense else vectors


def _through_dense(dense: Sequence[DenseStep], vectors: np.ndarray) -> list[np.ndarray]:
    """In parts of one size, so that no number of texts compiles anew."""
    whole = np.pad(vectors, ((0, -len(vectors) % AT_ONCE), (0, 0)))
    parts = [through(dense, part) for part in whole.reshape(-1, AT_ONCE, whole.shape[1])]
    return list(np.concatenate(parts)[: len(vectors)])


def normalized(vectors: Float[np.ndarray, "*tokens width"]) -> Float[np.ndarray, "*tokens width"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class _UpTo:
    """Unlike a closure, one is equal to another for the same layer, and so is compiled once."""

    layer: int

    def __call__(self, model: Any, inputs: dict[str, Array]) -> Float[Array, "rows length width"]:
        ids, segments = inputs["ids"], inputs["segments"]
        if isinstance(model, WordVectors):
            return model(ids)
        if isinstance(model, Elmo):
            return model.layers(ids, segments)[self.layer]
        if isinstance(model, Seq2Seq):
            return model.encoder.up_to(self.layer, model.embeddings(ids), segments)
        stack = model.encoder if isinstance(model, EncoderDecoder) else model.stack
        x = model.embeddings(ids, ops.segment_positions(segments), inputs["types"])
        return stack.up_to(self.layer, x, segments)
