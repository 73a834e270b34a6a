"""Safetensors files to and from our parameters, by an architecture's table of names."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Array

from nlm_jax.errors import NlmError
from nlm_jax.files import read_json
from nlm_jax.hub.architectures import Architecture

OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Weights:
    """The tensors of a folder, read one at a time."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._architecture = architecture
        self._paths = _weight_files(folder)
        self._places = {
            _modern(name): (path, name) for path in self._paths for name in _names_in(path)
        }
        has_prefix = any(name.startswith(architecture.prefix) for name in self._places)
        self._base = architecture.prefix if has_prefix else ""

    def holds(self, parameter: str) -> bool:
        """Whether a parameter outside the blocks is there."""
        return _their_names(self._architecture, parameter, (), self._base)[0] in self._places

    def read(self, parameter: str, shape: tuple[int, ...]) -> Array:
        """One of our parameters, such as `encoder.stack.blocks.attention.query.kernel`."""
        value = np.empty(shape, np.float32)
        names = _their_names(self._architecture, parameter, shape, self._base)
        for name, part in zip(names, _their_parts(parameter, value), strict=True):
            if name not in self._places:
                raise NlmError(
                    f"{self._paths[0]} lacks the tensor {name}.\n"
                    "Check that config.json and the weights are of the same model."
                )
            path, stored_name = self._places[name]
            # Opened for each tensor, so that the file's mapped pages do not stay in memory.
            with safetensors.safe_open(path, "numpy") as file:
                tensor = file.get_tensor(stored_name)
            if tensor.shape != part.shape:
                raise NlmError(
                    f"{path}: {name} has shape {tensor.shape}, but the config says {part.shape}."
                    "\nCheck that they are of the same model."
                )
            part[...] = tensor
        return jnp.asarray(value)

    def fingerprint(self) -> str:
        """A digest of samples from all over the files, which may be too large to read whole."""
        digest = hashlib.sha256()
        for path in self._paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // 256, 4096)):
                    file.seek(start)
                    digest.update(file.read(4096))
        return digest.hexdigest()


def write_weights(
    folder: Path, architecture: Architecture, parameters: Mapping[str, Array]
) -> None:
    tensors: dict[str, np.ndarray] = {}
    for parameter, value in jax.device_get(parameters).items():
        names = _their_names(architecture, parameter, value.shape, architecture.prefix)
        parts = map(np.ascontiguousarray, _their_parts(parameter, value))
        tensors.update(zip(names, parts, strict=True))
    path = folder / "model.safetensors"
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error
    path.chmod(folder.stat().st_mode & 0o666)  # the library leaves it to its owner alone


def _their_names(
    architecture: Architecture, parameter: str, shape: tuple[int, ...], base: str
) -> list[str]:
    """The tensors that make up a parameter: one, or one for each layer."""
    module, _, leaf = parameter.rpartition(".")
    if parameter in architecture.modules:  # an embedding table is a module of theirs
        module = parameter
    pattern = f"{architecture.modules[module]}.{'bias' if leaf == 'bias' else 'weight'}"
    layers = shape[0] if _is_stacked(parameter) else 1
    return [pattern.format(base=base, layer=layer) for layer in range(layers)]


def _their_parts(parameter: str, value: np.ndarray) -> list[np.ndarray]:
    """Views of a parameter, laid out as its tensors are. PyTorch stores (outputs, inputs)."""
    parts = list(value) if _is_stacked(parameter) else [value]
    return [part.T for part in parts] if parameter.endswith(".kernel") else parts


def _is_stacked(parameter: str) -> bool:
    return ".blocks." in parameter


def _modern(name: str) -> str:
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    return name


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists() and (shards := read_json(index).get("weight_map")):
        return sorted({folder / Path(name).name for name in shards.values()})
    raise NlmError(
        f"{folder} has no model.safetensors.\nA pytorch_model.bin is a pickle, which can run code, "
        "so it is not read: load it in Transformers, and save_pretrained writes safetensors."
    )


def _names_in(path: Path) -> list[str]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return list(file.keys())
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise NlmError(
            f"{path} is cut off or damaged ({error}).\nDelete it, and copy or download it again."
        ) from error
