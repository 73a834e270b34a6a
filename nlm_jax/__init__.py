"""A functional Transformer library for JAX.

Its names are imported on first use, so importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nlm_jax.version import __version__

if TYPE_CHECKING:
    from nlm_jax import heap, layers, models, ops, sklearn, tokenizers
    from nlm_jax.api.model import Model, load
    from nlm_jax.api.train import batches, train
    from nlm_jax.errors import NlmError
    from nlm_jax.figures.gallery import figure
    from nlm_jax.layers.activations import capture, edit
    from nlm_jax.tasks.custom import TextTask
    from nlm_jax.training.fit import fit
    from nlm_jax.training.interface import (
        Batch,
        Batches,
        Evaluate,
        Loss,
        Optimizer,
        SparseLoss,
        Tracker,
        Work,
    )
    from nlm_jax.training.run import Run
    from nlm_jax.training.run_folder import RunFolder

__all__ = [
    "Batch",
    "Batches",
    "Evaluate",
    "Loss",
    "Model",
    "NlmError",
    "Optimizer",
    "Run",
    "RunFolder",
    "SparseLoss",
    "TextTask",
    "Tracker",
    "Work",
    "__version__",
    "batches",
    "capture",
    "edit",
    "figure",
    "fit",
    "heap",
    "layers",
    "load",
    "models",
    "ops",
    "sklearn",
    "tokenizers",
    "train",
]

_HOMES = {
    "Model": "api.model",
    "load": "api.model",
    "train": "api.train",
    "batches": "api.train",
    "Run": "training.run",
    "RunFolder": "training.run_folder",
    "Batch": "training.interface",
    "Batches": "training.interface",
    "Evaluate": "training.interface",
    "Loss": "training.interface",
    "Optimizer": "training.interface",
    "SparseLoss": "training.interface",
    "Tracker": "training.interface",
    "Work": "training.interface",
    "fit": "training.fit",
    "figure": "figures.gallery",
    "capture": "layers.activations",
    "edit": "layers.activations",
    "NlmError": "errors",
    "TextTask": "tasks.custom",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
