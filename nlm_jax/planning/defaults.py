"""A run's settings: the refusal of those that cannot work, and values for the automatic ones."""

import math
from typing import Any

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import EVAL_SHARE, PATIENCE, RunConfig
from nlm_jax.config.settings import (
    OPTIMIZER,
    apply,
    as_settings,
    automatic_settings,
    flatten,
    stated_settings,
)
from nlm_jax.config.stored import Stored
from nlm_jax.errors import NlmError, listing, suggestion
from nlm_jax.hub import ModelSpec
from nlm_jax.planning.device_settings import kernel_for
from nlm_jax.runtime.hardware import Devices
from nlm_jax.runtime.sharding import AnyMesh, row_devices
from nlm_jax.tasks import all_tasks, task_of
from nlm_jax.tasks.base_model import chosen_model
from nlm_jax.tasks.batches import TrainingData
from nlm_jax.tasks.task import Defaults, Task
from nlm_jax.training.config import usual_log_interval
from nlm_jax.training.optimizers import check_optimizer, unused_settings, usual_settings
from nlm_jax.training.partition import check_lora

BATCH = ("train.batch_size", "train.batch_tokens")
PARTIAL_LR = 1e-3  # A head alone, or LoRA, has few parameters, and all of them are new.
ON_AN_ACCELERATOR = 8192  # tokens in a step, which keep its matmul units busy
PLENTY = 1000  # steps
LONGEST_EVAL_INTERVAL = 5000  # An epoch of a large corpus can take days.


def applicable_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that had a bearing on a run."""
    task = task_of(config)
    idle = ["embed.", "decode.", "eval.shots", "eval.seed", *_for_other_tasks(task)]
    idle += unused_settings(config.optim, config.code.optimizer)
    if not config.train.keep_best:
        idle.append("train.patience")
    if config.data.eval is not None:
        idle.append("data.eval_share")
    elif not config.data.eval_share:
        idle += ["train.eval_every", "train.keep_best"]
    return {
        key: value
        for key, value in as_settings(config).items()
        if value not in (None, ())
        and (key.startswith(task.inference_settings) or not key.startswith(tuple(idle)))
    }


def check_settings(config: RunConfig) -> None:
    """Refuse what cannot work, whatever the data."""
    task = task_of(config)
    for key in sorted(stated_settings(config) & _for_other_tasks(task)):
        takers = (other.name for other in all_tasks() if key in other.settings)
        raise NlmError(f"{key} is for {listing(takers, 20)}, not {task.name}.\nLeave it out.")
    task.check_settings(config)
    check_optimizer(config.optim, config.code.optimizer)
    if config.train.batch_size and config.train.batch_tokens:
        raise NlmError(
            "Both train.batch_size and train.batch_tokens are set.\nSet one of them to auto."
        )
    if config.train.freeze and config.train.lora_rank:
        raise NlmError("train.freeze trains the head alone, and LoRA more.\nSet only one of them.")
    check_lora(config.train)
    if config.data.train is None:
        raise NlmError("There is nothing to train on.\nName a file with --data.")
    if config.code.module is None and not config.train.distill_from:
        chosen_model(task, config)


def _for_other_tasks(task: Task) -> set[str]:
    return {key for other in all_tasks() for key in other.settings} - set(task.settings)


def resolve_config(
    asked: RunConfig,
    data: TrainingData,
    mesh: AnyMesh,
    devices: Devices,
    stored: Stored | None = None,
) -> RunConfig:
    """Give a value to each automatic setting, but for those of `device_settings.fitted`."""
    config = _with_stored_batch(asked, stored)
    automatic = automatic_settings(config)
    config = with_usual_optimizer(config, data.task, data.spec)
    defaults = data.task.defaults(data, config)
    defaults = defaults._replace(settings={**data.settings, **defaults.settings})
    metrics = data.metric_names
    if config.train.metric not in (None, *metrics):
        metric = str(config.train.metric)
        raise NlmError(f"train.metric is {metric}. {suggestion(metric, metrics)}")
    suited = _suited_settings(config, data, defaults, devices)
    config = apply(config, {key: value for key, value in suited.items() if key in automatic})
    check_mesh(config, data.spec.network, mesh)

    train = config.train
    per_epoch = data.order(config).steps_per_epoch
    usual, most = defaults.epochs
    epochs = train.epochs or min(max(usual, math.ceil(defaults.fewest_steps / per_epoch)), most)
    steps = train.steps or math.ceil(epochs * per_epoch)
    keeps_best = train.keep_best is not False
    values: dict[str, Any] = {
        "model.name": data.spec.name,
        "data.max_length": data.max_length,
        "train.epochs": train.epochs if train.steps else epochs,
        "train.steps": steps,
        "data.eval_share": EVAL_SHARE if config.data.eval_share is None else config.data.eval_share,
        "train.class_weights": train.class_weights or "none",
        "train.keep_best": keeps_best,
        "train.patience": PATIENCE if train.patience is None else train.patience,
        "train.precision": train.precision or devices.precision,
        "train.metric": train.metric or metrics[0],
        "train.eval_every": train.eval_every or _eval_interval(per_epoch, steps, keeps_best),
        "train.log_every": train.log_every or usual_log_interval(steps),
        "mesh.data": mesh.shape["data"],
    }
    return for_a_fused_kernel(apply(config, values), data.spec, devices)


def _with_stored_batch(asked: RunConfig, stored: Stored | None) -> RunConfig:
    """Keep a run's batch, by which its steps are counted, where these devices would differ."""
    if not stored or stored["task"] != asked.task:
        return asked
    if not set(BATCH) <= set(stored["automatic"]) & set(automatic_settings(asked)):
        return asked
    before = flatten(stored)
    return apply(asked, {key: before[key] for key in BATCH})


