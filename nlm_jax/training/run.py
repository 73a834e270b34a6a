"""The one lifecycle of a run: claim its folder, check it, begin, log, and finish."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import jax
import numpy as np

from nlm_jax import console
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import KEYS, as_settings, as_tables, automatic_settings, flatten
from nlm_jax.config.stored import DIVIDING, ResumeState, Stored, as_begun, resume_state
from nlm_jax.errors import NlmError
from nlm_jax.files import atomically, user_path, write_json
from nlm_jax.runtime import hardware, hosts
from nlm_jax.training.changes import Parent, check_resume, inherited
from nlm_jax.training.interface import Batch, Tracker
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.version import __version__

PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")
# These say where and how to read. What they lead to is compared instead, by its fingerprint.
READING = {
    "model.name",
    "train.distill_from",
    *(key for key in KEYS if key.startswith("data.")),
} - {
    "data.max_length",
    "data.eval_share",
    "data.prefix",
    "data.windows",
    "data.truncation_side",
    "data.weights",
}
OF_A_MODULE = {
    "shapes": "the module or the optimizer has other arrays",
    "frozen": "the frozen weights have other values",
}


@dataclass
class Progress:
    """What a run must remember besides its arrays. The names are part of a checkpoint's format."""

    step: int = 0
    best_step: int | None = None
    best_merit: list[float] | None = None  # the selection score of that step
    evaluations_since_best: int = 0
    unlogged_loss: float = 0.0
    unlogged_weight: float = 0.0
    unlogged_metrics: dict[str, list[float]] = field(default_factory=dict)
    examples: int = 0
    seconds: float = 0.0  # in steps alone: not compiling, evaluating or saving
    place_in_data: Any = None  # of batches that are not a function of the step


