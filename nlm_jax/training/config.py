"""The numbers that govern a run, once every automatic setting has its value."""

import math
from dataclasses import dataclass, field
from typing import Self

import optax
from jaxtyping import ArrayLike

from nlm_jax.config.architecture import Precision
from nlm_jax.config.run import OptimConfig, RunConfig
from nlm_jax.runtime.sharding import Shardings
from nlm_jax.training import optimizers
from nlm_jax.training.adaptation import Adaptation

COOL_DOWN = 0.2  # the share of the steps over which warmup-stable-decay usually falls


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    steps: int
    optim: OptimConfig
    custom_optimizer: optimizers.Optimizer | None = None  # which is used as it is, without clipping
    seed: int = 0
    precision: Precision = "float32"  # of the optimizer's own matmuls
    deterministic: bool = False
    accumulate: int = 1
    patience: int = 0  # evaluations without a new best before stopping; 0 never stops
    eval_every: int = 1
    log_every: int = 1
    checkpoint_every: int = 1
    keep_every: int | None = None
    branch: str | None = None  # the RUN@STEP whose checkpoint it starts from
    keep_best: bool = True  # rather than the last model, in which case evaluations choose nothing
    profile: bool = False
    adaptation: Adaptation = field(default_factory=Adaptation)

    @classmethod
    def of(cls, config: RunConfig, new_parameters: frozenset[str] = frozenset()) -> Self:
        train = config.train
        assert train.steps and train.accumulate and train.eval_every and train.log_every
        return cls(
            steps=train.steps,
            optim=config.optim,
            custom_optimizer=config.code.optimizer,
            seed=train.seed,
            precision=train.precision or "float32",
            deterministic=train.deterministic,
            accumulate=train.accumulate,
            patience=train.patience or 0,
            eval_every=train.eval_every,
            log_every=train.log_every,
            checkpoint_every=train.checkpoint_every,
            keep_every=train.keep_every,
            branch=train.branch,
            keep_best=bool(train.keep_best),
            profile=train.profile,
            adaptation=Adaptation.of(train, new_parameters),
        )

    @property
    def warmup_steps(self) -> int:
        stated = self.optim.warmup_steps
        return math.floor(self.optim.warmup * self.steps) if stated is None else stated

    def learning_rate(self, step: int) -> float:
        """Rise in a line over the warm-up, and then follow `optim.schedule`."""
        up = (step + 1) / (self.warmup_steps + 1)
        left = min(1, (self.steps - step) / max(1, self.steps - self.warmup_steps))
        cooldown = self.optim.cooldown_steps or COOL_DOWN * self.steps
        after_warmup = {
            "linear": left,
            "cosine": (1 - math.cos(math.pi * left)) / 2,
            "constant": 1,
            "wsd": min(1, (self.steps - step) / cooldown),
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
        """How much a step's weights count in their moving average, which is debiased as in Adam."""
        decay = self.optim.ema or 0
        return (1 - decay) / (1 - decay ** (step + 1))


def usual_log_interval(steps: int) -> int:
    return min(max(1, steps // 50), 50)
