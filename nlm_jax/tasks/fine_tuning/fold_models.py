"""The models of cross-validation, kept on disk until the report has explained their mistakes."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from nlm_jax.parameters import join_parameters, split_parameters


class FoldModels:
    def __init__(self) -> None:
        self._scratch = TemporaryDirectory()
        self._outlines: dict[int, tuple[Any, Any, list[tuple[Any, Any]]]] = {}

    def __contains__(self, fold: int) -> bool:
        """A fold that had finished before the run resumed is not here."""
        return fold in self._outlines

    def __setitem__(self, fold: int, model: Any) -> None:
        graph, parameters = split_parameters(model)
        arrays, tree = jax.tree.flatten(parameters)
        np.savez(self._file(fold), *arrays)
        self._outlines[fold] = graph, tree, [(array.dtype, array.sharding) for array in arrays]

    def __getitem__(self, fold: int) -> Any:
        graph, tree, kinds = self._outlines[fold]
        with np.load(self._file(fold)) as stored:
            each = zip(stored.values(), kinds, strict=True)
            # NumPy's format has no name for bfloat16.
            arrays = [jax.device_put(array.view(dtype), place) for array, (dtype, place) in each]
        return join_parameters(graph, jax.tree.unflatten(tree, arrays))

    def _file(self, fold: int) -> Path:
        return Path(self._scratch.name, f"{fold}.npz")
