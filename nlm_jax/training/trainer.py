"""The training loop: steps, evaluation, checkpoints, and the ways in which it stops."""

import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

import jax
from flax import nnx
from jax.sharding import Mesh

from nlm_jax import console, heap
from nlm_jax.errors import Diverged, Interrupted, NlmError, TrainingError
from nlm_jax.parameters import LowRank, buffer_names, split_parameters
from nlm_jax.runtime import hosts
from nlm_jax.training import muon
from nlm_jax.training.branching import Parent
from nlm_jax.training.checkpoints import Checkpoints
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.display import Display
from nlm_jax.training.event_files import tensorboard
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.signals import Agreement, StopRequest
from nlm_jax.training.sparse_step import SparseStep
from nlm_jax.training.state import Outcome
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Blaming, SparseTask, Stateful, Task
from nlm_jax.training.tracking import Meter, Tracker

PROFILED = range(5, 10)  # steps after the start, once it has settled


@dataclass
class Progress:
    """What a run must remember besides its arrays."""

    step: int = 0
    best_step: int | None = None
    best_merit: list[float] | None = None
    evaluations_since_best: int = 0
    unlogged_loss: float = 0.0
    unlogged_weight: float = 0.0
    unlogged_metrics: dict[str, list[float]] = field(default_factory=dict)
    examples: int = 0
    seconds: float = 0.0  # in steps alone: not compiling, evaluating or saving
    place_in_data: Any = None  # of batches that are not a function of the step

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds


class Trained(NamedTuple):
    model: Any
    progress: Progress
    updates: dict[str, LowRank]  # LoRA's, which are among the model's parameters


class _Running(NamedTuple):
    """A step that the devices have been given."""

    outcome: Outcome
    examples: int


def run_training(
    model: nnx.Module,
    task: Task | SparseTask,
    schedule: TrainerConfig,
    mesh: Mesh,
    run: RunFolder,
    meter: Meter,
    trackers: Sequence[Tracker] = (),
    afterwards: Callable[[Any, TrainStep], tuple[Any, dict[str, float]]] | None = None,
    keep: Callable[[Any, int], None] | None = None,
) -> Trained:
    """Train, or resume, and return the model to keep. This uses up the arrays of `model`.

    `afterwards` gets that model and the compiled step, with which it may train others. It
    returns the model to keep, and any metrics that are to close the log. `keep` gets the model
    and the step of each checkpoint that is kept.
    """
    # On a CPU a save in the background has no core to spare, and needs a copy of the state.
    in_background = jax.default_backend() != "cpu"
    with closing(Checkpoints(run.checkpoints, in_background=in_background)) as checkpoints:
        trainer = _Trainer(model, task, schedule, mesh, run, checkpoints, meter, keep)
        with tensorboard(run.tensorboard, trainer.progress.step + 1) as events:
            trainer.trackers += [events, *(trackers if hosts.is_first() else ())]
            model, progress, updates = trainer.train()
            if afterwards and isinstance(trainer.train_step, TrainStep):
                model, metrics = afterwards(model, trainer.train_step)
                last = (line for line in run.metrics.lines() if line["step"] == progress.step)
                if metrics and not any("eval_loss" in line for line in last):
                    trainer.log_evaluation(metrics)
            return Trained(model, progress, updates)


