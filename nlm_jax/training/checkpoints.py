"""Orbax checkpoints: the latest, to resume from, and the best, to export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from nlm_jax.errors import TrainingError, first_line
from nlm_jax.parameters import Parameters
from nlm_jax.training.step import State


class Checkpoints:
    """A checkpoint has three items: `parameters`, `optimizer` and `progress`."""

    def __init__(self, folder: epath.Path, *, in_background: bool) -> None:
        """The path must be absolute: Orbax takes a relative one, and fails on it later."""
        self._folder = folder
        best = policies.BestN(get_metric_fn=_rank, n=1)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(1), best]),
            best_fn=_rank,  # without it, a reopened manager forgets which was best
            enable_async_checkpointing=in_background,
            cleanup_tmp_directories=True,
        )
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        arrays = ocp.PyTreeCheckpointHandler(use_compression=False)  # weights barely compress
        for item in ("parameters", "optimizer"):
            registry.add(item, ocp.args.PyTreeSave, arrays)
            registry.add(item, ocp.args.PyTreeRestore, arrays)
        self._manager = ocp.CheckpointManager(
            self._folder, options=options, handler_registry=registry
        )

    def steps(self) -> Sequence[int]:
        return self._manager.all_steps()

    def save(self, step: int, state: State, progress: dict[str, Any], *, best: bool) -> None:
        items = ocp.args.Composite(
            parameters=ocp.args.PyTreeSave(state.parameters),
            optimizer=ocp.args.PyTreeSave(dict(_named_leaves(state.optimizer))),
            progress=ocp.args.JsonSave(progress),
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

    def restore(self, step: int, like: State) -> tuple[State, dict[str, Any]]:
        """The state and progress at a step, with the shapes and shardings of `like`."""
        leaves = _named_leaves(like.optimizer)
        stored = self._restore(step, "optimizer", _arrays_like(dict(leaves)))
        optimizer = jax.tree.unflatten(
            jax.tree.structure(like.optimizer), [stored[n] for n, _ in leaves]
        )
        state = State(self.restore_parameters(step, like.parameters), optimizer)
        return state, self._restore(step, "progress", ocp.args.JsonRestore())

    def restore_parameters(self, step: int, like: Parameters) -> Parameters:
        return self._restore(step, "parameters", _arrays_like(like))

    def _restore(self, step: int, item: str, how: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax and TensorStore raise all kinds
            raise TrainingError(
                f"{self._folder / str(step)} cannot be read: {first_line(error)}\n"
                "Move that checkpoint away, and the run resumes from an earlier one or the start."
            ) from error

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TrainingError(
                f"A checkpoint could not be saved in {self._folder}: {first_line(error)}\n"
                "Check the free space there, and run the same command to resume."
            ) from error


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


def _arrays_like(like: Parameters) -> ocp.args.PyTreeRestore:
    return ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
