"""Some of a fine-tuning task's examples, in tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax.data.batching.packing import Lengths, Placement
from nlm_jax.data.layouts.examples import Example
from nlm_jax.evaluation.calibration import Calibration, Decisions
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.tasks.fine_tuning.probing import Probe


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

    @abstractmethod
    def mistakes(self, outputs: Float[np.ndarray, "some outputs"]) -> dict[str, Any]:
        """Where the model errs, for the report."""

    def loss(
        self, model: Any, batch: dict, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The weighted sum of a batch's losses, and the sum of the weights."""
        losses = self.losses(model(**batch["inputs"], key=key), batch)
        return (losses * batch["weights"]).sum(), batch["weights"].sum()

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
