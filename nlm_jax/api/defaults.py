"""Values for the settings that were left automatic, from the model, the data and the machine."""

import math
from typing import Any

import jax

from nlm_jax import hardware
from nlm_jax.api.prepare import Prepared
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.data.order import Order
from nlm_jax.errors import NlmError, suggestion

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FEWEST_STEPS = 150  # three epochs of a small file are too few steps for a new head to settle
MOST_EPOCHS = 20


def resolve(config: RunConfig, prepared: Prepared) -> RunConfig:
    """The config with a value for each automatic setting."""
    train, encoder = config.train, prepared.folder.config.encoder
    examples = len(prepared.train.examples)
    batch_size = train.batch_size or (32 if examples >= 2000 else 16)
    per_epoch = Order(examples, batch_size, train.seed).steps_per_epoch
    epochs = train.epochs or min(max(3, math.ceil(FEWEST_STEPS / per_epoch)), MOST_EPOCHS)
    steps = train.steps or math.ceil(epochs * per_epoch)
    devices = config.mesh.data or jax.device_count()
    metrics = prepared.task.metric_names
    if train.metric not in (None, *metrics):
        raise NlmError(f"train.metric is {train.metric}. {suggestion(str(train.metric), metrics)}")

    values: dict[str, Any] = {
        "model.name": prepared.folder.name,
        "data.max_length": prepared.max_length,
        "train.batch_size": batch_size,
        "train.epochs": train.epochs if train.steps else epochs,
        "train.steps": steps,
        "train.precision": train.precision or hardware.fastest_precision(),
        "train.accumulate": train.accumulate or _micro_batches(prepared, batch_size / devices),
        "train.metric": train.metric or metrics[0],
        # Four points or more for the curves, and at the end of each epoch if that is not too often.
        "train.eval_every": train.eval_every or _eval_interval(per_epoch, steps),
        "train.log_every": train.log_every or min(max(1, steps // 50), 50),
        "optim.lr": config.optim.lr or learning_rate(encoder),
        "mesh.data": devices,
    }
    return apply(config, values)


def learning_rate(config: TransformerConfig) -> float:
    """A power law through the rates that suit BERT-tiny, 3e-4, and BERT-large, 2e-5."""
    return float(f"{3e-4 * (128 / max(config.width, 32)) ** 1.3:.1e}")


def _eval_interval(per_epoch: int, steps: int) -> int:
    if steps < 4 * per_epoch:
        return math.ceil(steps / (4 if steps < 2 * per_epoch else 2 * round(steps / per_epoch)))
    return per_epoch * math.ceil(10 / per_epoch)


def _micro_batches(prepared: Prepared, examples_on_a_device: float) -> int:
    """Enough parts for each to fit in memory. Long texts on a laptop need several."""
    config, lengths = prepared.folder.config.encoder, prepared.train.encoded.lengths
    floats = 10 * config.width + 2 * config.feed_forward_width + 3 * config.heads * lengths.max()
    needed = 4.0 * config.layers * floats * lengths.mean() * examples_on_a_device
    return min(math.ceil(needed / hardware.activation_budget()), math.ceil(examples_on_a_device))
