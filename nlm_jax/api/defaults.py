"""Values for the settings that were left automatic, from the model, the data and the machine."""

import math
from typing import Any

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import EVAL_SHARE, RunConfig
from nlm_jax.config.settings import OPTIMIZER, apply, automatic_settings
from nlm_jax.errors import NlmError, listing, suggestion
from nlm_jax.hardware import Devices, present_devices
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.layers.kernel_choice import Choice, choose_kernel
from nlm_jax.models.cost import block_activation_bytes, block_weights
from nlm_jax.sharding import AnyMesh, row_devices
from nlm_jax.tasks.base.job import Advice, Job, training_config
from nlm_jax.tasks.base.task import Task
from nlm_jax.training.optimizers import usual_settings
from nlm_jax.training.schedule import usual_log_interval

PARTIAL_LR = 1e-3  # a head alone, or LoRA, has few parameters and all of them new
ON_AN_ACCELERATOR = 8192  # tokens in a step, which keep its matmul units busy
PLENTY = 1000  # steps
MOST_LR_GROWTH = 2
PATIENCE = 5
LONGEST_EVAL_INTERVAL = 5000  # an epoch of a large corpus can take days


def resolve(
    config: RunConfig, job: Job, mesh: AnyMesh, devices: Devices | None = None
) -> RunConfig:
    """The config with a value for each automatic setting, on these devices or those present."""
    devices = devices or present_devices()
    automatic = automatic_settings(config)
    config = with_usual_optimizer(config, job.task, job.start)
    advice, metrics = job.advice(config), job.metric_names
    if config.train.metric not in (None, *metrics):
        metric = str(config.train.metric)
        raise NlmError(f"train.metric is {metric}. {suggestion(metric, metrics)}")
    is_partial = config.train.freeze or config.train.lora_rank
    growth = _batch_growth(config, job, advice, devices)
    lr = PARTIAL_LR if is_partial else advice.settings["optim.lr"]
    lr *= min(math.sqrt(growth), MOST_LR_GROWTH)  # Adam's rule (Malladi et al. 2022)
    advised = advice.settings | usual_settings(config.optim, lr, advice.settings["optim.beta2"])
    advised |= {key: growth * advised[key] for key in advised if key.startswith("train.batch_")}
    if config.code.optimizer:
        advised = {key: v for key, v in advised.items() if not key.startswith("optim.")}
    advised = {key: value for key, value in advised.items() if key in automatic}
    if config.train.batch_size or config.train.batch_tokens:
        advised = {key: v for key, v in advised.items() if not key.startswith("train.batch_")}
    config = apply(config, advised)
    check_mesh(config, job.start.config.network, mesh)

    train, order, (usual, most) = config.train, job.order(config), advice.epochs
    per_epoch = order.steps_per_epoch
    epochs = train.epochs or min(max(usual, math.ceil(advice.fewest_steps / per_epoch)), most)
    steps = train.steps or math.ceil(epochs * per_epoch)
    values: dict[str, Any] = {
        "model.name": job.start.name,
        "data.max_length": job.max_length,
        "train.epochs": train.epochs if train.steps else epochs,
        "train.steps": steps,
        "data.eval_share": EVAL_SHARE if config.data.eval_share is None else config.data.eval_share,
        "train.class_weights": train.class_weights or "none",
        "train.keep_best": train.keep_best is not False,
        "train.patience": PATIENCE if train.patience is None else train.patience,
        "train.precision": train.precision or devices.precision,
        "train.metric": train.metric or metrics[0],
        "train.eval_every": train.eval_every or _eval_interval(per_epoch, steps),
        "train.log_every": train.log_every or usual_log_interval(steps),
        "mesh.data": mesh.shape["data"],
    }
    parts = fitting(
        config,
        job.start.config.network,
        job.activation_bytes(),
        order.batch_size,
        mesh,
        devices,
    )
    return with_kernel(apply(config, values | parts), job.start, devices)


def with_usual_optimizer(config: RunConfig, task: Task, start: Blueprint) -> RunConfig:
    if start.is_trained or config.code.optimizer or OPTIMIZER in config.given:
        return config
    return apply(config, {OPTIMIZER: task.optimizer_from_scratch})


