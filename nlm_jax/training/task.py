"""What the trainer needs to know about the thing that it trains."""

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array, Float, Int, PRNGKeyArray

Batch = Any  # arrays whose first axis is the rows, split over devices and micro-batches


class _AnyTask(Protocol):
    loss_unit: float  # what a loss of 1 is reported as, where the task rescales its targets

    def batch(self, step: int) -> tuple[Batch, int]:
        """The batch of a step, counted from 0, and how many examples it holds.

        Unless the task is `Stateful`, it depends on the step alone, which makes resuming exact.
        """

    def example_batches(self) -> Iterable[Batch]:
        """A batch of each shape that is expected, to compile ahead. Others compile when met."""

    def evaluate(self, model: Any) -> dict[str, float]:
        """Metrics on the held-out data, `loss` among them. Empty if there is none."""

    def selection_score(self, metrics: dict[str, float]) -> list[float]:
        """What to compare evaluations by: more is better, and later items break ties."""


class Task(_AnyTask, Protocol):
    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> tuple[Any, ...]:
        """The weighted sum of the losses, the sum of the weights, and perhaps a dict of metrics.

        The trainer divides once, so it does not matter how a batch is split up.
        """


@runtime_checkable
class SparseTask(_AnyTask, Protocol):
    """One whose parameters are all tables, of which a batch reads only a few rows."""

    def rows_read(self, batch: Batch) -> dict[str, Int[Array, "rows some"]]:
        """Their indices, by the name of the table."""

    def loss_of_rows(
        self, rows: dict[str, Float[Array, "rows some width"]], batch: Batch
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """As `Task.loss`, from those rows."""


@runtime_checkable
class Stateful(Protocol):
    """A task whose batches come from an iterator, whose state is saved with each checkpoint."""

    def place(self) -> Any:
        """Where it is after the latest batch, in a form that JSON can hold. None if unknown."""

    def go_to(self, place: Any) -> None: ...


@runtime_checkable
class Blaming(Protocol):
    """A task whose batches nobody has checked."""

    def blame(self, step: int) -> str | None:
        """Say what in the batch of one of the last two steps can have made the loss NaN."""
