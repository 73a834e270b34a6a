"""Our parameters as safetensors files. Each file's layers are fetched as it is written."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from nlm_jax.files import write_json
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.weights import Part, parts_of
from nlm_jax.parameters import Parameters

LARGEST_FILE = 5 * 10**9  # bytes, unless one tensor is larger


class _Source(NamedTuple):
    parameter: str
    layer: int | None
    part: Part


def write_weights(
    folder: Path, config: FolderConfig, task: str, parameters: Parameters, dtype: str = "float32"
) -> None:
    """In one file or, like Transformers, in several with an index."""
    sources: dict[str, list[_Source]] = defaultdict(list)
    for name, array in parameters.items():
        outline = np.broadcast_to(0, array.shape)
        for layer, part in enumerate(
            parts_of(config, task, name, outline, config.architecture.prefix)
        ):
            sources[part.name].append(
                _Source(name, layer if part.view.ndim < outline.ndim else None, part)
            )
    itemsize = jnp.dtype(dtype).itemsize
    sizes = {name: itemsize * sum(s.part.view.size for s in some) for name, some in sources.items()}
    shards = list(_shards(sizes))
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    for file, names in zip(
        files if len(shards) > 1 else ["model.safetensors"], shards, strict=True
    ):
        _write(folder / file, {name: _tensor(sources[name], parameters, dtype) for name in names})
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", index)


def _shards(sizes: dict[str, int]) -> Iterator[list[str]]:
    names, total = list[str](), 0
    for name, size in sizes.items():
        if names and total + size > LARGEST_FILE:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def _tensor(sources: list[_Source], parameters: Parameters, dtype: str) -> np.ndarray:
    views = []
    for name, layer, part in sorted(sources, key=lambda source: source.part.share):
        value = np.asarray(parameters[name] if layer is None else parameters[name][layer])
        views.append(value.T if part.transposed else value)
    return np.asarray(
        views[0] if len(views) == 1 else np.hstack(views), jnp.dtype(dtype), order="C"
    )


def _write(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library leaves it to its owner alone.
