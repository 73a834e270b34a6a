"""What the trainer needs to know about the thing that it trains."""

from collections.abc import Iterable
from typing import Any, Protocol

from jaxtyping import Array, Float, PRNGKeyArray

Batch = dict[str, Any]  # arrays whose first axis is the rows, split over devices and micro-batches


class Task(Protocol):
    loss_unit: float  # what a loss of 1 is reported as, where the task rescales its targets

    def batch(self, step: int) -> tuple[Batch, int]:
        """The batch of a step, counted from 0, and how many examples it holds.

        It must depend on the step alone, which is what makes resuming exact.
        """

    def batch_outlines(self) -> Iterable[Batch]:
        """A batch of each shape that is expected, to compile ahead. Others compile when met."""

    def loss(
        self, model: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The weighted sum of the losses, and the sum of the weights.

        The trainer divides once, so it does not matter how a batch is split up.
        """

    def evaluate(self, model: Any) -> dict[str, float]:
        """Metrics on the held-out data, `loss` among them. Empty if there is none."""

    def merit(self, metrics: dict[str, float]) -> list[float]:
        """What to compare evaluations by: more is better, and later items break ties."""
