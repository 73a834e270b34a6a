"""Values for the settings that were left automatic, from the model, the data and the machine."""

import math
from typing import Any

import jax

from nlm_jax import hardware
from nlm_jax.api.jobs.job import Job
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_settings
from nlm_jax.errors import NlmError, suggestion

PARTIAL_LR = 1e-3  # a head alone, or LoRA, has few parameters and all of them new
LONGEST_EVAL_INTERVAL = 5000  # an epoch of a large corpus can take days


def resolve(config: RunConfig, job: Job) -> RunConfig:
    """The config with a value for each automatic setting."""
    advice, asked, metrics = job.advice(config), as_settings(config), job.metric_names
    if config.train.metric not in (None, *metrics):
        metric = str(config.train.metric)
        raise NlmError(f"train.metric is {metric}. {suggestion(metric, metrics)}")
    advised = {key: value for key, value in advice.settings.items() if asked[key] is None}
    if config.train.batch_size or config.train.batch_tokens:
        advised = {key: v for key, v in advised.items() if not key.startswith("train.batch_")}
    if "optim.lr" in advised:
        lr = PARTIAL_LR if config.train.freeze or config.train.lora_rank else advised["optim.lr"]
        advised["optim.lr"] = float(f"{lr:.1e}")
    config = apply(config, advised)

    train, order, (usual, most) = config.train, job.order(config), advice.epochs
    per_epoch = order.steps_per_epoch
    epochs = train.epochs or min(max(usual, math.ceil(advice.fewest_steps / per_epoch)), most)
    steps = train.steps or math.ceil(epochs * per_epoch)
    devices = config.mesh.data or jax.device_count()
    values: dict[str, Any] = {
        "model.name": job.start.name,
        "data.max_length": job.max_length,
        "train.epochs": train.epochs if train.steps else epochs,
        "train.steps": steps,
        "train.precision": train.precision or hardware.fastest_precision(),
        "train.accumulate": train.accumulate or _micro_batches(job, order.batch_size / devices),
        "train.metric": train.metric or metrics[0],
        "train.eval_every": train.eval_every or _eval_interval(per_epoch, steps),
        "train.log_every": train.log_every or min(max(1, steps // 50), 50),
        "mesh.data": devices,
    }
    return apply(config, values)


def _eval_interval(per_epoch: int, steps: int) -> int:
    """Four points or more for the curves, and at the end of each epoch if that is not too often."""
    if steps < 4 * per_epoch:
        interval = math.ceil(steps / (4 if steps < 2 * per_epoch else 2 * round(steps / per_epoch)))
    else:
        interval = per_epoch * math.ceil(max(10, steps / 20) / per_epoch)
    return min(interval, max(LONGEST_EVAL_INTERVAL, steps // 100))


def _micro_batches(job: Job, examples_on_a_device: float) -> int:
    """Enough parts for each to fit in memory. Long texts on a laptop need several."""
    needed = job.activation_bytes() * examples_on_a_device
    return min(math.ceil(needed / hardware.activation_budget()), math.ceil(examples_on_a_device))
