"""The settings that fit a run to its devices: its kernel, micro-batches and rematerialisation."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from nlm_jax.config.architecture import NetworkConfig, Precision, TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.config.stored import Stored
from nlm_jax.data.batching.batches import SAMPLED_STEPS
from nlm_jax.data.batching.packing import tightest_shape
from nlm_jax.hub import ModelSpec
from nlm_jax.layers.kernel_choice import Choice, choose_kernel
from nlm_jax.planning import memory
from nlm_jax.planning.abstract import abstract_step
from nlm_jax.planning.memory import Load
from nlm_jax.runtime.hardware import Devices
from nlm_jax.runtime.sharding import AnyMesh, abstract_mesh_for, row_devices
from nlm_jax.tasks.batches import TrainingData
from nlm_jax.tasks.task import Task

# The rest allows for the estimate's error, and for fragments that the allocator cannot use.
SHARE_OF_MEMORY = 0.85
ACTIVATIONS_ON_A_CPU = 2**30  # bytes
ONE_ROW_ON_A_CPU = 2**32


def training_config(spec: ModelSpec, config: RunConfig) -> NetworkConfig:
    """Return the base model's config, with a run's dropout, precision and kernel."""
    attention_dropout = config.model.attention_dropout
    # A preset has no dropout of attention weights, unless that is asked for by name.
    if attention_dropout is None and spec.is_trained:
        attention_dropout = config.model.dropout
    return spec.network_config(
        dropout=config.model.dropout,
        attention_dropout=attention_dropout,
        balancing_weight=config.model.balancing_weight,
        z_loss=config.model.z_loss,
        precision=config.train.precision,
        rematerialize=config.train.rematerialize,
        attention_kernel=config.train.attention_kernel,
        matrix_dtype=matrix_dtype(spec, config),
    )


def matrix_dtype(spec: ModelSpec, config: RunConfig) -> Precision:
    """Keep a base that is stored in bfloat16 so under LoRA, which loses nothing."""
    return "bfloat16" if config.train.lora_rank and spec.is_in_bfloat16 else "float32"


def kernel_for(config: RunConfig, spec: ModelSpec, devices: Devices, texts: int = 1) -> Choice:
    """Choose the kernel for training on rows of at most so many texts."""
    network = training_config(spec, apply(config, {"train.attention_kernel": None}))
    if isinstance(network, TransformerConfig):
        network = replace(network, packed=texts > 1, most_texts=texts)
    stacks = memory.stacks_in(network, has_source=spec.config.family == "encoder-decoder")
    return choose_kernel(stacks, devices, config.train.attention_kernel, config.train.deterministic)


def load_of(data: TrainingData, config: RunConfig) -> Load:
    """Describe the heaviest of the first batches, were it also to hold the longest example."""
    sizes = data.train.sizes
    order = data.order(config)
    steps = range(min(config.train.steps or 1, SAMPLED_STEPS))
    heaviest = np.sort(max((sizes[order.batch(step)] for step in steps), key=np.sum))
    heaviest[-1] = length = int(sizes.max())
    rows, _, slots = tightest_shape(heaviest, length, 1, len(heaviest))
    return Load(
        rows,
        length,
        data.task.logit_share(config.train),
        has_source=data.spec.config.family == "encoder-decoder",
        texts=1 if len(heaviest) <= rows else slots,
        models_kept=1 if data.without_folds else 0,
    )


def fitted(
    config: RunConfig,
    data: TrainingData,
    mesh: AnyMesh,
    devices: Devices,
    stored: Stored | None = None,
    asked: RunConfig | None = None,
) -> tuple[RunConfig, str]:
    """Fit a resolved config to the devices, and return it with a line about its attention.

    `stored` is the config.json of a run that has checkpoints. `asked` is the config before it was
    resolved, which tells whether the user turned attention dropout off.
    """
    if stored is not None:
        config = _with_stored_micro_batches(config, stored, devices)
    if config.code.module is not None:  # Its memory is unknown, and `fit` chooses its kernel.
        return apply(config, {"train.accumulate": config.train.accumulate or 1}), ""
    config, line = fitted_to(load_of(data, config), config, data.task, data.spec, mesh, devices)
    if asked and asked.model.attention_dropout is None and config.model.attention_dropout == 0:
        line += " Attention dropout is off, for a fused kernel's sake."
    return config, line


def _with_stored_micro_batches(config: RunConfig, stored: Stored, devices: Devices) -> RunConfig:
    """Keep the micro-batches on the same devices, since dropout's masks depend on them."""
    is_same = stored.get("devices", {}).get("kind") == devices.kind
    if config.train.accumulate or not is_same or stored["mesh"] != vars(config.mesh):
        return config
    if "train.accumulate" not in stored["automatic"]:
        return config
    return apply(config, {"train.accumulate": stored["train"]["accumulate"]})


def fitted_to(
    load: Load, config: RunConfig, task: Task, spec: ModelSpec, mesh: AnyMesh, devices: Devices
) -> tuple[RunConfig, str]:
    """Choose the kernel and the step's division for a load, and say which kernel and why."""
    choice = kernel_for(config, spec, devices, load.texts)
    config = apply(config, {"train.attention_kernel": choice.kernel})
    if "train.accumulate" in task.settings:
        config = _fastest_that_fits(load, config, task, spec, mesh, devices)
    else:
        config = apply(config, {"train.accumulate": 1, "train.rematerialize": "cheap"})
    return config, choice.describe()


def _fastest_that_fits(
    load: Load, config: RunConfig, task: Task, spec: ModelSpec, mesh: AnyMesh, devices: Devices
) -> RunConfig:
    """Choose the fastest settings under which a step fits, or the smallest step if none does."""
    rows = math.ceil(load.rows / row_devices(mesh))

    @cache
    def state() -> memory.RunArrays:
        outline = abstract_mesh_for(devices, *mesh.shape.values())
        module = task.build(spec, training_config(spec, config), outline)
        return memory.RunArrays.of(abstract_step(module, task.loss, config, outline, devices))

    def share_needed(candidate: RunConfig) -> float:
        network = training_config(spec, candidate)
        if devices.memory is None:
            parts = candidate.train.accumulate or 1
            limit = ONE_ROW_ON_A_CPU if parts >= rows else ACTIVATIONS_ON_A_CPU
            return memory.activations(candidate, network, load, mesh) / limit
        needed = memory.estimate(candidate, network, load, state(), mesh, devices)
        return needed.in_a_step / (SHARE_OF_MEMORY * devices.memory)

    reduces_each_part = mesh.shape["fsdp"] > 1 and not state().can_gather
    tried = []
    for settings in _fastest_first(config, spec.network, rows, reduces_each_part):
        candidate = apply(config, settings)
        tried.append((share_needed(candidate), candidate))
        if tried[-1][0] <= 1:
            return candidate
    return min(tried, key=lambda each: each[0])[1]


def _fastest_first(
    config: RunConfig, network: NetworkConfig, rows: int, reduces_each_part: bool
) -> Iterator[dict[str, Any]]:
    """Yield micro-batches before a second forward pass, unless each reduces its gradients."""
    train = config.train
    # At most one row in thirty is left empty.
    dividing = [parts for parts in range(1, rows + 1) if -rows % parts <= rows / 30]
    modes: list[Any] = ["cheap", True] if isinstance(network, TransformerConfig) else ["cheap"]
    modes = modes if train.rematerialize is None else [train.rematerialize]
    for mode in modes:
        counts = [1] if reduces_each_part and mode != modes[-1] else dividing
        for parts in [train.accumulate] if train.accumulate else counts:
            yield {"train.accumulate": parts, "train.rematerialize": mode}
