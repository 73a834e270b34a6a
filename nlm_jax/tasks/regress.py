"""One number for each text or pair."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.layouts.examples import Dataset, Example, read_dataset
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.evaluation.calibration import Calibration
from nlm_jax.evaluation.linear import LinearProblem
from nlm_jax.evaluation.metrics import Mistake, pearson, spearman, worst
from nlm_jax.tasks import heads
from nlm_jax.tasks.head_rows import Outputs, TextRows
from nlm_jax.tasks.heads import HeadTask, Sums
from nlm_jax.tasks.task import Metrics, Prediction, refuse_options
from nlm_jax.training.interface import Batch

Scores = Float[np.ndarray, " examples"]
LARGEST_UNIT = 1e32  # of the logged loss, so that the sum over a batch still fits in float32


class Regress(HeadTask):
    """The head learns (score - shift) / scale, so one learning rate suits stars and prices."""

    name: ClassVar = "regress"
    labels: ClassVar = heads.SCORE
    metric_names: ClassVar = ("rmse", "mae", "pearson", "spearman", "loss")
    guess: ClassVar = "ignores the text, and always gives the training data's mean score"

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        return read_dataset(source, options, "score", usual)

    def for_call(self, config: RunConfig) -> Self:
        refuse_options(config, explains=True)
        return self

    def strata(self, examples: Sequence[Example]) -> list[Hashable]:
        """Divide the scores into up to ten bands, each of twenty examples or more."""
        ranks = np.argsort(np.argsort([example.label for example in examples], kind="stable"))
        bands = min(10, max(1, len(examples) // 20))
        return list(ranks * bands // len(examples))

    def from_examples(self, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        scores = np.array([example.label for example in train])
        if scores.min() == scores.max():
            raise NlmError(
                f"{source}: every score is {scores[0]:g}, so there is nothing to learn.\n"
                "Choose the score's column with --label."
            )
        return replace(self, units=Calibration(float(scores.std()), float(scores.mean())))

    def targets(self, examples: Sequence[Example]) -> Scores:
        return np.array([example.label for example in examples], np.float32)

    def loss(self, module: Any, batch: Batch, key: PRNGKeyArray | None) -> Sums:
        """Return the squared error in the labels' units, with the gradient of the scaled one."""
        outputs = module(**batch["inputs"], key=key)
        errors = outputs[..., 0] - self._scaled(batch["targets"])
        total, weight = heads.weighted(errors**2, batch)
        value = jax.lax.stop_gradient(total)
        return value * min(self.units.scale**2, LARGEST_UNIT) + (total - value), weight

    def linear_problem(self, rows: TextRows) -> LinearProblem:
        return replace(rows, targets=self._scaled(rows.targets)).linear_problem(_linear_losses, 1)

    def _scaled(self, scores: Any) -> Any:
        return (scores - self.units.shift) / self.units.scale

    def scores(self, outputs: Float[np.ndarray, "examples 1"], targets: Scores) -> Metrics:
        values = outputs[:, 0].astype(np.float64)
        squared_error = float(np.mean((values - targets) ** 2))
        return {
            "rmse": squared_error**0.5,
            "mae": float(np.abs(values - targets).mean()),
            "pearson": pearson(values, targets),
            "spearman": spearman(values, targets),
            "loss": squared_error,
        }

    def constant_output(self, targets: Scores) -> Float[np.ndarray, " 1"]:
        return targets.mean(keepdims=True)

    def prediction(self, output: Float[np.ndarray, " 1"]) -> dict[str, Any]:
        return {"value": float(output[0])}

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{prediction['value']:.6g}  {excerpts(texts)}"

    def mistakes(self, outputs: Outputs, rows: TextRows) -> dict[str, Any]:
        errors = (
            Mistake(example, f"{true:g}", f"{value:.4g}", value - true)
            for example, true, (value,) in zip(rows.examples, rows.targets, outputs, strict=True)
        )
        found = worst("The largest errors", "error", "{:+.4g}", errors)
        return found | {"scatter": (rows.targets, outputs[:, 0])}

    def describe(self, rows: TextRows) -> str:
        targets = rows.targets
        return f"scores from {targets.min():.4g} to {targets.max():.4g}, mean {targets.mean():.4g}"


def _linear_losses(
    outputs: Float[Array, "items 1"], targets: Float[Array, " items"]
) -> Float[Array, " items"]:
    """Divide the squared error by 8, to curve as a logistic loss does and suit its penalty."""
    return (outputs[..., 0] - targets) ** 2 / 8


TASK = Regress()
