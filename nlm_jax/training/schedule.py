"""The numbers that govern a run, once every automatic setting has its value."""

from dataclasses import dataclass, field
from typing import Literal

from nlm_jax.training.adaptation import Adaptation


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    lr: float
    decay: Literal["linear", "inverse_sqrt"] = "linear"
    warmup_steps: int
    beta2: float = 0.999
    weight_decay: float
    clip: float
    seed: int
    accumulate: int
    patience: int  # evaluations without a new best before stopping; 0 never stops
    eval_every: int
    log_every: int
    checkpoint_every: int
    keep_best: bool = True  # rather than the last model, in which case evaluations choose nothing
    profile: bool = False
    adaptation: Adaptation = field(default_factory=Adaptation)

    def learning_rate(self, step: int) -> float:
        """A line up to `lr` over the warm-up, and then down.

        Down is a line that would reach 0 after the end, or 1 / sqrt(step) (Vaswani et al. 2017).
        """
        up = (step + 1) / (self.warmup_steps + 1)
        line = (self.steps - step) / (self.steps - self.warmup_steps)
        return self.lr * min(up, line if self.decay == "linear" else up**-0.5)
