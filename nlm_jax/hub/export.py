"""Our parameters as safetensors files. Each file's layers are fetched as it is written."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from nlm_jax.files import write_json
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.parts import Part, parts_of
from nlm_jax.hub.tensors import write_tensors
from nlm_jax.parameters import LowRank, Parameters

LARGEST_FILE = 5 * 10**9  # bytes, unless one tensor is larger
Sources = list[tuple[str, Part]]  # of one tensor: each parameter's name, and its part


def write_weights(
    folder: Path, config: FolderConfig, task: str, parameters: Parameters, dtype: str = "float32"
) -> None:
    """Write the parameters in one file or, like Transformers, in several with an index."""
    sources = sources_of(
        config, task, {name: np.shape(array) for name, array in parameters.items()}
    )
    itemsize = jnp.dtype(dtype).itemsize
    sizes = {name: itemsize * math.prod(some[0][1].stored_shape) for name, some in sources.items()}
    shards = list(_shards(sizes))
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    for file, names in zip(
        files if len(shards) > 1 else ["model.safetensors"], shards, strict=True
    ):
        write_tensors(
            folder / file, {name: tensor_of(sources[name], parameters, dtype) for name in names}
        )
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", index)


def sources_of(
    config: FolderConfig, task: str | None, shapes: dict[str, tuple[int, ...]]
) -> dict[str, Sources]:
    """Map the name of each tensor to the parts of these parameters that it stores."""
    sources: dict[str, Sources] = defaultdict(list)
    for name, shape in shapes.items():
        for part in parts_of(config, task, name, shape, config.architecture.prefix):
            if not part.is_absent:
                sources[part.name].append((name, part))
    return {name: sorted(some, key=lambda s: s[1].share) for name, some in sources.items()}


def _shards(sizes: dict[str, int]) -> Iterator[list[str]]:
    """Group the tensors into files."""
    names = list[str]()
    total = 0
    for name, size in sizes.items():
        if names and total + size > LARGEST_FILE:
            yield names
            names = []
            total = 0
        names.append(name)
        total += size
    yield names


def tensor_of(sources: Sources, parameters: Parameters, dtype: str) -> np.ndarray:
    """Join the parts of one tensor. Whole numbers, such as a user's counters, keep their type."""
    shares = [_on_the_host(parameters[name], part.at) for name, part in sources]
    tensor = sources[0][1].tensor_of(shares)
    is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
    return np.asarray(tensor, jnp.dtype(dtype) if is_float else None, order="C")


def _on_the_host(parameter: Any, at: tuple[int, ...]) -> np.ndarray:
    """Fetch a parameter, or its slice for one layer or expert."""
    if isinstance(parameter, LowRank) and parameter.ndim == 2:  # It has no layers to add up singly.
        return np.asarray(parameter.__jax_array__())
    return np.asarray(parameter[at] if at else parameter)