class _Trainer:
    def __init__(
        self,
        model: nnx.Module,
        task: Task | SparseTask,
        schedule: TrainerConfig,
        mesh: Mesh,
        run: RunFolder,
        checkpoints: Checkpoints,
        meter: Meter,
        keep: Callable[[Any, int], None] | None,
    ) -> None:
        self.mesh, self.meter, self.keep, self.trackers = mesh, meter, keep, list[Tracker]()
        self.task, self.schedule, self.run, self.checkpoints = task, schedule, run, checkpoints
        graph, parameters = split_parameters(model)
        buffers = {name: parameters.pop(name) for name in buffer_names(model)}
        parameters, frozen = schedule.adaptation.split(parameters, schedule.seed)
        self.frozen = frozen
        if frozen:
            console.say(f"{sum(p.size for p in parameters.values()):,} parameters are trained.")
        if schedule.optim.name == "muon" and not schedule.custom_optimizer:
            console.say(muon.describe(parameters, schedule.optim.muon_on))
        self.train_step = (
            SparseStep(graph, task, schedule, mesh, parameters)
            if isinstance(task, SparseTask)
            else TrainStep(graph, task, schedule, mesh, parameters, frozen, buffers)
        )
        # Compiling has a peak of memory of its own, so it comes before the optimizer's state.
        with console.spinner("Compiling the training step"):
            for batch in task.example_batches():
                self.train_step.compile(batch)
        self.state, self.progress = self.train_step.initial_state(parameters), Progress()
        if checkpoints.steps():
            self._resume()
        elif schedule.branch:
            self._branch(Parent.named(schedule.branch))
        else:
            self._take_logs(run)
        if isinstance(task, Stateful) and self.progress.place_in_data is not None:
            task.go_to(self.progress.place_in_data)
        self.display = Display(self.progress.step, schedule.steps)
        self.running: _Running | None = None

    def _resume(self) -> None:
        self.state, stored = self.checkpoints.restore_newest(like=_discard(self.state))
        self.progress = Progress(**stored)
        console.say(f"Resuming from step {self.progress.step}.")
        self._take_logs(self.run)

    def _branch(self, parent: Parent) -> None:
        """The checkpoint is saved here at once, after which the parent may be deleted."""
        theirs = Checkpoints(parent.run.checkpoints, in_background=False, is_ours=False)
        with closing(theirs):
            self.state, stored = theirs.restore(parent.step, like=_discard(self.state))
        self.progress = dataclasses.replace(
            Progress(**stored), best_step=None, best_merit=None, evaluations_since_best=0
        )
        console.say(f"Branching from step {parent.step} of {parent.run.name}.")
        self._take_logs(parent.run)
        self._save(best=False, kept=False)

    def _take_logs(self, source: RunFolder) -> None:
        self.run.metrics.begin_with(source.metrics.lines(), self.progress.step)
        self.run.costs.begin_with(source.costs.lines(), self.progress.step)

    def train(self) -> Trained:
        first = self.progress.step + min(
            PROFILED.start, self.schedule.steps - self.progress.step - 1
        )
        with (
            StopRequest() as stop,
            self.display,
            ExitStack() as profile,
            heap.keeping_freed_memory(jax.default_backend()),
        ):
            agreement = Agreement(stop, self.mesh)
            self.clock = time.perf_counter()
            for step in range(self.progress.step, self.schedule.steps):
                if self._out_of_patience():
                    console.say(
                        f"Stopping early: no better in {self.schedule.patience} evaluations."
                    )
                    break
                if self.schedule.profile and step == first:
                    profile.enter_context(jax.profiler.trace(self.run.tensorboard))
                elif step == first + len(PROFILED):
                    profile.close()
                self._start_step(step)
                self._after_step(step + 1, agreement)
            self.checkpoints.wait()
        if cause := agreement.final_cause():  # it came during the last save
            self._interrupted(cause)
        self.train_step.release_memory()
        _discard(self.state.optimizer)
        state, best = self.state._replace(optimizer=()), self.progress.best_step
        if best is not None and best not in self.checkpoints.steps():
            console.warn(f"The best checkpoint, of step {best}, is gone. The last model is kept.")
            self.progress.best_step = None
        elif best is not None and best != self.progress.step:
            state, _ = self.checkpoints.restore(best, like=_discard(state))
        updates = self.schedule.adaptation.updates(state.weights, self.frozen)
        return Trained(self.train_step.model(state.weights), self.progress, updates)

    def _out_of_patience(self) -> bool:
        return 0 < self.schedule.patience <= self.progress.evaluations_since_best

    def _start_step(self, step: int) -> None:
        batch, examples = self.task.batch(step)
        if isinstance(self.task, Stateful):
            self.progress.place_in_data = self.task.place()
        if not self.train_step.is_compiled(batch):
            with self._pause("compiling"):
                self.train_step.compile(batch)
        self.state, outcome = self.train_step(self.state, batch, step)
        # Each loss is read one step late, so the devices never wait for the host.
        self._finish_step()
        self.running = _Running(outcome, examples)

    def _finish_step(self) -> None:
        if self.running is None:
            return
        running, self.running = self.running, None
        loss_sum, weight, gradient_norm = map(float, running.outcome[:3])
        progress, now = self.progress, time.perf_counter()
        progress.step += 1
        if not math.isfinite(loss_sum + gradient_norm):
            self._diverged()
        progress.seconds += now - self.clock
        self.clock = now
        progress.examples += running.examples
        progress.unlogged_loss += loss_sum * self.task.loss_unit
        progress.unlogged_weight += weight
        for name, value in running.outcome.metrics.items():
            progress.unlogged_metrics.setdefault(name, []).append(float(value))
        if self._due(progress.step, self.schedule.log_every):
            self._log_training(gradient_norm)
        left = (self.schedule.steps - progress.step) * progress.seconds / progress.step
        loss = loss_sum * self.task.loss_unit / (weight or 1)
        self.display.advance(
            progress.step, loss, self.meter.speeds(progress.examples_per_second), left
        )

    def _log_training(self, gradient_norm: float) -> None:
        progress = self.progress
        line = {
            "step": progress.step,
            "loss": progress.unlogged_loss / (progress.unlogged_weight or 1),
            "lr": self.schedule.learning_rate(progress.step - 1),
            "gradient_norm": gradient_norm,
        }
        if self.schedule.custom_optimizer:  # which keeps its rate to itself
            del line["lr"]
        line |= {name: fmean(values) for name, values in progress.unlogged_metrics.items()}
        self._log(line, self.meter.speeds(progress.examples_per_second))
        costs = self.meter.costs(progress.examples, progress.seconds)
        self.run.costs.add({"step": progress.step} | costs)
        progress.unlogged_loss = progress.unlogged_weight = 0.0
        progress.unlogged_metrics = {}

    def log_evaluation(self, metrics: dict[str, float]) -> None:
        self._log({"step": self.progress.step} | {f"eval_{k}": v for k, v in metrics.items()}, {})

    def _log(self, line: dict[str, float], speeds: dict[str, float]) -> None:
        self.run.metrics.add(line)  # with no speeds, so that a run's file is the same every time
        for tracker in self.trackers:
            tracker(line | speeds)

    def _after_step(self, done: int, stop: Agreement) -> None:
        best = False
        if self._due(done, self.schedule.eval_every):
            with self._pause("evaluating"):
                best = self._evaluate()
        cause = stop.cause()  # read once: a signal that comes during this save waits for the next
        due = self._due(done, self.schedule.checkpoint_every)
        kept = bool(self.schedule.keep_every and self._due(done, self.schedule.keep_every))
        if best or due or kept or cause or self._out_of_patience():
            with self._pause("saving"):
                self._save(best, kept)
        if cause:
            self._interrupted(cause)

    def _save(self, best: bool, kept: bool) -> None:
        """The checkpoint comes last, so that whatever it stands for has been written."""
        step, progress = self.progress.step, dataclasses.asdict(self.progress)
        if kept and self.keep:
            self.keep(self.train_step.model(self.state.weights), step)
        self.run.publish()
        self.checkpoints.save(step, self.state, progress, best=best, kept=kept)

    def _interrupted(self, cause: signal.Signals) -> NoReturn:
        self.checkpoints.wait()
        raise Interrupted(
            f"Stopped by {cause.name}, and saved at step {self.progress.step} of "
            f"{self.schedule.steps}.\nRun the same command to resume.",
            cause,
        )

    def _evaluate(self) -> bool:
        """Log the metrics, and say whether they are the best so far."""
        progress = self.progress
        metrics = self.task.evaluate(self.train_step.model(self.state.weights))
        if not metrics:
            return False
        if not math.isfinite(metrics.get("loss", 0)):
            self._diverged()
        self.log_evaluation(metrics)
        chooses = self.schedule.keep_best
        selection_score = self.task.selection_score(metrics) if chooses else []
        best = chooses and (progress.best_merit is None or selection_score > progress.best_merit)
        if best:
            progress.best_step, progress.best_merit = progress.step, selection_score
            progress.evaluations_since_best = 0
        elif chooses and progress.step > self.schedule.warmup_steps:
            progress.evaluations_since_best += 1
        shown = dict.fromkeys([*list(metrics)[:2], "loss"])  # what fits on a line
        figures = "  ".join(f"{name} {metrics[name]:.4g}" for name in shown if name in metrics)
        console.say(f"eval at step {progress.step}: {figures}{'  (best)' if best else ''}")
        return best

    def _due(self, done: int, every: int) -> bool:
        return done % every == 0 or done == self.schedule.steps

    @contextmanager
    def _pause(self, activity: str) -> Iterator[None]:
        """Let the running step finish, and keep what follows off the clock."""
        self._finish_step()
        self.train_step.release_memory()
        self.display.activity(activity)
        yield
        self.clock = time.perf_counter()

    def _diverged(self) -> NoReturn:
        with suppress(TrainingError):
            self.run.publish()
        if isinstance(self.task, Blaming) and (cause := self.task.blame(self.progress.step - 1)):
            raise NlmError(f"The loss is not finite at step {self.progress.step}. {cause}")
        lr, lower = self.schedule.optim.lr, ""
        if lr and not self.schedule.custom_optimizer:
            lower = f", such as --set optim.lr={min(lr / 10, 1e-4):.2g} (it was {lr:.2g})"
        raise Diverged(
            f"The loss is not finite at step {self.progress.step}, so training stopped.\n"
            f"Start again in a new --out with a lower learning rate{lower}. "
            "If the run was in bfloat16, float32 may help: a task's setting is train.precision."
        )


def _discard(arrays: Any) -> Any:
    """Free the arrays now, whoever else refers to them, and return their shapes and shardings."""

    def discard(array: jax.Array) -> jax.ShapeDtypeStruct:
        abstract = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        array.delete()
        return abstract

    return jax.tree.map(discard, arrays)
