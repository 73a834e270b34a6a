"""A user's loss, batches and evaluation, in the form that the trainer takes."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nlm_jax.errors import NlmError, listing
from nlm_jax.ops.losses import IGNORED
from nlm_jax.runtime import hosts
from nlm_jax.training.task import Batch

Loss = Callable[[Any, Batch, PRNGKeyArray], Any]
Evaluate = Callable[[Any], Mapping[str, Any]]
END = object()  # of an iterator
LOGGED_ALREADY = {"step", "loss", "gradient_norm"}


class Functions:
    loss_unit = 1.0

    def __init__(
        self,
        loss: Loss,
        batches: Callable[[int], Batch] | Iterable[Batch],
        evaluate: Evaluate | None,
        accumulate: int,
        vocabulary: int | None = None,
    ) -> None:
        if hasattr(batches, "__getitem__") and not isinstance(batches, Iterable):
            batches = _Indexed(batches)
        if isinstance(batches, Mapping) or not (callable(batches) or isinstance(batches, Iterable)):
            raise NlmError(
                f"The batches are a {type(batches).__name__}.\n"
                "Give a function from a step to its batch, or an iterable of batches."
            )
        self._loss, self._batches, self._evaluate = loss, batches, evaluate
        self._accumulate, self._vocabulary = accumulate, vocabulary
        self._latest: dict[int, Batch] = {}
        self._iterator: Any = None
        self._taken = 0

    def batch(self, step: int) -> tuple[Batch, int]:
        batch = jax.tree.map(_as_array, self._batch_of(step))
        if not self._latest:
            _check_hosts_agree(batch)
        self._latest = {step - 1: self._latest.get(step - 1), step: batch}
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
        while self._taken < step:
            self._next(batches)
        return self._next(batches)

    def _next(self, batches: Iterable[Batch]) -> Batch:
        """An iterable is gone through again and again, for as long as it gives anything."""
        if self._iterator is None or (batch := next(self._iterator, END)) is END:
            self._iterator = iter(batches)
            batch = next(self._iterator, END)
        if batch is END:
            raise NlmError(
                f"The batches ran out after {self._taken:,} steps.\n"
                "Lower steps, or give a list or a loader that can be gone through again."
            )
        self._taken += 1
        return batch

    def blame(self, step: int) -> str | None:
        for path, array in jax.tree.leaves_with_path(self._latest.get(step)):
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                continue
            values, name = np.asarray(array), f"batch{jax.tree_util.keystr(path)}"
            if values.dtype.kind == "f" and np.isnan(values).any():
                return f"{name} holds NaN.\nMend the data."
            if values.dtype.kind in "iu" and self._vocabulary:
                values = values[values != IGNORED]
                if (outside := values[(values < 0) | (values >= self._vocabulary)]).size:
                    return (
                        f"{name} holds {outside[0]}, and the vocabulary has {self._vocabulary:,} "
                        "tokens.\nIf that is a token's id, use the module's own tokenizer."
                    )
        if step == 0:
            return (
                "That is before any update, so the learning rate is not the cause.\n"
                "Check that each id has an embedding, and that each label is one of the classes."
            )
        return None

    def place(self) -> dict[str, Any] | None:
        """Grain's iterators have a state: a dict, or for a DataLoader bytes."""
        if not hasattr(self._iterator, "get_state"):
            return None
        state = self._iterator.get_state()
        held = {"bytes": state.hex()} if isinstance(state, bytes) else {"tagged": _tagged(state)}
        return {"taken": self._taken} | held

    def go_to(self, place: dict[str, Any]) -> None:
        iterator = iter(self._batches) if isinstance(self._batches, Iterable) else None
        if iterator is None or not hasattr(iterator, "set_state"):
            raise NlmError(
                "The run has the state of an iterator, but these batches have no set_state.\n"
                "Give the same kind of batches again, or a new out."
            )
        state = _untagged(place["tagged"]) if "tagged" in place else place.get("state")
        iterator.set_state(bytes.fromhex(place["bytes"]) if "bytes" in place else state)
        self._iterator, self._taken = iterator, place["taken"]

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

    def selection_score(self, metrics: dict[str, float]) -> list[float]:
        if "loss" not in metrics:
            raise NlmError("The best module has the lowest loss.\nHave evaluate give a `loss`.")
        return [-metrics["loss"]]


class _Indexed:
    """Python iterates over whatever takes the indices from 0, as PyTorch's data sets do."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self._items, Sized):
            return (self._items[index] for index in range(len(self._items)))  # type: ignore[index]
        return iter(self._items)


def _tagged(state: Any) -> Any:
    """Name each container's type, since JSON would turn tuples to lists, and keys to text."""
    if isinstance(state, Mapping):
        return ["dict", [_tagged(item) for item in state.items()]]
    if isinstance(state, list | tuple):
        return ["list" if isinstance(state, list) else "tuple", list(map(_tagged, state))]
    if isinstance(state, np.ndarray):
        return ["array", state.tolist(), state.dtype.str]
    if isinstance(state, bytes):
        return ["bytes", state.hex()]
    return state.item() if isinstance(state, np.generic) else state


def _untagged(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    kind, contents, *dtype = stored
    if kind in ("array", "bytes"):
        return np.array(contents, *dtype) if dtype else bytes.fromhex(contents)
    return {"dict": dict, "list": list, "tuple": tuple}[kind](map(_untagged, contents))


def _check_hosts_agree(batch: Batch) -> None:
    """Each host takes only its own rows of a batch, so the others' must be the same rows."""
    leaves = jax.tree.leaves(batch) if hosts.are_several() else ()
    whole = [a for a in leaves if not isinstance(a, jax.Array) or a.is_fully_addressable]
    if not hosts.agree([zlib.crc32(np.asarray(array).tobytes()) for array in whole]):
        raise NlmError(
            "The hosts give fit different batches, of which each would use only a part.\n"
            "Give every host the same whole batches, with the same seed and no sharding."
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
