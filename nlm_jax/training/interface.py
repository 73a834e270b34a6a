"""The types of what `fit` is given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

Batch: TypeAlias = Any  # A pytree of arrays, whose first axis is split over the devices.
Loss: TypeAlias = Callable[[Any, Batch, PRNGKeyArray], Any]
Evaluate: TypeAlias = Callable[[Any], Mapping[str, Any]]
Optimizer: TypeAlias = optax.GradientTransformation
Tracker: TypeAlias = Callable[[dict[str, float]], None]


class Work(NamedTuple):
    """The tokens of an average example without padding, and the FLOPs of training on it."""

    tokens: float
    flops: float | None = None


@runtime_checkable
class Batches(Protocol):
    """A function from the step to its batch, as `nlm_jax.batches` returns.

    A plain function does for `fit` too. With these further members, `fit` compiles before it
    allocates the optimizer's state, and counts examples and tokens instead of rows. If there is a
    method `check(module)`, `fit` calls it first.
    """

    @property
    def work(self) -> Work:
        """What an example costs."""

    def __call__(self, step: int) -> Batch:
        """Return the batch of a step, counted from 0."""

    def examples(self, step: int) -> int:
        """Count the examples that are packed into that batch."""

    def shapes(self) -> list[Batch]:
        """Return a batch of each shape that is expected."""


class SparseLoss(NamedTuple):
    """A loss for a module of tables, of which a batch reads only a few rows.

    `fit` then updates only those rows, by plain gradient descent. `rows_read(batch)` gives their
    indices by each table's name, and `of_rows(rows, batch)` gives the summed loss and its weight.
    """

    rows_read: Callable[[Batch], dict[str, Int[Array, "rows some"]]]
    of_rows: Callable[[dict[str, Float[Array, "rows some width"]], Batch], tuple[Array, Array]]
