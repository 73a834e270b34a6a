"""A run's folder: its entries, claiming it, and refusing to overwrite it."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import filelock
import jax
from etils import epath

from nlm_jax.config.stored import upgraded
from nlm_jax.errors import NlmError, TrainingError
from nlm_jax.files import (
    FORMAT_VERSION,
    KEPT,
    LOCK,
    UNFINISHED,
    WEIGHTS,
    check_format,
    read_json,
    remove,
    remove_drafts,
    to_json,
    write_json,
    write_text,
)
from nlm_jax.runtime import hosts
from nlm_jax.runtime.buckets import Mirror, as_url

Line = dict[str, Any]


class Log:
    """A file of JSON lines, each about one step. Only the first host writes it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, line: Line) -> None:
        if hosts.is_first():
            with self.path.open("a", encoding="utf-8") as file:
                file.write(to_json(line) + "\n")

    def lines(self) -> list[Line]:
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        whole_lines = text.split("\n")[:-1]  # A kill may have torn the last one.
        lines = []
        for line in whole_lines:
            with suppress(ValueError):  # A power cut may leave zeros where a line was to be.
                lines.append(json.loads(line.lstrip("\0")))
        return lines

    def begin_with(self, lines: Iterable[Line], step: int) -> None:
        """Hold only those up to a step, since the later ones are about to be trained again."""
        if hosts.is_first():
            write_text(self.path, "".join(to_json(x) + "\n" for x in lines if x["step"] <= step))


class RunFolder:
    """The files of a run, to read them by. With several hosts, only the first writes.

    For a folder in a bucket, all but the checkpoints and the weights are in a local copy.
    """

    def __init__(self, place: Path) -> None:
        url = as_url(place)
        self._mirror = Mirror(url, jax.process_index()) if url else None
        self.name = url or str(place)
        self.path = path = self._mirror.path if self._mirror else place
        self.checkpoints = epath.Path(url or place.resolve()) / "checkpoints"
        self.weights = self.checkpoints.parent / WEIGHTS  # only of a finished run of `fit`
        self.tokenizer = path / "tokenizer"  # only of a run from a preset
        self.model = path / "model"
        self.adapter = path / "adapter"  # only of a run with LoRA
        self.folds = path / "folds.npz"  # the outputs of each finished fold of cross-validation
        self.trained_on = path / "trained_on.npy"  # a digest of each text that an encoder learned
        self.tensorboard = path / "tensorboard"
        self.report = path / "report.html"
        self.results = path / "results.json"  # written last, so it marks a finished run
        self._config = path / "config.json"
        self.metrics = Log(path / "metrics.jsonl")
        self.costs = Log(path / "costs.jsonl")  # apart, since seconds differ when a run is repeated
        self.layers = Log(path / "layers.jsonl")  # only with train.watch_every
        self.diverged = path / "diverged.npz"  # the batch whose loss was not finite

    def kept(self, step: int) -> Path:
        return self.path / KEPT / str(step)

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Take the folder for one run alone."""
        if not hosts.is_first():
            yield self
            return
        self._claim()
        try:
            yield self
        finally:
            self._release()

    def _claim(self) -> None:
        if os.fsencode(whole := str(self.checkpoints)) != whole.encode(errors="replace"):
            raise NlmError(
                f"The path of {self.name} is not in UTF-8, which checkpoints need.\n"
                "Use a UTF-8 locale, or give an --out whose whole path has no accents."
            )
        self.fetched()
        if self.path.is_file() or (self._has_contents() and self.stored_config() is None):
            raise NlmError(
                f"{self.name} exists and is not a run folder.\nGive --out a new or empty folder."
            )
        self._created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.path / LOCK)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise NlmError(
                f"Another process is training in {self.name}.\nWait for it, or give another --out."
            ) from None
        if self._mirror:
            try:
                self._mirror.lock()
            except NlmError:
                self._lock.release()
                raise
        for entry in (
            self.tokenizer,
            self.model,
            self.adapter,
            self.folds,
            self.trained_on,
            self.report,
            self.results,
            self._config,
            self.metrics.path,
            self.costs.path,
            self.layers.path,
            self.diverged,
        ):
            remove_drafts(entry)
        for draft in self.path.glob(f"{KEPT}/.*{UNFINISHED}"):
            remove(draft)
        if self._mirror and not (self.has_checkpoints() or self.results.exists()):
            shutil.rmtree(self.tokenizer, ignore_errors=True)  # its upload may have been cut off

    def fetched(self, with_model: bool = True) -> Self:
        """Bring the local copy up to date, if the folder is in a bucket."""
        if self._mirror:
            self._mirror.fetch(skip=() if with_model else ("model",))
        return self

    def share(self) -> None:
        """Let every host see what the first has written. They must all call this."""
        self.publish()
        hosts.wait_for_all()
        if not hosts.is_first():
            self.fetched()

    def publish(self) -> None:
        if self._mirror and hosts.is_first():
            try:
                self._mirror.publish(first=self._config.name, last=self.results.name)
            except NlmError as error:
                raise TrainingError(f"The run could not be stored. {error}") from error

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("[0-9]*"))

    def checkpoint_steps(self) -> list[int]:
        names = (entry.name for entry in self.checkpoints.glob("[0-9]*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def _release(self) -> None:
        if self._mirror:
            self._mirror.unlock()
        is_empty = not self._has_contents()  # bad input leaves nothing behind
        if is_empty:  # while the lock is held, or two later runs might each get one
            with suppress(OSError):
                (self.path / LOCK).unlink()
        self._lock.release()
        if is_empty and self._created:
            with suppress(OSError):
                self.path.rmdir()

    def _has_contents(self) -> bool:
        entries = self.path.iterdir() if self.path.is_dir() else ()
        return any(entry.name != LOCK and entry.suffix != UNFINISHED for entry in entries)

    def stored_config(self) -> dict[str, Any] | None:
        """Read config.json, as the present format would have it, if a run has begun here."""
        stored = read_json(self._config) if self._config.exists() else {}
        if "format_version" not in stored:
            return None
        check_format(self._config, stored)
        return upgraded(stored)

    def stored_steps(self) -> int | None:
        """Return the number of steps that config.json asks for."""
        stored = self.stored_config()
        return stored["train"]["steps"] if stored else None

    def write_config(self, config: dict[str, Any]) -> None:
        if hosts.is_first():
            write_json(self._config, {"format_version": FORMAT_VERSION} | config)

    def reopen(self) -> None:
        """Clear what a longer run outdates. A finished one's model and results go to `kept`."""
        if not hosts.is_first():
            return
        if self.results.exists():
            kept = self.kept(read_json(self.results)["best_step"])
            kept.parent.mkdir(exist_ok=True)
            shutil.copyfile(self.results, f"{kept}-{self.results.name}")
            for entry in (
                entry for entry in (self.model, self.adapter, self.report) if entry.exists()
            ):
                remove(place := kept if entry == self.model else Path(f"{kept}-{entry.name}"))
                entry.rename(place)
            self.publish()
        for outdated in (self.folds, self.report, self.adapter, self.model, self.results):
            remove(outdated)
            if self._mirror:
                self._mirror.remove(outdated.name)

    @classmethod
    def around(cls, model: Path) -> tuple[Self, int | None] | None:
        """Find the run that a model's folder lies in, and the step if it is a kept model."""
        if model.name == "model":
            return cls(model.parent), None
        is_kept = model.parent.name == KEPT and model.name.isdecimal()
        return (cls(model.parents[1]), int(model.name)) if is_kept else None
