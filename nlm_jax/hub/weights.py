"""Safetensors files read as our parameters, by an architecture's table of names."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from jax.sharding import NamedSharding
from jaxtyping import Array

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.files import read_json
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.pooling_layer import pooling_weights
from nlm_jax.sharding import from_layers, put

OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Part(NamedTuple):
    """A view of one of our parameters, laid out as it is stored: as a tensor or a share of one."""

    name: str
    view: np.ndarray
    transposed: bool = False
    share: int = 0
    shares: int = 1


class Weights:
    """The tensors of a folder, read one at a time."""

    def __init__(self, folder: Path, config: FolderConfig) -> None:
        self._config = config
        self._paths = _weight_files(folder)
        self._places = {
            _modern(name): (path, name, shape)
            for path in self._paths
            for name, shape in _shapes_in(path).items()
        }
        prefix = config.architecture.prefix
        self._base = prefix if any(name.startswith(prefix) for name in self._places) else ""
        for name, others in config.architecture.stored_as.items():
            if found := [self._places[other] for other in others if other in self._places]:
                self._places[name] = found[0]
        within = "encoder." if config.family == "encoder" else ""
        self._tokens = parts_of(
            config, None, f"{within}embeddings.tokens", np.empty(0), self._base
        )[0]
        self._output = self._places.get(config.architecture.output_table)
        if self._output and config.says_tied:
            self._places.setdefault(self._tokens.name, self._output)

    @property
    def has_output_table(self) -> bool:
        return self._output is not None

    def has_own_output_table(self) -> bool:
        """Where the config says that it is tied, Transformers still keeps one that differs."""
        if self._output is None or self._places.get(self._tokens.name) in (None, self._output):
            return False
        table = Part(self._config.architecture.output_table, np.empty(0))
        return not np.array_equal(self._tensor(table), self._tensor(self._tokens))

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def holds(self, parameter: str, task: str | None = None) -> bool:
        """Whether a parameter outside the blocks is there. A head's names depend on its task."""
        return (
            parts_of(self._config, task, parameter, np.empty(0), self._base)[0].name in self._places
        )

    def read(
        self, parameter: str, shape: tuple[int, ...], sharding: NamedSharding, task: str | None
    ) -> Array:
        """One of our parameters, such as `encoder.stack.blocks.attention.query.kernel`."""
        parts = parts_of(self._config, task, parameter, np.broadcast_to(0, shape), self._base)
        for part in parts:  # before a config's sizes are trusted with any memory
            self._check(part)
        tensors = map(self._tensor, parts)
        if parts[0].view.ndim < len(shape):  # each layer's is stored by itself
            return from_layers(tensors, shape, sharding)
        return put(np.asarray(next(tensors), np.float32, order="C"), sharding)

    def fits(self, parameter: str, shape: tuple[int, ...], task: str | None) -> bool:
        """Whether it is there, in this shape."""
        try:
            for part in parts_of(
                self._config, task, parameter, np.broadcast_to(0, shape), self._base
            ):
                self._check(part)
        except NlmError:
            return False
        return True

    def ends_in_pooling_layer(self) -> bool:
        """Training it on in Transformers makes that layer an ordinary block."""
        layers = np.empty((self._config.network.layers, 0))
        for module in filter(lambda name: ".blocks." in name, self._config.modules(None)):
            for leaf in ("bias", "scale" if module.endswith("norm") else "kernel"):
                part = parts_of(self._config, None, f"{module}.{leaf}", layers, self._base)[-1]
                if part.name not in self._places:
                    return False
                stored = self._tensor(part)
                if not np.array_equal(stored, pooling_weights(f"{module}.{leaf}", stored.shape)):
                    return False
        return True

    def _check(self, part: Part) -> None:
        if part.name not in self._places:
            raise NlmError(
                f"{self._paths[0]} lacks the tensor {part.name}.\n"
                "Check that config.json and the weights are of the same model."
            )
        (path, _, shape), (*first, last) = self._places[part.name], part.view.shape
        if shape != (expected := (*first, last * part.shares)):
            raise NlmError(
                f"{path}: {part.name} has shape {shape}, but the config says {expected}."
                "\nCheck that they are of the same model."
            )

    def _tensor(self, part: Part) -> np.ndarray:
        path, stored_name, _ = self._places[part.name]
        # Opened for each tensor, so that the file's mapped pages do not stay in memory.
        with safetensors.safe_open(path, "numpy") as file:
            share = np.split(file.get_tensor(stored_name), part.shares, axis=-1)[part.share]
        return share.T if part.transposed else share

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


def parts_of(
    config: FolderConfig, task: str | None, parameter: str, value: np.ndarray, base: str
) -> list[Part]:
    """Where a parameter is stored: in one tensor, or in one for each layer."""
    modules = config.modules(task)
    module, _, leaf = parameter.rpartition(".")
    if parameter in modules:  # an embedding table is a module of theirs
        module = parameter
    # What Transformers does not have keeps our name.
    if module not in modules or (module != parameter and leaf not in ("kernel", "scale", "bias")):
        return [Part(parameter, value)]
    pattern = f"{modules[module]}.{'bias' if leaf == 'bias' else 'weight'}"
    sharing = [ours for ours, theirs in modules.items() if theirs == modules[module]]
    # T5 numbers two matrices, but not one.
    gated = "_1" if isinstance(config.network, TransformerConfig) and config.network.gated else ""
    transposed = leaf == "kernel" and config.architecture.kernels_transposed
    return [
        Part(
            pattern.format(base=base, layer=layer, gated=gated),
            view.T if transposed else view,
            transposed,
            sharing.index(module),
            len(sharing),
        )
        for layer, view in enumerate(value if ".blocks." in parameter else [value])
    ]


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
        f"{folder} has no model.safetensors.\nIf its download was cut off, run this again with the "
        "network. A pytorch_model.bin is a pickle, which can run code, so it is not read: load it "
        "in Transformers, and save_pretrained writes safetensors."
    )


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise NlmError(
            f"{path} is cut off or damaged ({error}).\nDelete it, and copy or download it again."
        ) from error