def _suited_settings(
    config: RunConfig, data: TrainingData, defaults: Defaults, devices: Devices
) -> dict[str, Any]:
    """Adapt a task's defaults to the optimizer, the devices and the parts that are trained."""
    settings = defaults.settings
    growth = _batch_growth(config, data, defaults, devices)
    lr = PARTIAL_LR if config.train.freeze or config.train.lora_rank else settings["optim.lr"]
    lr *= math.sqrt(growth)  # This is Adam's rule (Malladi et al. 2022).
    suited = settings | usual_settings(config.optim, lr, settings["optim.beta2"])
    suited |= {key: growth * suited[key] for key in BATCH if key in suited}
    if config.code.optimizer:
        suited = {key: value for key, value in suited.items() if not key.startswith("optim.")}
    if config.train.batch_size or config.train.batch_tokens:
        suited = {key: value for key, value in suited.items() if key not in BATCH}
    return suited


def with_usual_optimizer(config: RunConfig, task: Task, spec: ModelSpec) -> RunConfig:
    """Give a model that starts at random its task's optimizer, unless one is asked for."""
    if spec.is_trained or config.code.optimizer or OPTIMIZER in config.given:
        return config
    return apply(config, {OPTIMIZER: task.optimizer_from_scratch})


def _batch_growth(
    asked: RunConfig, data: TrainingData, defaults: Defaults, devices: Devices
) -> int:
    """Double a task's usual batch to fill accelerators, while its usual epochs have many steps.

    The growth ignores `train.epochs`, so that steps stay in proportion to epochs. A stated rate or
    number of steps was meant for the usual batch, which it therefore keeps.
    """
    train = asked.train
    stated = train.batch_size, train.batch_tokens, train.steps, asked.optim.lr, asked.code.optimizer
    if devices.platform == "cpu" or defaults.most_growth == 1 or any(stated):
        return 1
    size = defaults.settings["train.batch_size"]
    to_fill = ON_AN_ACCELERATOR * devices.count / (size * data.train.sizes.mean())
    steps = defaults.epochs[0] * len(data.train.sizes) / size
    most = min(defaults.most_growth, to_fill, steps / max(defaults.fewest_steps, PLENTY))
    return 2 ** max(0, math.floor(math.log2(most)))


def for_a_fused_kernel(config: RunConfig, spec: ModelSpec, devices: Devices) -> RunConfig:
    """Turn off a trained model's attention dropout, if that alone keeps it from a fused kernel."""
    is_stated = (config.model.dropout, config.model.attention_dropout) != (None, None)
    has_dropout = spec.is_trained and getattr(spec.network, "attention_dropout", False)
    is_own = config.code.module is not None
    if is_stated or is_own or not has_dropout or config.train.recipe == "plain":
        return config
    without = apply(config, {"model.attention_dropout": 0.0})
    return config if kernel_for(without, spec, devices).kernel == "blockwise" else without


def _eval_interval(per_epoch: int, steps: int, keeps_best: bool) -> int:
    """Evaluate at the ends of epochs, if that is not too often. To choose a model takes four."""
    if keeps_best and steps < 4 * per_epoch:
        interval = math.ceil(steps / (4 if steps < 2 * per_epoch else 2 * round(steps / per_epoch)))
    else:
        interval = per_epoch * math.ceil(max(10, steps / 20) / per_epoch)
    return min(interval, max(LONGEST_EVAL_INTERVAL, steps // 100))


def check_mesh(config: RunConfig, model: NetworkConfig, mesh: AnyMesh) -> None:
    """Warn of devices that get no example, and refuse a mesh that cannot divide the heads."""
    size = config.train.batch_size
    devices = row_devices(mesh)
    if size and size < devices:
        console.warn(
            f"train.batch_size is {size}, but {devices} devices share each batch, so some are "
            f"idle.\nSet it to {devices}, {2 * devices} or any other number from {devices} up; or "
            f"make mesh.data x mesh.fsdp at most {size}."
        )
    tensor = mesh.shape["tensor"]
    if isinstance(model, TransformerConfig) and model.heads % tensor:
        fitting = (n for n in range(1, mesh.size + 1) if model.heads % n == mesh.size % n == 0)
        raise NlmError(
            f"mesh.tensor is {tensor}, which does not divide the model's {model.heads} heads.\n"
            f"Set it to one of {listing(fitting)}."
        )
