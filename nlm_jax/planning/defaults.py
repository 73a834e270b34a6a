"""Values for the settings that were left automatic, from the model, the data and the machine."""

import math
from typing import Any

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import EVAL_SHARE, RunConfig
from nlm_jax.config.settings import OPTIMIZER, apply, automatic_settings
from nlm_jax.errors import NlmError, listing, suggestion
from nlm_jax.hub import ModelSpec
from nlm_jax.planning.device_settings import kernel_for
from nlm_jax.runtime.hardware import Devices
from nlm_jax.runtime.sharding import AnyMesh, row_devices
from nlm_jax.tasks.base.job import Defaults, Job
from nlm_jax.tasks.base.task import Task
from nlm_jax.training.config import usual_log_interval
from nlm_jax.training.optimizers import usual_settings

PARTIAL_LR = 1e-3  # a head alone, or LoRA, has few parameters and all of them new
ON_AN_ACCELERATOR = 8192  # tokens in a step, which keep its matmul units busy
PLENTY = 1000  # steps
PATIENCE = 5
LONGEST_EVAL_INTERVAL = 5000  # an epoch of a large corpus can take days


def resolve(config: RunConfig, job: Job, mesh: AnyMesh, devices: Devices) -> RunConfig:
    """Give a value to each automatic setting, but for those of `device_settings.fitted`."""
    automatic = automatic_settings(config)
    config = with_usual_optimizer(config, job.task, job.start)
    advice, metrics = job.advice(config), job.metric_names
    if config.train.metric not in (None, *metrics):
        metric = str(config.train.metric)
        raise NlmError(f"train.metric is {metric}. {suggestion(metric, metrics)}")
    is_partial = config.train.freeze or config.train.lora_rank
    growth = _batch_growth(config, job, advice, devices)
    lr = PARTIAL_LR if is_partial else advice.settings["optim.lr"]
    lr *= math.sqrt(growth)  # Adam's rule (Malladi et al. 2022)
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
    return for_a_fused_kernel(apply(config, values), job.start, devices)


def with_usual_optimizer(config: RunConfig, task: Task, start: ModelSpec) -> RunConfig:
    if start.is_trained or config.code.optimizer or OPTIMIZER in config.given:
        return config
    return apply(config, {OPTIMIZER: task.optimizer_from_scratch})


def _batch_growth(asked: RunConfig, job: Job, advice: Defaults, devices: Devices) -> int:
    """Double a task's usual batch to fill accelerators, while its usual epochs have many steps.

    The growth ignores `train.epochs`, so that steps stay in proportion to epochs. A stated rate or
    number of steps was meant for the usual batch, which it therefore keeps.
    """
    train = asked.train
    stated = train.batch_size, train.batch_tokens, train.steps, asked.optim.lr, asked.code.optimizer
    if devices.platform == "cpu" or advice.most_growth == 1 or any(stated):
        return 1
    size = advice.settings["train.batch_size"]
    to_fill = ON_AN_ACCELERATOR * devices.count / (size * job.sizes.mean())
    steps = advice.epochs[0] * len(job.sizes) / size
    most = min(advice.most_growth, to_fill, steps / max(advice.fewest_steps, PLENTY))
    return 2 ** max(0, math.floor(math.log2(most)))


def for_a_fused_kernel(config: RunConfig, start: ModelSpec, devices: Devices) -> RunConfig:
    """Turn off a trained model's attention dropout, if that alone keeps it from a fused kernel."""
    is_stated = (config.model.dropout, config.model.attention_dropout) != (None, None)
    has_dropout = start.is_trained and getattr(start.config.network, "attention_dropout", False)
    if is_stated or not has_dropout or config.train.recipe == "plain":
        return config
    without = apply(config, {"model.attention_dropout": 0.0})
    return config if kernel_for(without, start, devices).kernel == "blockwise" else without


def _eval_interval(per_epoch: int, steps: int) -> int:
    """Four points or more for the curves, and at the end of each epoch if that is not too often."""
    if steps < 4 * per_epoch:
        interval = math.ceil(steps / (4 if steps < 2 * per_epoch else 2 * round(steps / per_epoch)))
    else:
        interval = per_epoch * math.ceil(max(10, steps / 20) / per_epoch)
    return min(interval, max(LONGEST_EVAL_INTERVAL, steps // 100))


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
