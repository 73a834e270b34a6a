"""A task that the user writes, and what makes it one of ours."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from nlm_jax.config.run import TrainConfig
from nlm_jax.data.examples import Example
from nlm_jax.errors import NlmError, excerpt, first_line
from nlm_jax.tasks.sequence import Outputs, SequenceTask, Targets


class TextTask(ABC):
    """A target for each text or pair, learnt by an encoder under a head with so many `outputs`."""

    outputs: int
    lower_is_better: tuple[str, ...] = ()  # of its metrics

    @abstractmethod
    def target(self, label: str) -> ArrayLike:
        """From a label's text, in one shape for all. Raise ValueError if it is not valid."""

    @abstractmethod
    def loss(self, output: Float[Array, " outputs"], target: Array) -> Float[Array, ""]:
        """Of one example, in JAX."""

    @abstractmethod
    def prediction(self, output: Float[np.ndarray, " outputs"]) -> dict[str, Any]:
        """What the model returns for one text."""

    def metrics(self, outputs: Outputs, targets: Targets) -> dict[str, float]:
        """Scores of all the examples, besides their loss."""
        return {}


@dataclass(frozen=True)
class Plugged(SequenceTask):
    own: TextTask
    own_metrics: tuple[str, ...] = ()

    name: ClassVar = "classify"  # whose reader and head it has
    guess: ClassVar = "ignores the text, and gives the output with the least loss in training"

    def __post_init__(self) -> None:
        outputs = getattr(self.own, "outputs", None)
        if not isinstance(outputs, int) or outputs < 1:
            raise NlmError(
                f"{type(self.own).__name__}.outputs is {outputs!r}.\n"
                "Set it to the number of the head's outputs."
            )
        object.__setattr__(self, "labels", tuple(f"output {n}" for n in range(outputs)))
        object.__setattr__(self, "lower_is_better", tuple(self.own.lower_is_better))

    def from_examples(  # type: ignore[override]
        self, source: str, train: Sequence[Example], config: TrainConfig
    ) -> Self:
        targets, outputs = self.targets(train), np.zeros((len(train), self.outputs), np.float32)
        if shape := jax.eval_shape(self.own.loss, outputs[0], targets[0]).shape:
            raise NlmError(
                f"{type(self.own).__name__}.loss gives the shape {shape}.\n"
                "Return one number for an example."
            )
        with np.errstate(all="ignore"):
            return replace(self, own_metrics=tuple(self.own.metrics(outputs, targets)))

    @staticmethod
    def strata(examples: Sequence[Example]) -> list[Hashable]:
        """Labels that repeat are held out in proportion, as classes are."""
        labels = [example.label for example in examples]
        return labels if len(set(labels)) <= len(labels) / 10 else [None] * len(labels)

    def continuing(self, labels: Sequence[str]) -> Self | None:
        return self if tuple(labels) == self.labels else None

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "loss", *self.own_metrics

    def targets(self, examples: Sequence[Example]) -> Targets:
        found: list[np.ndarray] = []
        for example in examples:
            try:
                found.append(np.asarray(self.own.target(example.label)))
                if found[-1].shape != found[0].shape:
                    raise ValueError(f"its shape is {found[-1].shape}, not {found[0].shape}")
                if found[-1].dtype.kind not in "biuf" or not np.isfinite(found[-1]).all():
                    raise ValueError("it is not all finite numbers")
            except (ValueError, LookupError, TypeError) as error:
                raise NlmError(
                    f"{example.place}: the label {excerpt(example.label)} gives no target "
                    f"({first_line(error)}).\nMend it, or {type(self.own).__name__}.target."
                ) from error
        return (targets := np.array(found)).astype(jax.dtypes.canonicalize_dtype(targets.dtype))

    def losses(self, outputs: ArrayLike, targets: ArrayLike) -> Float[Array, "*batch"]:
        loss: Any = self.own.loss
        for _ in range(np.ndim(outputs) - 1):
            loss = jax.vmap(loss)
        return loss(outputs, targets)

    def metrics(self, outputs: Outputs, targets: Targets) -> dict[str, float]:
        own = {name: float(score) for name, score in self.own.metrics(outputs, targets).items()}
        return {"loss": float(self.losses(outputs, targets).mean())} | own

    def baseline(self, train_targets: Targets) -> Float[np.ndarray, " outputs"]:
        from scipy.optimize import minimize  # slow to import

        def loss(output: Array, targets: Array) -> Array:
            return jax.vmap(self.own.loss, (None, 0))(output, targets).mean()

        both = jax.jit(jax.value_and_grad(loss))
        return minimize(both, np.zeros(self.outputs), (train_targets,), jac=True).x

    def prediction(self, output: Float[np.ndarray, " outputs"]) -> dict[str, Any]:
        return self.own.prediction(output)

    def describe(self, targets: Targets) -> str:
        return f"targets for {type(self.own).__name__}"
