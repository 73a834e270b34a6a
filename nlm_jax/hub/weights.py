"""A folder's tensors read as our parameters, whose places its architecture's table gives."""

import copy
import hashlib
import shutil
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json
from nlm_jax.hub.adapters import Adapter
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.tensors import Stored, tensors_in
from nlm_jax.runtime.sharding import from_layers, put

Shape = tuple[int, ...]


class Part(NamedTuple):
    """A parameter, or its slice for one layer or expert. It is a tensor, or a share of one."""

    name: str
    shape: Shape  # as we have it
    at: tuple[int, ...] = ()  # its index in the parameter
    transposed: bool = False
    share: int = 0
    shares: tuple[int, ...] = (1,)  # their widths, in any unit
    turns: int = 1  # which the shares take, as they do head by head in GPT-NeoX
    is_row: bool = False  # a vector that is stored as a matrix of one row
    offset: float = 0.0  # by which ours is larger
    is_absent: bool = False

    @property
    def stored_shape(self) -> Shape:
        """The shape of the whole tensor. Shares lie side by side along what is our last axis."""
        last = (size * sum(self.shares) // self.shares[self.share] for size in self.shape[-1:])
        joined = (*self.shape[:-1], *last)
        stored = joined[::-1] if self.transposed else joined
        return (1, *stored) if self.is_row else stored

    def columns(self, width: int) -> Int[np.ndarray, " own"]:
        """Return where this share lies on the last axis of a whole tensor of this width."""
        unit = width // (self.turns * sum(self.shares))
        owners = np.repeat(np.arange(len(self.shares)), unit * np.array(self.shares))
        return np.flatnonzero(np.tile(owners, self.turns) == self.share)

    def taken_from(self, tensor: np.ndarray) -> np.ndarray:
        share = tensor.T if self.transposed else tensor[0] if self.is_row else tensor
        if len(self.shares) > 1:
            share = share[..., self.columns(share.shape[-1])]
        return share.astype(np.float32) + self.offset if self.offset else share

    def tensor_of(self, shares: list[np.ndarray]) -> np.ndarray:
        whole = shares[0]
        if len(shares) > 1:
            by_turn = [share.reshape(*share.shape[:-1], self.turns, -1) for share in shares]
            whole = np.concatenate(by_turn, axis=-1).reshape(*whole.shape[:-1], -1)
        whole = whole - self.offset if self.offset else whole
        return whole.T if self.transposed else whole[None] if self.is_row else whole


def parts_of(
    config: FolderConfig, task: str | None, parameter: str, shape: Shape, base: str
) -> list[Part]:
    """Return one part, or one for each layer, or for each expert of each layer."""
    table = config.architecture
    modules = config.modules(task)
    if parameter in table.rows:
        return [Part(table.rows[parameter], shape, is_row=True)]
    module, _, leaf = parameter.rpartition(".")
    if parameter in modules:  # an embedding table is a module of theirs
        module = parameter
    # What Transformers does not have keeps our name.
    if module not in modules or (module != parameter and leaf not in ("kernel", "scale", "bias")):
        return [Part(parameter, shape)]
    pattern = f"{modules[module]}.{'bias' if leaf == 'bias' else 'weight'}"
    sharing = [ours for ours, theirs in modules.items() if theirs == modules[module]]
    is_interleaved = table.interleaves_heads and len(sharing) > 1
    # T5 numbers two matrices, but not one.
    gated = "_1" if getattr(config.network, "gated", False) else ""
    absent = [name.format(base=base) for name in table.absent]
    axes = ["layer"] if ".blocks." in parameter else []
    if "{expert}" in pattern:
        axes.append("expert")
    return [
        Part(
            name := pattern.format(base=base, gated=gated, **dict(zip(axes, index, strict=True))),
            shape[len(axes) :],
            index,
            transposed=leaf == "kernel" and (table.kernels_transposed or not axes),
            share=sharing.index(module),
            shares=tuple(_width_of(each, config.network) for each in sharing),
            turns=getattr(config.network, "heads", 1) if is_interleaved else 1,
            offset=table.norm_offset if leaf == "scale" else 0.0,
            is_absent=name in absent,
        )
        for index in np.ndindex(shape[: len(axes)])
    ]


def _width_of(module: str, network: Any) -> int:
    """Return a module's width beside those that share its tensor. Grouped keys are narrower."""
    return network.heads // network.key_heads if module.endswith(".query") else 1


class Weights:
    """The tensors of a folder, read one at a time. An adapter's updates are added as they are."""

    def __init__(self, folder: Path, config: FolderConfig, adapter: Adapter | None = None) -> None:
        self._config = config
        self.adapter = adapter
        table = config.architecture
        self._paths = _weight_files(folder)
        tensors = (tensor for path in self._paths for tensor in tensors_in(path))
        self._places = {_modern(t.name) if table.modules else t.name: t for t in tensors}
        has_prefix = any(name.startswith(table.prefix) for name in self._places)
        self._base = base = table.prefix if has_prefix else ""
        for name, others in table.stored_as.items():
            names = (other.format(base=base) for other in others)
            if found := [self._places[other] for other in names if other in self._places]:
                self._places[name.format(base=base)] = found[0]
        within = "encoder." if config.family == "encoder" else ""
        self._tokens = self._parts(f"{within}embeddings.tokens")[0].name
        self._output = self._places.get(table.output_table)
        if self._output and config.says_tied:
            self._places.setdefault(self._tokens, self._output)
        self._updates = {} if adapter is None else self._adapted(adapter)

    def _adapted(self, adapter: Adapter) -> dict[str, str]:
        """Take its whole tensors, and give its name for each tensor that it updates."""
        table = self._config.architecture

        def here(name: str) -> str:
            bare = self._base + name.removeprefix(table.prefix)
            return bare if name.startswith(table.prefix) or bare in self._places else name

        whole = {here(n): t for n, t in adapter.whole.items()}
        tables = whole.keys() & {self._tokens, table.output_table}
        for name in tables & self._places.keys():
            if (shape := whole[name].shape) != self._places[name].shape:
                adapter.refuse(f"it has a vocabulary of {shape[0]:,}, with added tokens")
        if self._config.says_tied and tables:  # PEFT trains a copy of each, and so unties them.
            self._places.setdefault(table.output_table, self._places[self._tokens])
        self._places |= whole
        self._output = self._places.get(table.output_table)
        updates = {here(f"{module}.weight"): module for module in adapter.modules}
        # An update of a table, or of a tensor that is tied to one, would be lost or counted twice.
        copies = {n.format(base=self._base) for names in table.stored_as.values() for n in names}
        tied = copies | {self._tokens} | ({table.output_table} if self._config.says_tied else set())
        if shared := sorted((updates.keys() & tied) | (whole.keys() & copies)):
            adapter.refuse(f"it updates {listing(shared, 3)}, which is tied to the embeddings")
        if lost := sorted(updates.keys() - self._places.keys()):
            raise NlmError(
                f"{adapter.folder} updates {listing(lost, 3)}, which is not a layer of "
                f"{adapter.base} that can be adapted.\nCheck that this is the adapter's base."
            )
        return updates

    @property
    def has_output_table(self) -> bool:
        return self._output is not None

    def has_own_output_table(self) -> bool:
        """Say whether a tied table differs from the embeddings, so that Transformers keeps it."""
        if self._output is None or self._places.get(self._tokens) in (None, self._output):
            return False
        return not np.array_equal(self._output.read(), self._places[self._tokens].read())

    def has_output_bias(self) -> bool:
        """Say whether the logits have a bias. BART stores zeros, and Marian a real one."""
        stored = self._places.get(self._config.architecture.rows.get("logits.bias", ""))
        return stored is not None and bool(stored.read().any())

    @property
    def names(self) -> list[str]:
        return list(self._places)

    @property
    def are_bfloat16(self) -> bool:
        matrices = (t for t in self._places.values() if len(t.shape) > 1 and min(t.shape) > 1)
        return not self._updates and all(tensor.dtype == "BF16" for tensor in matrices)

    @property
    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._paths)

    def _parts(self, parameter: str, shape: Shape = (), task: str | None = None) -> list[Part]:
        return parts_of(self._config, task, parameter, shape, self._base)

    def holds(self, parameter: str, task: str | None = None) -> bool:
        """Say whether a parameter outside the blocks is there, under a task's names."""
        return self._parts(parameter, (), task)[0].name in self._places

    def read(self, parameter: str, like: jax.ShapeDtypeStruct, task: str | None) -> Array:
        """Read one of our parameters, such as `encoder.stack.blocks.attention.query.kernel`."""
        parts = self._parts(parameter, like.shape, task)
        for part in parts:  # before a config's sizes are trusted with any memory
            self._check(part)
        if not parts[0].at:
            return put(np.asarray(self._value(parts[0]), like.dtype, order="C"), like.sharding)
        by_layer = (list(some) for _, some in groupby(parts, lambda part: part.at[0]))
        layers = (
            np.stack(list(map(self._value, some))) if some[0].at[1:] else self._value(some[0])
            for some in by_layer
        )
        return from_layers(layers, like)

    def fits(self, parameter: str, shape: Shape, task: str | None = None) -> bool:
        """Say whether a parameter is there, in this shape."""
        try:
            for part in self._parts(parameter, shape, task):
                self._check(part)
        except NlmError:
            return False
        return True

    def slice_of(self, parameter: str, *at: int) -> np.ndarray | None:
        """Read a parameter of one layer or expert, in whatever shape it has, if it is there."""
        part = self._parts(parameter, tuple(index + 1 for index in at))[-1]
        return self._value(part) if part.name in self._places else None

    def unused(self, shapes: dict[str, Shape], task: str | None, layers: int) -> list[str]:
        """Name the tensors of the first `layers` blocks that none of these parameters reads.

        A head may be left behind, but in the folder of a user's module every tensor counts.
        """
        if self._config.module_class:
            needed = set(self._places)
        else:
            needed = {name for name in self._places if ".blocks." in name}
            for module in filter(lambda name: ".blocks." in name, self._config.modules(task)):
                for leaf in ("kernel", "bias"):
                    needed |= {p.name for p in self._parts(f"{module}.{leaf}", (layers, 1), task)}
        used = {p.name for name, shape in shapes.items() for p in self._parts(name, shape, task)}
        return sorted((needed & self._places.keys()) - used)

    def _check(self, part: Part) -> None:
        if part.is_absent:
            return
        if (stored := self._places.get(part.name)) is None:
            raise NlmError(
                f"{self._paths[0]} lacks the tensor {part.name}.\n"
                "Check that config.json and the weights are of the same model."
            )
        if stored.shape != part.stored_shape:
            raise NlmError(
                f"{stored.path}: {part.name} has shape {stored.shape}, but the config says "
                f"{part.stored_shape}.\nCheck that they are of the same model."
            )

    def _value(self, part: Part) -> np.ndarray:
        if part.is_absent:
            return np.full(part.shape, part.name.endswith("weight"), np.float32)
        tensor = self._places[part.name].read()
        if self.adapter and part.name in self._updates:
            tensor = self.adapter.updated(self._updates[part.name], tensor, part.transposed)
        return part.taken_from(tensor)

    def copied_to(self, folder: Path) -> "Weights":
        """Copy the files into a folder, and return weights that are read from there."""
        factors = self.adapter.factors if self.adapter else {}
        paths = {tensor.path for tensor in (*self._places.values(), *factors.values())}
        copies = {old: shutil.copyfile(old, folder / f"weights-{n}") for n, old in enumerate(paths)}

        def moved(tensors: dict[str, Stored]) -> dict[str, Stored]:
            return {name: t._replace(path=copies[t.path]) for name, t in tensors.items()}

        other = copy.copy(self)
        other._places = moved(self._places)
        if self.adapter:
            other.adapter = copy.copy(self.adapter)
            other.adapter.factors = moved(factors)
        return other

    def fingerprint(self) -> str:
        """Return a digest of the files as they were when it was first asked for."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        """A digest of samples from all over the files, which may be too large to read whole."""
        digest = hashlib.sha256()
        for path in [*self._paths, *(self.adapter.files if self.adapter else ())]:
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // 256, 4096)):
                    file.seek(start)
                    digest.update(file.read(4096))
        return digest.hexdigest()


def _modern(name: str) -> str:
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias")


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists() and (shards := read_json(index).get("weight_map")):
        return sorted({folder / Path(name).name for name in shards.values()})
    raise NlmError(
        f"{folder} has no model.safetensors.\nIf its download was cut off, run this again with the "
        "network. A pytorch_model.bin is a pickle, which can run code, so it is not read: load it "
        "in Transformers, whose save_pretrained writes safetensors. For a model on the hub, "
        "huggingface.co/spaces/safetensors/convert makes a conversion that is then found here."
    )
