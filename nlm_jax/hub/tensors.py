"""Safetensors files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from nlm_jax.errors import NlmError


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as the format names it, such as BF16

    def read(self) -> np.ndarray:
        # Opened for each tensor, so that the file's mapped pages do not stay in memory.
        with safetensors.safe_open(self.path, "numpy") as file:
            return file.get_tensor(self.name)


def tensors_in(path: Path) -> list[Stored]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return [Stored(path, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise NlmError(
            f"{path} is cut off or damaged ({error}).\nDelete it, and copy or download it again."
        ) from error


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library leaves it to its owner alone.
