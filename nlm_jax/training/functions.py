"""A user's loss, batches and evaluation, in the form that the trainer takes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nlm_jax.errors import NlmError, listing
from nlm_jax.training.task import Batch

Loss = Callable[[Any, Batch, PRNGKeyArray], Any]
Evaluate = Callable[[Any], Mapping[str, Any]]
LOGGED_ALREADY = {"step", "loss", "gradient_norm"}


class Functions:
    loss_unit = 1.0

    def __init__(
        self,
        loss: Loss,
        batches: Callable[[int], Batch] | Iterable[Batch],
        evaluate: Evaluate | None,
        accumulate: int,
    ) -> None:
        if isinstance(batches, Mapping) or not (callable(batches) or isinstance(batches, Iterable)):
            raise NlmError(
                f"The batches are a {type(batches).__name__}.\n"
                "Give a function from a step to its batch, or an iterable of batches."
            )
        self._loss, self._batches, self._evaluate = loss, batches, evaluate
        self._accumulate = accumulate
        self._rest: Iterator[Batch] | None = None

    def batch(self, step: int) -> tuple[Batch, int]:
        batch = jax.tree.map(_as_array, self._batch_of(step))
        rows = [array.shape[0] if array.shape else 1 for array in jax.tree.leaves(batch)]
        if self._accumulate > 1 and (len(set(rows)) != 1 or rows[0] % self._accumulate):
            raise NlmError(
                f"train.accumulate is {self._accumulate}, but the arrays of batch {step} have "
                f"{listing(rows)} rows.\nGive them all one number of rows, a multiple of that."
            )
        return batch, max(rows[:1], default=1)

    def _batch_of(self, step: int) -> Batch:
        batches = self._batches
        if not isinstance(batches, Iterable):
            return batches(step)
        if isinstance(batches, Sequence) and batches:
            return batches[step % len(batches)]
        # The trainer asks for the steps in order, from the one that it resumes at.
        self._rest = self._rest or itertools.islice(_epochs(batches), step, None)
        return next(self._rest)

    def example_batches(self) -> list[Batch]:
        return []

    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> tuple[Any, ...]:
        assert key is not None
        given = self._loss(model, batch, key)
        parts = list(given) if isinstance(given, tuple) else [given]
        metrics = dict(parts.pop()) if isinstance(parts[-1], Mapping) else {}
        numbers = jax.tree.leaves(parts)
        if len(numbers) not in (1, 2) or any(map(jnp.ndim, (*numbers, *metrics.values()))):
            raise NlmError(
                f"The loss gives the shapes {jax.tree.map(jnp.shape, given)}.\nReturn a mean, or "
                "a sum and its weight, and after either perhaps a dict of single numbers."
            )
        if taken := sorted(LOGGED_ALREADY & metrics.keys()):
            raise NlmError(f"The log has {listing(taken)} already.\nGive yours another name.")
        total, weight = (*numbers, 1)[:2]
        return _float(total), _float(weight), jax.tree.map(_float, metrics)

    def evaluate(self, model: Any) -> dict[str, float]:
        metrics = self._evaluate(model) if self._evaluate else {}
        if not isinstance(metrics, Mapping):
            raise NlmError('evaluate gives no dict.\nName its numbers, as in {"loss": 0.5}.')
        return {name: float(value) for name, value in metrics.items()}

    def merit(self, metrics: dict[str, float]) -> list[float]:
        if "loss" not in metrics:
            raise NlmError("The best module has the lowest loss.\nHave evaluate give a `loss`.")
        return [-metrics["loss"]]


def _epochs(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Go through an iterable again and again, for as long as it gives anything."""
    total = 0
    while True:
        before = total
        for batch in batches:
            total += 1
            yield batch
        if total == before:
            raise NlmError(
                f"The batches ran out after {total:,} steps.\n"
                "Lower steps, or give a list or a loader that can be gone through again."
            )


def _as_array(values: Any) -> Any:
    if isinstance(values, jax.Array):
        return values
    array = np.asarray(values)
    if array.dtype.kind in "OSU":
        raise NlmError("A batch holds texts or objects.\nGive only numbers, such as token ids.")
    # It is copied, since a loader may write the next batch over it while the step still runs.
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=True)


def _float(number: Any) -> Array:
    return jnp.asarray(number, jnp.float32)