def _batch_growth(config: RunConfig, job: Job, advice: Advice, devices: Devices) -> int:
    """A task's usual batch suits a CPU. It doubles to fill accelerators, while steps are plenty."""
    train, is_transformer = config.train, isinstance(job.start.config.network, TransformerConfig)
    if devices.platform == "cpu" or train.batch_size or train.batch_tokens or not is_transformer:
        return 1
    usual = advice.settings
    tokens = usual.get("train.batch_tokens") or usual["train.batch_size"] * job.sizes.mean()
    steps = (train.epochs or advice.epochs[0]) * job.sizes.sum() / tokens
    most = min(ON_AN_ACCELERATOR * devices.count / tokens, steps / max(advice.fewest_steps, PLENTY))
    return 2 ** max(0, math.floor(math.log2(most)))


def with_kernel(config: RunConfig, start: Blueprint, devices: Devices) -> RunConfig:
    return apply(config, {"train.attention_kernel": kernel_for(config, start, devices).kernel})


def kernel_for(config: RunConfig, start: Blueprint, devices: Devices) -> Choice:
    model = training_config(start, apply(config, {"train.attention_kernel": None}))
    return choose_kernel(model, devices, config.train.attention_kernel)


def _eval_interval(per_epoch: int, steps: int) -> int:
    """Four points or more for the curves, and at the end of each epoch if that is not too often."""
    if steps < 4 * per_epoch:
        interval = math.ceil(steps / (4 if steps < 2 * per_epoch else 2 * round(steps / per_epoch)))
    else:
        interval = per_epoch * math.ceil(max(10, steps / 20) / per_epoch)
    return min(interval, max(LONGEST_EVAL_INTERVAL, steps // 100))


def fitting(
    config: RunConfig,
    model: NetworkConfig,
    example_bytes: float,
    batch_size: int,
    mesh: AnyMesh,
    devices: Devices,
) -> dict[str, Any]:
    """Enough micro-batches for each to fit in memory. Long texts on a laptop need several.

    Blocks are run twice only where even the smallest micro-batch would not fit, where the weights
    that each block gathers from its shards would not, or where each micro-batch would otherwise
    have to reduce its gradients.
    """
    train, budget, tensor = config.train, devices.activation_budget, mesh.shape["tensor"]
    is_halved = devices.platform != "cpu" and (train.precision or devices.precision) == "bfloat16"
    for_one = example_bytes / tensor / (1 + is_halved)
    rows = math.ceil(batch_size / row_devices(mesh))
    parts = train.accumulate or _dividing(rows, for_one * rows / budget)
    too_large = for_one * max(1, rows / parts) > 2 * budget
    if mesh.shape["fsdp"] > 1:
        weights = block_weights(model) / tensor
        reduces_often = not (parts == 1 or train.accumulate or devices.holds_unsharded(weights))
        too_large |= reduces_often or 2 * weights > budget
    usual = True if too_large else "cheap"
    rematerialize = usual if train.rematerialize is None else train.rematerialize
    if rematerialize is True and isinstance(model, TransformerConfig) and not train.accumulate:
        inputs = 4 * model.width * (1 + is_halved) * tensor / block_activation_bytes(model, 1)
        parts = _dividing(rows, for_one * min(1, inputs + 1 / model.layers) * rows / budget)
    return {"train.accumulate": parts, "train.rematerialize": rematerialize}


def _dividing(rows: int, at_least: float) -> int:
    """A number of micro-batches into which the rows go with at most one in thirty left empty."""
    counts = range(math.ceil(at_least), rows)
    return next((parts for parts in counts if -rows % parts <= rows / 30), rows)


def check_mesh(config: RunConfig, model: NetworkConfig, mesh: AnyMesh) -> None:
    """Packing lets any number of examples fill the rows, but a device with none is idle."""
    size, devices, tensor = config.train.batch_size, row_devices(mesh), mesh.shape["tensor"]
    if size and size < devices:
        console.warn(
            f"train.batch_size is {size}, but {devices} devices share each batch, so some are "
            f"idle.\nSet it to {devices}, {2 * devices} or any other number from {devices} up; or "
            f"make mesh.data x mesh.fsdp at most {size}."
        )
    if isinstance(model, TransformerConfig) and model.heads % tensor:
        fitting = (n for n in range(1, mesh.size + 1) if model.heads % n == mesh.size % n == 0)
        raise NlmError(
            f"mesh.tensor is {tensor}, which does not divide the model's {model.heads} heads.\n"
            f"Set it to one of {listing(fitting)}."
        )
