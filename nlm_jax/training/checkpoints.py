"""Orbax checkpoints: the latest two, to resume from; the best, to export; and those to keep."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array
from orbax.checkpoint import checkpoint_managers as policies

from nlm_jax import console
from nlm_jax.errors import TrainingError, first_line
from nlm_jax.parameters import Parameters, checksum
from nlm_jax.runtime import hosts
from nlm_jax.training.step import State

SUMS = "checksums"  # in `progress`. Orbax would not notice a changed byte in an array
PASSING = "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"


class _Manager(ocp.CheckpointManager):
    def metrics(self, step: int) -> Any:
        """Pass over a damaged file, which would hide every checkpoint when Orbax opens them."""
        try:
            return super().metrics(step)
        except ValueError:
            return None

    def reached_preemption(self, step: int) -> bool:
        """Say no: the trainer handles the signal, and JAX's service for that is not running."""
        return False


class _Kept(policies.PreservationPolicy):
    """A checkpoint says itself that it is kept, so a new `train.keep_every` deletes none."""

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> Sequence[bool]:
        return [bool((each.metrics or {}).get("kept")) for each in checkpoints]


class Checkpoints:
    """A checkpoint has `progress`, and an item for each field of the state that is not empty."""

    def __init__(self, folder: epath.Path, *, in_background: bool, is_ours: bool = True) -> None:
        """Open an absolute path. Orbax takes a relative one too, and fails on it later."""
        self._folder = folder
        wanted = [policies.LatestN(2), policies.BestN(get_metric_fn=_rank, n=1), _Kept()]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(wanted),
            best_fn=_rank,  # without it, a reopened manager forgets which was best
            enable_async_checkpointing=in_background,
            cleanup_tmp_directories=is_ours,  # Another run may be in the middle of a save.
            create=is_ours,
        )
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        arrays = ocp.PyTreeCheckpointHandler(use_compression=False)  # weights barely compress
        for item in State._fields:
            registry.add(item, ocp.args.PyTreeSave, arrays)
            registry.add(item, ocp.args.PyTreeRestore, arrays)
        self._manager = _Manager(self._folder, options=options, handler_registry=registry)

    def steps(self) -> Sequence[int]:
        return self._manager.all_steps()

    def save(
        self, step: int, state: State, progress: dict[str, Any], *, best: bool, kept: bool = False
    ) -> None:
        arrays = jax.tree.map(_storable, _items(state))
        sums = {item: checksum(tree) for item, tree in arrays.items()}
        items = ocp.args.Composite(
            **{item: ocp.args.PyTreeSave(tree) for item, tree in arrays.items()},
            progress=ocp.args.JsonSave(progress | {SUMS: sums}),
        )
        with self._saving():
            self._manager.save(step, args=items, metrics={"best_at": step * best, "kept": kept})

    def wait(self) -> None:
        """Wait for a save in the background. Its failure shows only here, or at the next save."""
        with self._saving():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._saving():
            self._manager.close()

    def restore_newest(self, like: State) -> tuple[State, dict[str, Any]]:
        """Restore the newest readable checkpoint, and only then set any newer ones aside."""
        damaged: dict[int, TrainingError] = {}
        for step in sorted(self.steps(), reverse=True):
            try:
                restored = self.restore(step, like)
            except TrainingError as error:
                # Hosts read different shards, and so might each fall back to another step.
                if hosts.are_several() or _may_pass(error.__cause__):
                    raise
                damaged[step] = TrainingError(str(error))  # without frames, which hold arrays
                continue
            for newer, problem in damaged.items():
                console.warn(f"{first_line(problem)}. The run falls back to step {step}.")
                place = self._folder / str(newer)
                place.rename(place.parent / f"damaged-{newer}-at-{time.time():.0f}")
                self._manager.reload()
            return restored
        raise damaged[max(damaged)]

    def restore(self, step: int, like: State) -> tuple[State, dict[str, Any]]:
        """Read the state and progress at a step, with the shapes and shardings of `like`."""
        with self._reading(step):
            progress = self._progress(step)
            sums = progress.pop(SUMS, {})
            items = (self._arrays(step, *item, sums) for item in _items(like).items())
            arrays = [array for item in items for array in item]
            return jax.tree.unflatten(jax.tree.structure(like), arrays), progress

    def _arrays(self, step: int, item: str, like: Parameters, sums: dict[str, int]) -> list[Array]:
        wanted = jax.tree.map(_storable, like)
        how = ocp.args.PyTreeRestore(wanted, ocp.checkpoint_utils.construct_restore_args(wanted))
        arrays = self._item(step, item, how)
        if sums and sums[item] != checksum(arrays):
            raise ValueError(f"the checksum of its {item} is wrong")
        return [
            jax.random.wrap_key_data(arrays[name], dtype=tree.dtype)
            if _is_key(tree)
            else arrays[name]
            for name, tree in like.items()
        ]

    def _progress(self, step: int) -> dict[str, Any]:
        return dict(self._item(step, "progress", ocp.args.JsonRestore()))

    def _item(self, step: int, item: str, how: Any) -> Any:
        return self._manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise all kinds
            raise TrainingError(
                f"{self._folder / str(step)} cannot be read: {first_line(error)}\n"
                "Try again. Or move it away, and the run resumes from an earlier one or the start."
            ) from error

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TrainingError(
                f"A checkpoint could not be saved in {self._folder}: {_cause(error)}.\n"
                "Check the free space there, and run the same command to resume."
            ) from error


def _cause(error: BaseException) -> str:
    """Find the system's reason, which TensorStore puts deep in a long message."""
    code = re.search(r"(?:OS error |os_error_code='|Errno )(\d+)", str(error))
    return os.strerror(int(code[1])) if code else first_line(error)


def _may_pass(error: BaseException | None) -> bool:
    """Tell a fault of the network, the permissions or the memory from one of the files."""
    kinds = ConnectionError, TimeoutError, PermissionError, MemoryError
    return isinstance(error, kinds) or bool(re.search(PASSING, str(error)))


def _rank(metrics: dict[str, int]) -> int:
    """Rank highest the last checkpoint that was a new best when it was saved."""
    return metrics["best_at"]


def _items(state: State) -> dict[str, Parameters]:
    named = {item: _named_leaves(tree) for item, tree in state._asdict().items()}
    return {item: arrays for item, arrays in named.items() if arrays}


def _named_leaves(tree: Any) -> Parameters:
    """Give names such as `mu.head.output.bias`, however optax nests its states."""
    named: Parameters = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        keys = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        name = jax.tree_util.keystr(keys, simple=True, separator=".") or "state"
        while name in named:  # Each link of a chain may have its own `count`.
            name += "_"
        named[name] = leaf
    return named


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _storable(array: Any) -> Any:
    """Turn a random key into its integers."""
    if not _is_key(array):
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, array).update(sharding=array.sharding)
    return jax.random.key_data(array)
