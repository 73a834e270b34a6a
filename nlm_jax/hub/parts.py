"""Where each of our parameters is among a folder's tensors, by an architecture's table."""

from typing import NamedTuple

import numpy as np

from nlm_jax.hub.model_config import FolderConfig


class Part(NamedTuple):
    """A parameter, or its slice for one layer or expert. It is a tensor, or a share of one."""

    name: str
    shape: tuple[int, ...]  # as we have it
    at: tuple[int, ...] = ()  # its index in the parameter
    transposed: bool = False
    share: int = 0
    shares: int = 1
    is_row: bool = False  # a vector that is stored as a matrix of one row
    offset: float = 0.0  # by which ours is larger
    is_absent: bool = False

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor. Shares lie side by side along what is our last axis."""
        joined = (*self.shape[:-1], *(size * self.shares for size in self.shape[-1:]))
        stored = joined[::-1] if self.transposed else joined
        return (1, *stored) if self.is_row else stored

    def taken_from(self, tensor: np.ndarray) -> np.ndarray:
        whole = tensor.T if self.transposed else tensor[0] if self.is_row else tensor
        share = np.split(whole, self.shares, axis=-1)[self.share] if self.shares > 1 else whole
        return share.astype(np.float32) + self.offset if self.offset else share

    def tensor_of(self, shares: list[np.ndarray]) -> np.ndarray:
        whole = np.concatenate(shares, axis=-1) if len(shares) > 1 else shares[0]
        whole = whole - self.offset if self.offset else whole
        return whole.T if self.transposed else whole[None] if self.is_row else whole


def parts_of(
    config: FolderConfig, task: str | None, parameter: str, shape: tuple[int, ...], base: str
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
            shares=len(sharing),
            offset=table.norm_offset if leaf == "scale" else 0.0,
            is_absent=name in absent,
        )
        for index in np.ndindex(shape[: len(axes)])
    ]
