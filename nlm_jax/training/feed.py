"""The batches of a run, whether they come from a function, a list or an iterator."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from nlm_jax.config.architecture import IGNORED
from nlm_jax.errors import NlmError, listing
from nlm_jax.runtime import hosts
from nlm_jax.training.interface import Batch, Batches

END = object()  # of an iterator


class Feed:
    def __init__(
        self,
        batches: Callable[[int], Batch] | Iterable[Batch],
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
        self._batches = batches
        # The library's own batches are checked already, and a host may lay out only its own rows.
        self._planned = batches if isinstance(batches, Batches) else None
        self.work = self._planned.work if self._planned else None
        self._accumulate, self._vocabulary = accumulate, vocabulary
        self._latest: dict[int, Batch] = {}
        self._iterator: Any = None
        self._taken = 0

    def batch(self, step: int) -> tuple[Batch, int]:
        """Return a step's batch, and the number of its examples."""
        batch = jax.tree.map(_as_array, self._batch_of(step))
        if not (self._latest or self._planned):
            _check_hosts_agree(batch)
        self._latest = {step - 1: self._latest.get(step - 1), step: batch}
        rows = [array.shape[0] if array.shape else 1 for array in jax.tree.leaves(batch)]
        if self._accumulate > 1 and (len(set(rows)) != 1 or rows[0] % self._accumulate):
            raise NlmError(
                f"train.accumulate is {self._accumulate}, but the arrays of batch {step} have "
                f"{listing(rows)} rows.\nGive them all one number of rows, a multiple of that."
            )
        return batch, self._planned.examples(step) if self._planned else max(rows[:1], default=1)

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
        """Go through an iterable again and again, for as long as it gives anything."""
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

    def recent(self, step: int) -> Batch:
        """Return the batch of one of the last two steps."""
        return self._latest[step]

    def blame(self, step: int) -> str | None:
        """Say what in the batch of one of the last two steps can have made the loss NaN."""
        batch = None if self._planned else self._latest.get(step)
        for path, array in jax.tree.leaves_with_path(batch):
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
        """Return an iterator's state as JSON can hold it. Grain's is a dict, or bytes."""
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

    def shapes(self) -> list[Batch]:
        """Return a batch of each shape that is known ahead."""
        return jax.tree.map(_as_array, self._planned.shapes()) if self._planned else []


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
    """Refuse batches that differ between the hosts, since each takes only its own rows."""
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
