"""Orbax checkpoints: the latest two, to resume from, and the best, to export."""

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
from jaxtyping import Array, UInt32
from orbax.checkpoint import checkpoint_managers as policies

from nlm_jax import console, hosts
from nlm_jax.errors import TrainingError, first_line
from nlm_jax.parameters import Parameters
from nlm_jax.training.step import State

SUMS = "checksums"  # in `progress`. Orbax would not notice a changed byte in an array
PASSING = "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"


class _Manager(ocp.CheckpointManager):
    def metrics(self, step: int) -> Any:
        """Orbax reads every checkpoint's on opening, and one damaged file would hide them all."""
        try:
            return super().metrics(step)
        except ValueError:
            return None


class Checkpoints:
    """A checkpoint has three items: `parameters`, `optimizer` and `progress`."""

    def __init__(self, folder: epath.Path, *, in_background: bool) -> None:
        """The path must be absolute: Orbax takes a relative one, and fails on it later."""
        self._folder = folder
        best = policies.BestN(get_metric_fn=_rank, n=1)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(2), best]),
            best_fn=_rank,  # without it, a reopened manager forgets which was best
            enable_async_checkpointing=in_background,
            cleanup_tmp_directories=True,
        )
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        arrays = ocp.PyTreeCheckpointHandler(use_compression=False)  # weights barely compress
        for item in ("parameters", "optimizer"):
            registry.add(item, ocp.args.PyTreeSave, arrays)
            registry.add(item, ocp.args.PyTreeRestore, arrays)
        self._manager = _Manager(self._folder, options=options, handler_registry=registry)

    def steps(self) -> Sequence[int]:
        return self._manager.all_steps()

    def save(self, step: int, state: State, progress: dict[str, Any], *, best: bool) -> None:
        arrays = {"parameters": state.parameters, "optimizer": dict(_named_leaves(state.optimizer))}
        sums = {item: _checksum(own) for item, own in arrays.items()}
        items = ocp.args.Composite(
            **{item: ocp.args.PyTreeSave(own) for item, own in arrays.items()},
            progress=ocp.args.JsonSave(progress | {SUMS: sums}),
        )
        with self._saving():
            self._manager.save(step, args=items, metrics={"best_at": step if best else 0})

    def wait(self) -> None:
        """Wait for a save in the background. Its failure shows only here, or at the next save."""
        with self._saving():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._saving():
            self._manager.close()

    def restore_newest(self, like: State) -> tuple[State, dict[str, Any]]:
        """Of those that can be read. Newer ones are set aside, but only once one has been read."""
        damaged: dict[int, TrainingError] = {}
        for step in sorted(self.steps(), reverse=True):
            try:
                restored = self._restore(step, like)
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

    def restore_parameters(self, step: int, like: Parameters) -> Parameters:
        with self._reading(step):
            return self._arrays(step, "parameters", like)

    def _restore(self, step: int, like: State) -> tuple[State, dict[str, Any]]:
        """The state and progress at a step, with the shapes and shardings of `like`."""
        leaves, tree = _named_leaves(like.optimizer), jax.tree.structure(like.optimizer)
        with self._reading(step):
            progress = self._progress(step)
            stored = self._arrays(step, "optimizer", dict(leaves))
            optimizer = jax.tree.unflatten(tree, [stored[name] for name, _ in leaves])
            state = State(self._arrays(step, "parameters", like.parameters), optimizer)
            return state, {name: value for name, value in progress.items() if name != SUMS}

    def _arrays(self, step: int, item: str, like: Parameters) -> Parameters:
        how = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
        arrays, sums = self._item(step, item, how), self._progress(step).get(SUMS)
        if sums and sums[item] != _checksum(arrays):
            raise ValueError(f"the checksum of its {item} is wrong")
        return arrays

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
    """TensorStore gives the system's reason deep in a long message."""
    code = re.search(r"(?:OS error |os_error_code='|Errno )(\d+)", str(error))
    return os.strerror(int(code[1])) if code else first_line(error)


def _may_pass(error: BaseException | None) -> bool:
    """Whether the fault is of the network, the permissions or the memory, and not of the files."""
    kinds = ConnectionError, TimeoutError, PermissionError, MemoryError
    return isinstance(error, kinds) or bool(re.search(PASSING, str(error)))


def _rank(metrics: dict[str, int]) -> int:
    """The last checkpoint that was a new best when it was saved is the best of all."""
    return metrics["best_at"]


def _named_leaves(optimizer: Any) -> list[tuple[str, Any]]:
    """Names such as `mu.head.output.bias`, which do not depend on how optax nests its states."""
    return [
        (jax.tree_util.keystr(_without_indices(path), simple=True, separator="."), leaf)
        for path, leaf in jax.tree.leaves_with_path(optimizer)
    ]


def _without_indices(path: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))


def _checksum(arrays: Parameters) -> int:
    """The sum of their bits as 32-bit words, which is the same on any mesh."""
    # One at a time: hosts that ran several sums in different orders would wait for each other.
    return sum(int(_sum_of_words(array).block_until_ready()) for array in arrays.values()) % 2**32


@jax.jit
def _sum_of_words(array: Array) -> UInt32[Array, ""]:
    return array.view(jnp.uint32).sum()
