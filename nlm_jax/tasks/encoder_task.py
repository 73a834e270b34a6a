"""What the tasks that fine-tune an encoder have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.data.examples import Dataset, Example
from nlm_jax.data.packing import Lengths, Placement
from nlm_jax.errors import NlmError
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.tasks.calibration import Calibration, Decisions
from nlm_jax.tasks.intervals import Scorer
from nlm_jax.tasks.probing import Probe


class Split(ABC):
    """Examples in tokens. What is packed into rows is an item: an example, or a window of one."""

    examples: Sequence[Example]
    sizes: Lengths  # how much of a row each item takes
    truncated: Bool[np.ndarray, " examples"]

    @abstractmethod
    def describe(self) -> str:
        """The labels, in a few words."""

    @abstractmethod
    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        """The model's `inputs`, the `targets`, and the `weights` of their losses."""

    @abstractmethod
    def losses(self, outputs: Float[Array, "rows ..."], batch: dict) -> Float[Array, "rows some"]:
        """Of the model's outputs on such a batch: one for each weight."""

    @abstractmethod
    def outputs(self, model: Any, mesh: Mesh) -> Float[np.ndarray, "some outputs"]:
        """The model's outputs on all the examples, for the next two methods."""

    @abstractmethod
    def metrics(self, outputs: Float[np.ndarray, "some outputs"]) -> dict[str, float]: ...

    @abstractmethod
    def predictions(self, outputs: Float[np.ndarray, "some outputs"]) -> list[dict[str, Any]]: ...

    @abstractmethod
    def baseline(self, train: Self) -> dict[str, float]:
        """The metrics of the task's `guess`."""

    @abstractmethod
    def scorer(self, outputs: Float[np.ndarray, "some outputs"]) -> Scorer:
        """What gives the metrics of a resample of the examples. It may leave out the loss."""

    @property
    def owners(self) -> Int[np.ndarray, " items"]:
        """The example that each item is of."""
        return np.arange(len(self.examples))

    def joined(self, parts: Sequence[np.ndarray]) -> Float[np.ndarray, "some outputs"]:
        """Its outputs, from those of splits that hold its examples one after another."""
        return np.concatenate(parts)

    def probe(self, model: Any, mesh: Mesh) -> Probe:
        """The frozen features with their targets, for a task with `probe_tokens`."""
        raise NotImplementedError

    def calibration(self, outputs: Float[np.ndarray, "some outputs"]) -> Calibration:
        return Calibration()

    def cross_calibrated(self, outputs: Float[np.ndarray, "some outputs"]) -> np.ndarray:
        """The calibrated outputs, such that no example's label has changed its own prediction."""
        return self.calibration(outputs)(outputs)

    def decisions(self, outputs: Float[np.ndarray, "some outputs"]) -> Decisions | None:
        """If the outputs are probabilities for whole examples."""
        return None


class EncoderTask(ABC):
    """What a head's outputs mean."""

    name: ClassVar[str]
    guess: ClassVar[str]  # what the baseline does
    multi_label: ClassVar[bool] = False
    baseline_reads_texts: ClassVar[bool] = False  # and so must not learn from the rows it answers
    reads_in_windows: ClassVar[bool] = False  # always, so that no text is cut
    probe_tokens: ClassVar[int] = 0  # the most that its probe reads; 0 if it has no probe
    usual_length: ClassVar[int | None] = None  # where that is less than the model's positions
    kept_together: ClassVar[slice] = slice(None)  # examples with these texts alike share a split
    labels: tuple[str, ...]
    shift: float = 0.0  # the head learns (output - shift) / scale
    scale: float = 1.0
    lower_is_better: tuple[str, ...] = ()  # besides the usual metrics

    @classmethod
    @abstractmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self: ...

    @classmethod
    def with_labels(cls, labels: tuple[str, ...]) -> Self:
        """The task of a trained head."""
        return cls(labels)  # type: ignore[call-arg]

    @property
    @abstractmethod
    def metric_names(self) -> tuple[str, ...]:
        """Starting with the usual one."""

    @abstractmethod
    def split(
        self, examples: Sequence[Example], model: Blueprint, max_length: int, config: RunConfig
    ) -> Split:
        """The examples need labels only for training and scoring."""

    def evidence(self, train: Sequence[Example]) -> int:
        """How many rows these are worth, for scoring and calibrating."""
        return len(train)

    @property
    def usual_metric(self) -> str:
        return self.metric_names[0]

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @staticmethod
    def strata(examples: Sequence[Example]) -> list[Hashable]:
        """The groups of which an equal share is held out."""
        return [None] * len(examples)

    def continuing(self, labels: Sequence[str]) -> Self | None:
        """This task, if a head that was trained for its kind with these labels can go on."""
        return self

    def adopt_labels(self, dataset: Dataset, order_is_given: bool) -> list[Example]:
        """A file's examples, with their labels as the head knows them."""
        return dataset.examples

    def check(self, examples: Sequence[Example]) -> None:  # noqa: B027
        """Refuse a label that training lacks."""


def check_kind_of_labels(dataset: Dataset, task: EncoderTask) -> None:
    if dataset.multi_label and not task.multi_label:
        raise NlmError(
            f"{dataset.source} has lists of labels, but the model is trained to give one class.\n"
            "Give each row one label."
        )