class Run(RunFolder):
    """A run folder that this process holds, from `with Run(out) as run` to the end of that block.

    `fit` makes one from its `out`, and begins and finishes it. A program that does more in the same
    folder, as `train` does, calls `inherit`, `check` and `begin` itself, passes the run to `fit` as
    `out`, and then calls `finish`. Without a place, the run is thrown away.
    """

    def __init__(self, place: str | Path | None) -> None:
        hosts.join()
        self._exits = ExitStack()
        self.is_kept = place is not None
        super().__init__(user_path(place or self._exits.enter_context(TemporaryDirectory())))
        self.progress = Progress()
        self.speeds: dict[str, float] = {}
        self.has_begun = False
        self.has_finished = False
        self.parent: Parent | None = None
        self.on_keep: Callable[[Any, int], None] | None = None
        self._trackers: list[Tracker] = []
        self._seconds: dict[str, float] = {}
        self._activity, self._since = "preparing", time.perf_counter()

    def __enter__(self) -> Self:
        self._exits.enter_context(self.claimed())
        self._exits.enter_context(hardware.advice_on_memory())
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._exits.__exit__(*error)

    def inherit(self, asked: RunConfig) -> RunConfig:
        """Return the asked config, with what it inherits from its stored run or from its parent."""
        stored, branch = self.fetched().stored_config(), asked.train.branch
        has_state = self.has_checkpoints() or self.results.exists()
        # Until `fit` has saved a checkpoint, a mended script may start it afresh.
        if stored and stored["task"] == asked.task == "fit" and not has_state:
            stored = None
        # A branch needs its parent only until it has a checkpoint of its own.
        if branch and not has_state and (not stored or stored["train"].get("branch") == branch):
            self.parent = Parent.named(branch)
            stored = self.parent.stored
        if stored and branch:
            if stored["task"] != asked.task:
                raise NlmError(
                    f"A branch has its parent's task, which is {stored['task']}.\n"
                    f"For another task, give --model {branch} in place of --from."
                )
            asked = inherited(asked, stored)
        self._stored: Stored | None = stored
        self._asked = as_begun(asked, stored)
        return self._asked

    @property
    def resume_state(self) -> ResumeState:
        """What the run that this one goes on from has kept."""
        return resume_state(self._stored, (self.parent.run if self.parent else self).tokenizer)

    def check(self, config: RunConfig, fingerprints: Mapping[str, str | None]) -> RunConfig:
        """Return the resolved config with which the run goes on, or refuse one that has changed.

        `fingerprints` are digests of its inputs, by the setting that names each.
        """
        self._fingerprints = dict(fingerprints)
        if self._stored is None:
            return config
        before, now = flatten(self._stored), json.loads(json.dumps(as_settings(config)))

        def change(key: str) -> str:
            if key in OF_A_MODULE:
                return OF_A_MODULE[key]
            if before.get(key) != now[key]:
                return f"{key} was {before.get(key)}, and is now {now[key]}"
            return f"what is read from {now[key]} ({key}) has changed"

        digests = self._stored["fingerprints"]
        changes = [change(key) for key in fingerprints if digests.get(key) != fingerprints[key]]
        return check_resume(config, self._asked, self._stored, self, self.parent, changes, READING)

    def begin(self, config: RunConfig, **more: Any) -> None:
        """Settle what config.json is to hold, and reopen a finished run that is being extended."""
        stored, automatic = self._stored, automatic_settings(self._asked)
        if stored:
            is_longer = config.train.steps != stored["train"]["steps"]
            if is_longer:
                self.reopen()
            if is_longer or self.parent:
                still = {*automatic, *DIVIDING, "model.name"}
                automatic = [key for key in stored["automatic"] if key in still]
            else:
                automatic = stored["automatic"]
            # A run keeps its format, which says how its data and its base model are read.
            more["format_version"] = stored["format_version"]
        self.automatic: list[str] = automatic
        self._record = as_tables(config) | more
        self._record |= {
            "automatic": automatic,
            "fingerprints": self._fingerprints,
            "earlier_weights": (stored or {}).get("earlier_weights", []),
            "nlm_jax_version": __version__,
        }
        self.has_begun = True
        self.has_finished = self.results.exists()
        if self.has_finished:
            console.say(f"{self.name} has finished already, and is left as it is.")

    def store_config(self) -> None:
        """Write config.json. Until then, a run that fails leaves nothing behind."""
        if self.is_kept:
            self.write_config(self._record | _environment())
            self.publish()

    def track(self, trackers: list[Tracker], first_step: int) -> None:
        """Pass each line of the log from this step on to TensorBoard and to the trackers."""
        if not hosts.is_first():
            return
        self._trackers = list(trackers)
        if self.is_kept:
            events = self._exits.enter_context(tensorboard(self.tensorboard, first_step))
            self._trackers.insert(0, events)

    def log(self, line: dict[str, float], speeds: Mapping[str, float] | None = None) -> None:
        """Add a line to the log. Only trackers get speeds, so that the file is repeatable."""
        self.metrics.add(line)
        for tracker in self._trackers:
            tracker(line | dict(speeds or {}))

    def log_layers(self, measures: Mapping[str, Mapping[str, float]]) -> None:
        """Log each measure of each layer. Trackers get names such as `gradient_norm/stack.0`."""
        step = {"step": self.progress.step}
        self.layers.add(step | dict(measures))
        flat = {f"{name}/{k}": v for name, layers in measures.items() for k, v in layers.items()}
        for tracker in self._trackers:
            tracker(step | flat)

    def keep_batch(self, batch: Batch) -> None:
        """Store a batch's arrays by their dotted paths, such as `inputs.ids`. All hosts call it."""
        arrays: Any = {}
        for path, array in jax.tree.leaves_with_path(batch):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "batch"
            arrays[name] = hosts.on_host(array) if isinstance(array, jax.Array) else array
        if hosts.is_first():
            with atomically(self.diverged) as draft, draft.open("wb") as file:
                np.savez(file, **arrays)

    def log_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Log the scores of the latest step."""
        self.log({"step": self.progress.step} | {f"eval_{k}": v for k, v in metrics.items()})

    @property
    def kept_step(self) -> int:
        """The step of the module that `fit` returned."""
        return self.progress.best_step or self.progress.step

    def turn_to(self, activity: str) -> None:
        """Count the time from now on toward this activity, in the results' `seconds`."""
        now = time.perf_counter()
        self._seconds[self._activity] = self._seconds.get(self._activity, 0) + now - self._since
        self._activity, self._since = activity, now

    def summary(self) -> dict[str, Any]:
        """Return the run's speeds, its numbers of steps, and where this process's time went."""
        self.turn_to(self._activity)
        seconds = {activity: round(spent, 2) for activity, spent in self._seconds.items()}
        steps = {"steps": self.progress.step, "best_step": self.kept_step}
        return {**self.speeds, **steps, "seconds": seconds}

    def finish(self, results: Mapping[str, Any]) -> None:
        """Write results.json with the summary, to mark the run as finished. All hosts call it."""
        if hosts.is_first():
            write_json(self.results, {**results, **self.summary()})
        self.share()


def _environment() -> dict[str, Any]:
    """Describe what a run was made with, for whoever reads its folder later."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {"versions": versions, "git_commit": _commit()}


def _commit() -> str | None:
    """Name the working folder's commit, with -dirty after it if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=10
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Tracker]:
    """Open an event file, which hides what an earlier attempt wrote from `first_step` on."""
    with _without_pytorch():
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

    def write(line: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": v} for name, v in line.items() if name != "step"]
        add(int(line["step"]), summary={"value": values})

    def add(step: int, **what: object) -> None:
        writer.write_event(Event(wall_time=time.time(), step=step, **what))
        writer.flush()

    folder.mkdir(exist_ok=True)
    # SummaryWriter writes in a thread, where a full disk would hang the run.
    with closing(EventsWriter(str(folder / "events"), f".{os.getpid()}")) as writer:
        add(first_step, session_log={"status": "START"})
        yield write


@contextmanager
def _without_pytorch() -> Iterator[None]:
    """Keep tensorboardX from importing PyTorch, which takes seconds and 200 MB."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]
