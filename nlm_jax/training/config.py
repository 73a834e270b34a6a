"""The settings of the trainer, once each automatic one has its value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import optax
from jaxtyping import ArrayLike

from nlm_jax.config.architecture import Precision
from nlm_jax.config.run import OptimConfig, RunConfig
from nlm_jax.config.settings import KEYS, given
from nlm_jax.runtime.sharding import Shardings
from nlm_jax.training import optimizers
from nlm_jax.training.interface import Optimizer

COOL_DOWN = 0.2  # the share of the steps over which warmup-stable-decay usually falls
OF_TRAIN = """
    seed accumulate eval_every log_every checkpoint_every keep_every branch profile keep_best
    patience deterministic precision lora_rank lora_alpha lora_targets freeze_layers watch_every
"""
OF_LAYERS = """
    train.attention_kernel train.rematerialize model.dropout model.attention_dropout model.z_loss
"""
FIT_SETTINGS = (
    *(key for key in KEYS if key.startswith(("mesh.", "optim."))),
    *(f"train.{name}" for name in OF_TRAIN.split()),
    *OF_LAYERS.split(),
)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    steps: int
    optim: OptimConfig
    custom_optimizer: Optimizer | None = None  # which is used as it is, without clipping
    seed: int = 0
    precision: Precision = "float32"  # of the optimizer's own matmuls
    deterministic: bool = False
    accumulate: int = 1
    patience: int = 0  # evaluations without a new best before stopping; 0 never stops
    eval_every: int = 1
    log_every: int = 1
    checkpoint_every: int = 1
    keep_every: int | None = None
    watch_every: int | None = None
    freeze_layers: int = 0
    keep_best: bool = True  # rather than the last model, in which case evaluations choose nothing
    profile: bool = False
    layer_changes: tuple[tuple[str, Any], ...] = ()  # of the library's layers, within the loss

    @classmethod
    def of(cls, config: RunConfig, layer_changes: Mapping[str, Any] | None = None) -> Self:
        """Take each field from the `train` setting of its name, unless that is left open."""
        stated = given({each.name: getattr(config.train, each.name, None) for each in fields(cls)})
        changes = tuple((layer_changes or {}).items())
        optimizer = config.code.optimizer
        return cls(**stated, optim=config.optim, custom_optimizer=optimizer, layer_changes=changes)

    @property
    def schedule_steps(self) -> int:
        return self.optim.schedule_steps or self.steps

    def in_schedule(self, step: int) -> int:
        """Return the step of the schedule whose learning rate and random key a step gets."""
        return step * self.schedule_steps // self.steps

    @property
    def warmup_steps(self) -> int:
        stated = self.optim.warmup_steps
        return math.floor(self.optim.warmup * self.schedule_steps) if stated is None else stated

    def learning_rate(self, step: int) -> float:
        """Rise in a line over the warm-up, and then follow `optim.schedule`."""
        step, steps = self.in_schedule(step), self.schedule_steps
        up = (step + 1) / (self.warmup_steps + 1)
        left = min(1, (steps - step) / max(1, steps - self.warmup_steps))
        cooldown = self.optim.cooldown_steps or COOL_DOWN * steps
        after_warmup = {
            "linear": left,
            "cosine": (1 - math.cos(math.pi * left)) / 2,
            "constant": 1,
            "wsd": min(1, (steps - step) / cooldown),
            "inverse_sqrt": up**-0.5,  # Vaswani et al. 2017
        }
        return (self.optim.lr or 0) * min(up, after_warmup[self.optim.schedule])

    def optimizer(
        self, lr: ArrayLike = 0.0, shardings: Shardings | None = None
    ) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(
            self.custom_optimizer or optimizers.build(self.optim, lr, self.precision, shardings)
        )

    def average_share(self, step: int) -> float:
        """Return a step's share in the weights' moving average, which is debiased as in Adam."""
        decay = self.optim.ema or 0
        return (1 - decay) / (1 - decay ** (step + 1))


def usual_log_interval(steps: int) -> int:
    return min(max(1, steps // 50), 50)
