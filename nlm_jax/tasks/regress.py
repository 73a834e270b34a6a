"""One number for each text or pair."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Float

from nlm_jax.config.run import TrainConfig
from nlm_jax.data.layouts.examples import Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.evaluation import metrics
from nlm_jax.evaluation.mistakes import Mistake, worst
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.fine_tuning.sequence import Outputs
from nlm_jax.tasks.fine_tuning.sequence_task import SequenceTask

Scores = Float[np.ndarray, " examples"]


@dataclass(frozen=True)
class Regress(SequenceTask):
    """The head learns (score - shift) / scale, so one learning rate suits stars and prices."""

    labels: tuple[str, ...] = ("score",)
    shift: float = 0.0
    scale: float = 1.0

    name: ClassVar = "regress"
    label_kind: ClassVar = "score"
    guess: ClassVar = "ignores the text, and always gives the training data's mean score"

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "rmse", "mae", "pearson", "spearman", "loss"

    @staticmethod
    def strata(examples: Sequence[Example]) -> list[Hashable]:
        """Up to ten bands of scores, each of twenty examples or more."""
        ranks = np.argsort(np.argsort([example.label for example in examples], kind="stable"))
        bands = min(10, max(1, len(examples) // 20))
        return list(ranks * bands // len(examples))

    @classmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        scores = np.array([example.label for example in train])
        if scores.min() == scores.max():
            raise NlmError(
                f"{source}: every score is {scores[0]:g}, so there is nothing to learn.\n"
                "Choose the score's column with --label."
            )
        return cls(shift=float(scores.mean()), scale=float(scores.std()))

    def without_bias(self) -> Self:
        return replace(self, shift=0.0, scale=float(np.hypot(self.shift, self.scale)))

    def targets(self, examples: Sequence[Example]) -> Scores:
        return np.array([example.label for example in examples], np.float32)

    def losses(
        self, outputs: Float[Array, "*batch 1"], targets: Float[Array, "*batch"]
    ) -> Float[Array, "*batch"]:
        return (outputs[..., 0] - (targets - self.shift) / self.scale) ** 2

    def summed_losses(
        self, outputs: Float[Array, "*batch 1"], targets: Float[Array, "*batch"]
    ) -> Float[Array, "*batch"]:
        """An eighth of them curves as a logistic loss does at most, so one penalty suits both."""
        return self.losses(outputs, targets) / 8

    def metrics(
        self, outputs: Float[np.ndarray, "examples 1"], targets: Scores
    ) -> dict[str, float]:
        values = outputs[:, 0].astype(np.float64)
        squared_error = float(np.mean((values - targets) ** 2))
        return {
            "rmse": squared_error**0.5,
            "mae": float(np.abs(values - targets).mean()),
            "pearson": metrics.pearson(values, targets),
            "spearman": metrics.spearman(values, targets),
            "loss": squared_error,
        }

    def baseline(self, train_targets: Scores) -> Float[np.ndarray, " 1"]:
        return train_targets.mean(keepdims=True)

    def prediction(self, output: Float[np.ndarray, " 1"]) -> dict[str, Any]:
        return {"value": float(output[0])}

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{prediction['value']:.6g}  {excerpts(texts)}"

    def mistakes(
        self, examples: Sequence[Example], outputs: Outputs, targets: Scores
    ) -> dict[str, Any]:
        errors = (
            Mistake(example, f"{true:g}", f"{value:.4g}", value - true)
            for example, true, (value,) in zip(examples, targets, outputs, strict=True)
        )
        found = worst("The largest errors", "error", "{:+.4g}", errors)
        return found | {"scatter": (targets, outputs[:, 0])}

    def describe(self, targets: Scores) -> str:
        return f"scores from {targets.min():.4g} to {targets.max():.4g}, mean {targets.mean():.4g}"


TASK = Regress()
