"""The numbers that govern a run, once every automatic setting has its value."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    lr: float
    warmup_steps: int
    weight_decay: float
    clip: float
    seed: int
    accumulate: int
    patience: int  # evaluations without a new best before stopping; 0 never stops
    eval_every: int
    log_every: int
    checkpoint_every: int

    def learning_rate(self, step: int) -> float:
        """A line up to `lr` over the warm-up, and a line down that would reach 0 after the end."""
        up = (step + 1) / (self.warmup_steps + 1)
        down = (self.steps - step) / (self.steps - self.warmup_steps)
        return self.lr * min(up, down)
