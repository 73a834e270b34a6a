"""`nlm models`: the architectures that load and the presets, with what each can do."""

from typing import Any

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.presets import BY_FAMILY
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.architectures.table import Architecture
from nlm_jax.tasks import all_tasks
from nlm_jax.tokenizers.classes import BY_MODEL_TYPE


def zoo() -> list[dict[str, Any]]:
    """List each architecture and preset, with the `tasks` that `nlm train` takes it for."""
    architectures = [
        {"kind": "architecture", "name": name, "family": table.family}
        | {"tasks": _tasks_of(name, table), "paper": table.paper}
        for name, table in PUBLISHED.items()
    ]
    presets = [
        {"kind": "preset", "name": name, "family": family}
        | {"tasks": _tasks_for(family, type(shape)), "layers": shape.layers, "width": shape.width}
        for family, some in BY_FAMILY.items()
        for name, shape in some.items()
    ]
    return architectures + presets


def _tasks_for(family: str, network: type[NetworkConfig]) -> list[str]:
    tasks = (task for task in all_tasks() if task.name != "distill")  # which trains a classifier
    return [t.name for t in tasks if t.family == family and issubclass(network, t.network)]


def _tasks_of(name: str, table: Architecture) -> list[str]:
    heads = table.under_a_head().heads if table.classifier else table.heads
    own = [task for task in _tasks_for(table.family, TransformerConfig) if task not in HEADS]
    if BY_MODEL_TYPE.get(name) != "T5":  # No other tokenizer has sentinels.
        own = [task for task in own if task != "denoise"]
    return [*(task for task in HEADS if task in heads), *own]
