"""The dense layer that some sentence-transformers folders put after the pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import Activation
from nlm_jax.files import read_json
from nlm_jax.hub.tensors import tensors_in
from nlm_jax.ops.feed_forward import ACTIVATIONS

THEIR_ACTIVATIONS: dict[str, Activation | None] = {"Identity": None, "Tanh": "tanh"}
THEIR_ACTIVATIONS |= {"ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
# Any other value of these makes it more than a layer on the pooled vector.
USUAL = {"use_residual": False, "module_input_name": "sentence_embedding"}
USUAL |= {"module_output_name": "sentence_embedding"}


@dataclass(frozen=True, eq=False)
class DenseStep:
    name: str  # of its folder
    kernel: Float[np.ndarray, "inputs outputs"]
    bias: Float[np.ndarray, " outputs"] | None
    activation: Activation | None


def through(
    steps: Sequence[DenseStep], x: Float[Array, "*batch width"]
) -> Float[Array, "*batch out"]:
    for step in steps:
        x = ops.linear(x, step.kernel, step.bias)  # type: ignore[arg-type]
        x = ACTIVATIONS[step.activation](x) if step.activation else x
    return x


def read_dense(folder: Path) -> DenseStep | str:
    """Read the layer, or say what about it is not supported."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if not (folder / "model.safetensors").exists():
        return f"a Dense layer that has no {folder.name}/model.safetensors"
    if odd := [key for key, usual in USUAL.items() if config.get(key) not in (None, usual)]:
        return f"a Dense layer with {odd[0]}"
    if activation not in THEIR_ACTIVATIONS:
        return f"a Dense layer with the activation {activation}"
    tensors = {
        t.name: t.read().astype(np.float32) for t in tensors_in(folder / "model.safetensors")
    }
    kernel, bias = tensors["linear.weight"].T, tensors.get("linear.bias")
    return DenseStep(folder.name, kernel, bias, THEIR_ACTIVATIONS[activation])
