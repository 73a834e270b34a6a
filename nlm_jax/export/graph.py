"""An encoder, under its head or its pooling, as an ONNX graph for any batch size and length."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax2onnx import to_onnx
from jaxtyping import Array, Float, Int
from onnxruntime.quantization import quantize_dynamic

from nlm_jax.export.plain_layers import plain
from nlm_jax.hub.sentence_dense import through
from nlm_jax.hub.sentence_settings import SentenceSettings
from nlm_jax.models import TokenClassifier
from nlm_jax.models.classifier import MEAN_WEIGHT
from nlm_jax.ops import layer_norm

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OPSET = 20  # the first with GELU
Rows = Int[Array, "batch length"]
Vectors = Float[Array, "batch length width"]


def forward(
    module: Any, max_length: int, has_types: bool, sentences: SentenceSettings | None
) -> Callable[[Rows, Rows, Rows], Array]:
    """Rows may be padded on either side. Without `sentences`, the module's head gives logits."""
    module = plain(module, max_length)
    encoder = getattr(module, "encoder", module)
    # The positions are counted here, since a row is one text.
    padding_id = encoder.embeddings.config.padding_id
    encoder.embeddings.config = replace(encoder.embeddings.config, padding_id=None)

    def run(ids: Rows, mask: Rows, types: Rows) -> Array:
        counted = mask if padding_id is None else mask * (ids != padding_id)
        positions = jnp.cumsum(counted, axis=1) * counted - (counted if padding_id is None else 1)
        x = encoder(ids, mask, types * has_types, positions=positions)
        if sentences:
            x = through(sentences.dense, _pooled(x, mask, sentences.pooling))
            length = jnp.sqrt(jnp.square(x).sum(-1, keepdims=True))
            x = x / jnp.maximum(length, 1e-12) if sentences.normalize else x
            return x[:, : sentences.dimensions] if sentences.dimensions else x
        if isinstance(module, TokenClassifier):
            return module.head(x)
        return module.head(_features(module, x, ids, mask))

    return run


def _features(module: Any, x: Vectors, ids: Rows, mask: Rows) -> Array:
    head = module.head.config
    if head.pooling == "mean_block":
        pooled, width = (
            _pooled(x, mask, "first") + MEAN_WEIGHT * _pooled(x, mask, "mean"),
            x.shape[-1],
        )
        return layer_norm(pooled, jnp.ones(width), None, epsilon=module.encoder.config.norm_epsilon)
    if head.pooling == "last" and head.padding_id is not None:
        mask = mask * (ids != head.padding_id)
    return _pooled(x, mask, head.pooling)


def _pooled(x: Vectors, mask: Rows, pooling: str) -> Float[Array, "batch *length width"]:
    if pooling == "none":
        return x
    if pooling == "max":
        return jnp.where(mask[..., None] != 0, x, -1e30).max(1)
    count, total = jnp.cumsum(mask, axis=1), mask.sum(1, keepdims=True)
    chosen = mask if pooling == "mean" else mask * (count == (1 if pooling == "first" else total))
    weights = chosen.astype(jnp.float32)
    return (weights[:, None] @ x)[:, 0] / jnp.maximum(weights.sum(1, keepdims=True), 1)


def write_graph(path: Path, run: Callable[..., Array], output: str) -> None:
    inputs = [jax.ShapeDtypeStruct(("batch", "length"), jnp.int32)] * len(INPUTS)
    names = {"input_names": [f"{name}_int32" for name in INPUTS], "output_names": [output]}
    # jax2onnx replaces JAX's functions while it traces, and no cache may mix the two.
    jax.clear_caches()
    try:
        with _without_logging():
            model = to_onnx(run, inputs, opset=OPSET, normalization_mode="prefer_native", **names)
    finally:
        jax.clear_caches()
    _take_int64(model.graph)
    _fold_shapes(model.graph)
    # Its notes on the shapes in between are only hints, and ONNX Runtime infers better ones.
    del model.graph.value_info[:]
    onnx.save(model, path)


def _take_int64(graph: onnx.GraphProto) -> None:
    """JAX has 32-bit integers, and every program that feeds a Transformer has 64-bit ones."""
    for name, given in zip(INPUTS, graph.input, strict=True):
        cast = onnx.helper.make_node("Cast", [name], [given.name], to=onnx.TensorProto.INT32)
        graph.node.insert(0, cast)
        given.name, given.type.tensor_type.elem_type = name, onnx.TensorProto.INT64


def _fold_shapes(graph: onnx.GraphProto) -> None:
    """A table whose shape is asked for would stay in the file beside its quantised copy."""
    shapes = {tensor.name: np.array(tensor.dims, np.int64) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] in shapes and not node.attribute:
            value = onnx.numpy_helper.from_array(shapes[node.input[0]])
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=value))


def quantize(path: Path) -> None:
    """Weights get 7 bits and a scale for each column, since 8 can overflow without VNNI."""
    model = onnx.load(path)
    # The head costs next to nothing, and its errors would go straight into the logits.
    of_blocks = "Softmax", "LayerNormalization"
    after_blocks = takewhile(lambda node: node.op_type not in of_blocks, reversed(model.graph.node))
    options: Any = {"per_channel": True, "reduce_range": True}
    options["nodes_to_exclude"] = [node.name for node in after_blocks]
    with _without_logging():
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"], **options)


@contextmanager
def _without_logging() -> Iterator[None]:
    """The libraries warn of their own insides by the hundred, and the result is checked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
