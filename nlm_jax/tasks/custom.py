"""A task that the user writes, and what makes it one of ours."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.settings import stated_settings
from nlm_jax.data.layouts.examples import Dataset, Example, read_dataset
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, excerpt, first_line
from nlm_jax.evaluation.linear import LinearProblem
from nlm_jax.evaluation.metrics import MISTAKES, Mistake, worst
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.classify.labels import CLASS_SETTINGS, SETTINGS
from nlm_jax.tasks.head_rows import Outputs, Targets, TextRows
from nlm_jax.tasks.heads import HeadTask
from nlm_jax.tasks.task import Metrics, refuse_options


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
class CustomTask(HeadTask):
    """A `TextTask` in the form that the recipe and a loaded model use."""

    user_task: TextTask
    user_metrics: tuple[str, ...] = ()

    name: ClassVar = "classify"  # whose reader and head it has
    settings: ClassVar = SETTINGS
    guess: ClassVar = "ignores the text, and gives the output with the least loss in training"

    def __post_init__(self) -> None:
        outputs = getattr(self.user_task, "outputs", None)
        if not isinstance(outputs, int) or outputs < 1:
            raise NlmError(
                f"{type(self.user_task).__name__}.outputs is {outputs!r}.\n"
                "Set it to the number of the head's outputs."
            )

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"output {number}" for number in range(self.user_task.outputs))

    @property
    def lower_is_better(self) -> tuple[str, ...]:
        return tuple(self.user_task.lower_is_better)

    def check_settings(self, config: RunConfig) -> None:
        if of_classes := [key for key in CLASS_SETTINGS if key in stated_settings(config)]:
            raise NlmError(f"{of_classes[0]} is not for a task of your own.\nLeave it out.")

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        """Read a file, and leave each label's text whole for the user's code."""
        return read_dataset(source, replace(options, label_separator="none"), "class", usual)

    def for_call(self, config: RunConfig) -> Self:
        refuse_options(config, explains=True)
        return self

    def save(
        self, spec: ModelSpec, module: nnx.Module, path: Path, details: Mapping, dtype: str
    ) -> None:
        own = {"own_task": type(self.user_task).__name__, "label_separator": "none"}
        super().save(spec, module, path, {**details, **own}, dtype)

    def from_examples(self, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        targets = self.targets(train)
        outputs = np.zeros((len(train), len(self.labels)), np.float32)
        if shape := jax.eval_shape(self.user_task.loss, outputs[0], targets[0]).shape:
            raise NlmError(
                f"{type(self.user_task).__name__}.loss gives the shape {shape}.\n"
                "Return one number for an example."
            )
        with np.errstate(all="ignore"):
            return replace(self, user_metrics=tuple(self.user_task.metrics(outputs, targets)))

    def strata(self, examples: Sequence[Example]) -> list[Hashable]:
        """Hold out labels that repeat in proportion, as classes are."""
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

    def linear_problem(self, rows: TextRows) -> LinearProblem:
        return rows.linear_problem(self.losses, len(self.labels))

    def scores(self, outputs: Outputs, targets: Targets) -> Metrics:
        theirs = {
            name: float(score) for name, score in self.user_task.metrics(outputs, targets).items()
        }
        return {"loss": float(self.losses(outputs, targets).mean())} | theirs

    def constant_output(self, targets: Targets) -> Float[np.ndarray, " outputs"]:
        from scipy.optimize import minimize  # slow to import

        def loss(output: Array, targets: Array) -> Array:
            return jax.vmap(self.user_task.loss, (None, 0))(output, targets).mean()

        both = jax.jit(jax.value_and_grad(loss))
        return minimize(both, np.zeros(len(self.labels)), (targets,), jac=True).x

    def prediction(self, output: Float[np.ndarray, " outputs"]) -> dict[str, Any]:
        return self.user_task.prediction(output)

    def mistakes(self, outputs: Outputs, rows: TextRows) -> dict[str, Any]:
        def mistake(index: int) -> Mistake:
            example, guess = rows.examples[index], self.prediction(outputs[index])
            return Mistake(example, example.label, str(guess), losses[index])

        losses = np.asarray(self.losses(outputs, rows.targets))
        largest = np.argsort(-losses)[:MISTAKES].tolist()
        return worst("The largest losses", "loss", "{:.3g}", map(mistake, largest))

    def describe(self, rows: TextRows) -> str:
        return f"targets for {type(self.user_task).__name__}"
