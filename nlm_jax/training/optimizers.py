"""The optimizers that `optim.name` chooses among. Each is built anew for a step's learning rate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from jaxtyping import ArrayLike

from nlm_jax.config.architecture import Precision
from nlm_jax.config.run import OptimConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.parameters import Parameters
from nlm_jax.runtime.sharding import Shardings
from nlm_jax.training.interface import Optimizer
from nlm_jax.training.muon import muon, normuon


def _decays(parameters: Parameters) -> dict[str, bool]:
    # The choice is by name, since a stack of biases or norms has as many axes as one matrix.
    return {name: not name.endswith(("bias", "scale")) for name in parameters}


def _adamw(config: OptimConfig, *_: Any) -> Optimizer:
    assert config.beta2 is not None
    return optax.scale_by_adam(config.beta1, config.beta2, config.eps)


def _lion(config: OptimConfig, *_: Any) -> Optimizer:
    assert config.beta2 is not None
    return optax.scale_by_lion(config.beta1, config.beta2)


def _adafactor(config: OptimConfig, *_: Any) -> Optimizer:
    return optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))


def _sgd(config: OptimConfig, *_: Any) -> Optimizer:
    return optax.trace(config.beta1)


class NamedOptimizer(NamedTuple):
    # This gives the direction of an update, before weight decay and the rate.
    direction: Callable[[OptimConfig, Precision, Shardings], Optimizer]
    reads: tuple[str, ...]  # which of TUNED
    lr_factor: float = 1.0  # on a default rate, which is AdamW's
    beta2: float | None = None  # where it does not take the task's default


TUNED = ("beta1", "beta2", "eps", "muon_on")
AROUND_ANY = ("ema", "schedule_steps", "layer_decay", "lr_factors")  # The trainer applies these.
OPTIMIZERS = {
    "adamw": NamedOptimizer(_adamw, ("beta1", "beta2", "eps")),
    "muon": NamedOptimizer(muon, TUNED),
    "normuon": NamedOptimizer(normuon, TUNED),
    "lion": NamedOptimizer(_lion, ("beta1", "beta2"), lr_factor=0.2, beta2=0.99),
    "adafactor": NamedOptimizer(_adafactor, ()),
    "sgd": NamedOptimizer(_sgd, ("beta1",), lr_factor=100.0),
}


def build(
    config: OptimConfig,
    lr: ArrayLike,
    precision: Precision = "float32",
    shardings: Shardings | None = None,
) -> Optimizer:
    """Build the named optimizer, with decoupled weight decay (Loshchilov and Hutter 2019).

    Muon's matmuls follow the run's `precision` and the parameters' `shardings`.
    """
    return optax.chain(
        OPTIMIZERS[config.name].direction(config, precision, shardings or {}),
        optax.add_decayed_weights(config.weight_decay, _decays),
        optax.scale_by_learning_rate(lr),
    )


def usual_settings(config: OptimConfig, lr: float, beta2: float) -> dict[str, float]:
    """Turn the values that would suit AdamW into this optimizer's."""
    named = OPTIMIZERS[config.name]
    return {"optim.lr": float(f"{lr * named.lr_factor:.1e}"), "optim.beta2": named.beta2 or beta2}


def unused_settings(config: OptimConfig, custom: Any) -> list[str]:
    """Name the settings that have no effect on the named optimizer, or on a `custom` one."""
    if custom is None:
        unread = [key for key in TUNED if key not in OPTIMIZERS[config.name].reads]
        if config.schedule != "wsd":
            unread.append("cooldown_steps")
        return [f"optim.{key}" for key in unread]
    return [f"optim.{key}" for key in vars(config) if key not in AROUND_ANY]


def check_optimizer(config: OptimConfig, custom: Any) -> None:
    """Refuse what is no optimizer, and settings that would have no effect."""
    if custom is not None and not (hasattr(custom, "init") and hasattr(custom, "update")):
        raise NlmError(
            f"The optimizer is {custom!r}.\nGive one of optax's, as in optax.adam(1e-3)."
        )
    usual = vars(OptimConfig())
    stated = {f"optim.{key}" for key, value in vars(config).items() if value != usual[key]}
    if custom is None and config.cooldown_steps and config.schedule != "wsd":
        raise NlmError("optim.cooldown_steps is for one schedule.\nSet optim.schedule=wsd.")
    if idle := [key for key in unused_settings(config, custom) if key in stated]:
        user = config.name if custom is None else "An optimizer of your own"
        raise NlmError(f"{user} has no use for {listing(idle)}.\nLeave that out.")
