"""A task that the user writes, and what makes it one of ours."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from nlm_jax.config.run import DataConfig, RunConfig, TrainConfig
from nlm_jax.config.settings import stated_settings
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError, excerpt, first_line
from nlm_jax.evaluation.mistakes import (
    MISTAKES,
    Mistake,
    worst,
)
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.classify.labels import CLASS_SETTINGS, ClassTask
from nlm_jax.tasks.fine_tuning.sequence import Outputs, Targets
from nlm_jax.tasks.fine_tuning.sequence_task import SequenceTask


class TextTask(ABC):
    """The base class for your own task, which has one target for each text or pair of texts.

    Pass an instance to `train`, which fine-tunes an encoder with a new head. A subclass implements
    `target`, `loss` and `prediction`, and sets `outputs` to the size of the head's output. It may
    also implement `metrics`, and list the metrics to minimise in `lower_is_better`.
    """

    outputs: int
    lower_is_better: tuple[str, ...] = ()  # of its metrics

    @abstractmethod
    def target(self, label: str) -> ArrayLike:
        """Convert the text of a label to a number or an array, of the same shape for all labels.

        Raise `ValueError` if the label is not valid.
        """

    @abstractmethod
    def loss(self, output: Float[Array, " outputs"], target: Array) -> Float[Array, ""]:
        """Return the scalar loss of one example, computed in JAX."""

    @abstractmethod
    def prediction(self, output: Float[np.ndarray, " outputs"]) -> dict[str, Any]:
        """Return the dict that the model gives for one text, from the head's output."""

    def metrics(self, outputs: Outputs, targets: Targets) -> dict[str, float]:
        """Return scores other than the loss, from the outputs and targets of all the examples."""
        return {}


@dataclass(frozen=True)
class CustomTask(SequenceTask):
    user_task: TextTask
    user_metrics: tuple[str, ...] = ()

    name: ClassVar = "classify"  # whose reader and head it has
    settings: ClassVar = ClassTask.settings
    guess: ClassVar = "ignores the text, and gives the output with the least loss in training"

    def __post_init__(self) -> None:
        outputs = getattr(self.user_task, "outputs", None)
        if not isinstance(outputs, int) or outputs < 1:
            raise NlmError(
                f"{type(self.user_task).__name__}.outputs is {outputs!r}.\n"
                "Set it to the number of the head's outputs."
            )
        object.__setattr__(self, "labels", tuple(f"output {n}" for n in range(outputs)))
        object.__setattr__(self, "lower_is_better", tuple(self.user_task.lower_is_better))

    def check_settings(self, config: RunConfig) -> None:
        if of_classes := [key for key in CLASS_SETTINGS if key in stated_settings(config)]:
            raise NlmError(f"{of_classes[0]} is not for a task of your own.\nLeave it out.")

    def reading_config(self, asked: DataConfig) -> DataConfig:
        """The user's code gets each label's text whole."""
        return replace(asked, label_separator="none")

    def for_model(self, folder: ModelSpec) -> Self:
        return self

    def details(self) -> dict[str, Any]:
        return {"task": self.name, "own_task": type(self.user_task).__name__}

    def from_examples(  # type: ignore[override]
        self, source: str, train: Sequence[Example], config: TrainConfig
    ) -> Self:
        targets, outputs = self.targets(train), np.zeros((len(train), self.outputs), np.float32)
        if shape := jax.eval_shape(self.user_task.loss, outputs[0], targets[0]).shape:
            raise NlmError(
                f"{type(self.user_task).__name__}.loss gives the shape {shape}.\n"
                "Return one number for an example."
            )
        with np.errstate(all="ignore"):
            return replace(self, user_metrics=tuple(self.user_task.metrics(outputs, targets)))

    @staticmethod
    def strata(examples: Sequence[Example]) -> list[Hashable]:
        """Labels that repeat are held out in proportion, as classes are."""
        labels = [example.label for example in examples]
        return labels if len(set(labels)) <= len(labels) / 10 else [None] * len(labels)

    def continuing(self, labels: Sequence[str]) -> Self | None:
        return self if tuple(labels) == self.labels else None

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "loss", *self.user_metrics

    def targets(self, examples: Sequence[Example]) -> Targets:
        found: list[np.ndarray] = []
        for example in examples:
            try:
                found.append(np.asarray(self.user_task.target(example.label)))
                if found[-1].shape != found[0].shape:
                    raise ValueError(f"its shape is {found[-1].shape}, not {found[0].shape}")
                if found[-1].dtype.kind not in "biuf" or not np.isfinite(found[-1]).all():
                    raise ValueError("it is not all finite numbers")
            except (ValueError, LookupError, TypeError) as error:
                raise NlmError(
                    f"{example.place}: the label {excerpt(example.label)} gives no target "
                    f"({first_line(error)}).\nMend it, or {type(self.user_task).__name__}.target."
                ) from error
        return (targets := np.array(found)).astype(jax.dtypes.canonicalize_dtype(targets.dtype))

    def losses(self, outputs: ArrayLike, targets: ArrayLike) -> Float[Array, "*batch"]:
        loss: Any = self.user_task.loss
        for _ in range(np.ndim(outputs) - 1):
            loss = jax.vmap(loss)
        return loss(outputs, targets)

    def metrics(self, outputs: Outputs, targets: Targets) -> dict[str, float]:
        theirs = {
            name: float(score) for name, score in self.user_task.metrics(outputs, targets).items()
        }
        return {"loss": float(self.losses(outputs, targets).mean())} | theirs

    def baseline(self, train_targets: Targets) -> Float[np.ndarray, " outputs"]:
        from scipy.optimize import minimize  # slow to import

        def loss(output: Array, targets: Array) -> Array:
            return jax.vmap(self.user_task.loss, (None, 0))(output, targets).mean()

        both = jax.jit(jax.value_and_grad(loss))
        return minimize(both, np.zeros(self.outputs), (train_targets,), jac=True).x

    def prediction(self, output: Float[np.ndarray, " outputs"]) -> dict[str, Any]:
        return self.user_task.prediction(output)

    def mistakes(
        self, examples: Sequence[Example], outputs: Outputs, targets: Targets
    ) -> dict[str, Any]:
        losses = np.asarray(self.losses(outputs, targets))
        found = (
            Mistake(example, example.label, str(self.prediction(outputs[index])), losses[index])
            for index in np.argsort(-losses)[:MISTAKES].tolist()
            for example in [examples[index]]
        )
        return worst("The largest losses", "loss", "{:.3g}", found)

    def describe(self, targets: Targets) -> str:
        return f"targets for {type(self.user_task).__name__}"
