"""A functional Transformer library for JAX.

Its names are imported on first use, so importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlm_jax import heap, layers, models, ops, sklearn, tokenizers
    from nlm_jax.api.model import Model, load
    from nlm_jax.api.train import train
    from nlm_jax.errors import NlmError
    from nlm_jax.figures.gallery import figure
    from nlm_jax.layers.activations import capture, edit
    from nlm_jax.tasks.custom import TextTask
    from nlm_jax.training.fit import fit

__version__ = "0.1.0"
__all__ = [
    "Model",
    "NlmError",
    "TextTask",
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
    "train": "api.run",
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
    return [*__all__, "__version__"]
