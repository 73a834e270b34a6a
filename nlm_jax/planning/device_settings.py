"""The settings that fit a run to its devices: its kernel, micro-batches and rematerialisation."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.hub import ModelSpec
from nlm_jax.layers.kernel_choice import Choice, choose_kernel
from nlm_jax.planning import memory
from nlm_jax.runtime.hardware import Devices
from nlm_jax.runtime.sharding import AnyMesh, abstract_mesh_for, row_devices
from nlm_jax.tasks.base.job import Load, training_config
from nlm_jax.tasks.base.task import Task

# The rest allows for the estimate's error, and for fragments that the allocator cannot use.
SHARE_OF_MEMORY = 0.85
ACTIVATIONS_ON_A_CPU = 2**30  # bytes
ONE_ROW_ON_A_CPU = 2**32


def kernel_for(config: RunConfig, start: ModelSpec, devices: Devices, texts: int = 1) -> Choice:
    """Choose the kernel for training on rows of at most so many texts."""
    network = training_config(start, apply(config, {"train.attention_kernel": None}))
    if isinstance(network, TransformerConfig):
        network = replace(network, packed=texts > 1, most_texts=texts)
    stacks = memory.stacks_in(network, has_source=start.config.family == "encoder-decoder")
    return choose_kernel(stacks, devices, config.train.attention_kernel, config.train.deterministic)


def fitted(
    config: RunConfig, task: Task, start: ModelSpec, load: Load, mesh: AnyMesh, devices: Devices
) -> RunConfig:
    """Choose the fastest settings under which a step fits, or the smallest step if none does."""
    kernel = kernel_for(config, start, devices, load.texts).kernel
    config = apply(config, {"train.attention_kernel": kernel})
    if "train.accumulate" not in task.settings:
        return apply(config, {"train.accumulate": 1, "train.rematerialize": "cheap"})
    rows = math.ceil(load.rows / row_devices(mesh))

    @cache
    def state() -> memory.RunArrays:
        outline, ids = abstract_mesh_for(devices, *mesh.shape.values()), np.ones((1, 1), np.int32)
        sketch = task.sketch(start, training_config(start, config), outline, ids, config.train)
        return memory.RunArrays.of(
            memory.abstract_step(sketch.model, sketch, config, outline, devices)
        )

    def share_needed(candidate: RunConfig) -> float:
        network, parts = training_config(start, candidate), candidate.train.accumulate or 1
        if devices.memory is None:
            limit = ONE_ROW_ON_A_CPU if parts >= rows else ACTIVATIONS_ON_A_CPU
            return memory.activations(candidate, network, load, mesh) / limit
        needed = memory.estimate(candidate, network, load, state(), mesh, devices)
        return needed.in_a_step / (SHARE_OF_MEMORY * devices.memory)

    reduces_each_part = mesh.shape["fsdp"] > 1 and not state().can_gather
    tried = []
    for settings in _fastest_first(config, start.config.network, rows, reduces_each_part):
        candidate = apply(config, settings)
        tried.append((share_needed(candidate), candidate))
        if tried[-1][0] <= 1:
            return candidate
    return min(tried, key=lambda each: each[0])[1]


def _fastest_first(
    config: RunConfig, network: NetworkConfig, rows: int, reduces_each_part: bool
) -> Iterator[dict[str, Any]]:
    """Micro-batches cost less than a second forward pass, unless each reduces its gradients."""
    train = config.train
    # At most one row in thirty is left empty.
    dividing = [parts for parts in range(1, rows + 1) if -rows % parts <= rows / 30]
    modes: list[Any] = ["cheap", True] if isinstance(network, TransformerConfig) else ["cheap"]
    modes = modes if train.rematerialize is None else [train.rematerialize]
    for mode in modes:
        counts = [1] if reduces_each_part and mode != modes[-1] else dividing
        for parts in [train.accumulate] if train.accumulate else counts:
            yield {"train.accumulate": parts, "train.rematerialize": mode}
