"""The training loop: steps, evaluation, checkpoints, and the ways in which it stops."""

import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from statistics import fmean
from typing import Any, NoReturn

import jax
from jax.sharding import Mesh

from nlm_jax import console, heap
from nlm_jax.errors import Diverged, Interrupted, NlmError, TrainingError
from nlm_jax.parameters import Parameters
from nlm_jax.runtime import hardware
from nlm_jax.training import muon
from nlm_jax.training.changes import Parent
from nlm_jax.training.checkpoints import Checkpoints
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.diagnostics import ByLayer, Diagnostics
from nlm_jax.training.display import Display
from nlm_jax.training.feed import Feed
from nlm_jax.training.interface import Batch, Evaluate, Tracker
from nlm_jax.training.partition import Partition
from nlm_jax.training.run import Progress, Run
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.signals import Agreement, StopRequest
from nlm_jax.training.sparse_step import SparseStep
from nlm_jax.training.step import Outcome, TrainStep

PROFILED = range(5, 10)  # steps after the start, once it has settled


class Trainer:
    def __init__(
        self,
        parts: Partition,
        train_step: TrainStep | SparseStep,
        feed: Feed,
        config: TrainerConfig,
        mesh: Mesh,
        run: Run,
        evaluate: Evaluate | None,
        best_by: Callable[[dict[str, float]], list[float]],
    ) -> None:
        self.parts, self.train_step, self.feed, self.config = parts, train_step, feed, config
        self.mesh, self.run, self.evaluate, self.best_by = mesh, run, evaluate, best_by
        self.running: tuple[Outcome, int] | None = None  # on the devices, with its examples
        self._exits = ExitStack()
        self.diagnostics = Diagnostics(train_step) if isinstance(train_step, TrainStep) else None
        self.activations: dict[int, dict[str, ByLayer]] = {}  # by step, until that has finished

    @property
    def progress(self) -> Progress:
        return self.run.progress

    @cached_property
    def checkpoints(self) -> Checkpoints:
        """The run's checkpoints, which one that is thrown away opens only to keep its best."""
        # On a CPU a save in the background has no core to spare, and needs a copy of the state.
        opened = Checkpoints(self.run.checkpoints, in_background=jax.default_backend() != "cpu")
        return self._exits.enter_context(closing(opened))

    def train(self, trackers: Sequence[Tracker]) -> Parameters:
        """Train or resume, using up the trained arrays, and return the weights to keep."""
        with self._exits:
            self._start()
            self.run.track(list(trackers), self.progress.step + 1)
            self._take_steps()
            self.run.turn_to("saving")
            self.run.speeds = self._speeds()
            return self._kept_weights()

    def _start(self) -> None:
        trained, optim = self.parts.trained, self.config.optim
        if self.parts.frozen:
            console.say(f"{sum(p.size for p in trained.values()):,} parameters are trained.")
        if optim.name.endswith("muon") and not self.config.custom_optimizer:
            console.say(muon.describe(trained, optim.muon_on))
        self.peak_flops = self._peak_flops()
        self.run.turn_to("compiling")
        # Compiling has a peak of memory of its own, so it comes before the optimizer's state.
        with console.spinner("Compiling the training step"):
            for batch in self.feed.shapes():
                if not self.train_step.is_compiled(batch):
                    self.train_step.compile(batch)
        self.state = self.train_step.initial_state(trained)
        if self.run.is_kept and self.checkpoints.steps():
            self._resume()
        elif self.run.parent:
            self._branch(self.run.parent)
        else:
            self._take_logs(self.run)
        if self.progress.place_in_data is not None:
            self.feed.go_to(self.progress.place_in_data)
        self.display = Display(self.progress.step, self.config.steps)

    def _peak_flops(self) -> float | None:
        """Return the FLOP/s of all the devices, if the batches say what they cost."""
        if not (self.feed.work and self.feed.work.flops):
            return None
        each = hardware.present_devices().peak_flops or hardware.measured_flops(
            self.config.precision
        )
        # Simulated devices share the cores that the measurement had to itself.
        is_cpu = jax.default_backend() == "cpu"
        return each * (jax.process_count() if is_cpu else self.mesh.size)

    def _speeds(self) -> dict[str, float]:
        """Return the speeds. `mfu` is the model FLOPs utilisation (Chowdhery et al. 2022)."""
        rate = self.progress.examples / self.progress.seconds
        speeds = {"examples_per_second": rate}
        if work := self.feed.work:
            speeds["tokens_per_second"] = rate * work.tokens
            if work.flops and self.peak_flops:
                speeds["mfu"] = rate * work.flops / self.peak_flops
        return speeds

    def _costs(self) -> dict[str, float]:
        examples = self.progress.examples
        costs = {"seconds": self.progress.seconds, "examples": examples}
        if work := self.feed.work:
            costs["tokens"] = round(examples * work.tokens)
            if work.flops:
                costs["flops"] = examples * work.flops
        return costs

    def _resume(self) -> None:
        self.state, stored = self.checkpoints.restore_newest(like=_discard(self.state))
        self.run.progress = Progress(**stored)
        console.say(f"Resuming from step {self.progress.step}.")
        self._take_logs(self.run)

    def _branch(self, parent: Parent) -> None:
        """Copy the parent's checkpoint here at once, after which the parent may be deleted."""
        theirs = Checkpoints(parent.run.checkpoints, in_background=False, is_ours=False)
        with closing(theirs):
            self.state, stored = theirs.restore(parent.step, like=_discard(self.state))
        self.run.progress = dataclasses.replace(
            Progress(**stored), best_step=None, best_merit=None, evaluations_since_best=0
        )
        console.say(f"Branching from step {parent.step} of {parent.run.name}.")
        self._take_logs(parent.run)
        self._save(best=False, kept=False)

    def _take_logs(self, source: RunFolder) -> None:
        self.run.metrics.begin_with(source.metrics.lines(), self.progress.step)
        self.run.costs.begin_with(source.costs.lines(), self.progress.step)
        if source.layers.path.exists():
            self.run.layers.begin_with(source.layers.lines(), self.progress.step)

    def _take_steps(self) -> None:
        first = self.progress.step + min(PROFILED.start, self.config.steps - self.progress.step - 1)
        with (
            StopRequest() as stop,
            self.display,
            ExitStack() as profile,
            heap.keeping_freed_memory(jax.default_backend()),
        ):
            agreement = Agreement(stop, self.mesh)
            self.run.turn_to("training")
            self.clock = time.perf_counter()
            for step in range(self.progress.step, self.config.steps):
                if self._out_of_patience():
                    console.say(f"Stopping early: no better in {self.config.patience} evaluations.")
                    break
                if self.config.profile and step == first:
                    profile.enter_context(jax.profiler.trace(self.run.tensorboard))
                elif step == first + len(PROFILED):
                    profile.close()
                self._start_step(step)
                self._after_step(step + 1, agreement)
            self._wait()
        if cause := agreement.final_cause():  # it came during the last save
            self._interrupted(cause)

    def _kept_weights(self) -> Parameters:
        self.train_step.release_memory()
        _discard(self.state.optimizer)
        state, best = self.state._replace(optimizer=()), self.progress.best_step
        if best is not None and best not in self.checkpoints.steps():
            console.warn(f"The best checkpoint, of step {best}, is gone. The last model is kept.")
            self.progress.best_step = None
        elif best is not None and best != self.progress.step:
            state, _ = self.checkpoints.restore(best, like=_discard(state))
        return state.weights

    def _out_of_patience(self) -> bool:
        return 0 < self.config.patience <= self.progress.evaluations_since_best

    def _start_step(self, step: int) -> None:
        batch, examples = self.feed.batch(step)
        self.progress.place_in_data = self.feed.place()
        if not self.train_step.is_compiled(batch):
            with self._pause("compiling"):
                self.train_step.compile(batch)
        every = self.config.watch_every
        if self.diagnostics and every and (step == 0 or self._due(step + 1, every)):
            with self._pause("watching"):
                self.activations[step + 1] = self.diagnostics.of_activations(
                    self.state, batch, step
                )
        self.state, outcome = self.train_step(self.state, batch, step)
        # Each loss is read one step late, so the devices never wait for the host.
        self._finish_step()
        self.running = outcome, examples

    def _finish_step(self) -> None:
        if self.running is None:
            return
        (outcome, examples), self.running = self.running, None
        loss_sum, weight, gradient_norm = map(float, outcome[:3])
        progress, now = self.progress, time.perf_counter()
        progress.step += 1
        if not math.isfinite(loss_sum + gradient_norm):
            self._diverged(self.feed.recent(progress.step - 1))
        if self.diagnostics and progress.step in self.activations:
            layers = self.diagnostics.of_parameters(outcome) | self.activations.pop(progress.step)
            self.run.log_layers(layers)
        progress.seconds += now - self.clock
        self.clock = now
        progress.examples += examples
        progress.unlogged_loss += loss_sum
        progress.unlogged_weight += weight
        for name, value in outcome.metrics.items():
            progress.unlogged_metrics.setdefault(name, []).append(float(value))
        if self._due(progress.step, self.config.log_every):
            self._log_training(gradient_norm)
        left = (self.config.steps - progress.step) * progress.seconds / progress.step
        loss = loss_sum / (weight or 1)
        self.display.advance(progress.step, loss, self._speeds(), left)

    def _log_training(self, gradient_norm: float) -> None:
        progress = self.progress
        line = {
            "step": progress.step,
            "loss": progress.unlogged_loss / (progress.unlogged_weight or 1),
            "lr": self.config.learning_rate(progress.step - 1),
            "gradient_norm": gradient_norm,
        }
        if self.config.custom_optimizer:  # which keeps its rate to itself
            del line["lr"]
        line |= {name: fmean(values) for name, values in progress.unlogged_metrics.items()}
        self.run.log(line, self._speeds())
        self.run.costs.add({"step": progress.step} | self._costs())
        progress.unlogged_loss = progress.unlogged_weight = 0.0
        progress.unlogged_metrics = {}

    def _after_step(self, done: int, stop: Agreement) -> None:
        best = False
        if self.evaluate and self._due(done, self.config.eval_every):
            with self._pause("evaluating"):
                best = self._evaluate(self.evaluate)
        cause = stop.cause()  # read once: a signal that comes during this save waits for the next
        due = self._due(done, self.config.checkpoint_every)
        kept = bool(self.config.keep_every and self._due(done, self.config.keep_every))
        if best or (self.run.is_kept and (due or kept or cause or self._out_of_patience())):
            with self._pause("saving"):
                self._save(best, kept)
        elif cause or done == self.config.steps:
            self._finish_step()
        if cause:
            self._interrupted(cause)

    def _save(self, best: bool, kept: bool) -> None:
        """Save the checkpoint last, so that whatever it stands for has been written."""
        step, progress = self.progress.step, dataclasses.asdict(self.progress)
        if kept and self.run.on_keep:
            self.run.on_keep(self.parts.module(self.state.weights), step)
        self.run.publish()
        self.checkpoints.save(step, self.state, progress, best=best, kept=kept)

    def _wait(self) -> None:
        if self.run.is_kept:
            self.checkpoints.wait()

    def _interrupted(self, cause: signal.Signals) -> NoReturn:
        if not self.run.is_kept:
            raise Interrupted(
                f"Stopped by {cause.name} at step {self.progress.step}, with nothing saved.\n"
                "To be able to resume, give fit an out.",
                cause,
            )
        self._wait()
        raise Interrupted(
            f"Stopped by {cause.name}, and saved at step {self.progress.step} of "
            f"{self.config.steps}.\nRun the same command to resume.",
            cause,
        )

    def _evaluate(self, evaluate: Evaluate) -> bool:
        """Log the metrics, and say whether they are the best so far."""
        progress = self.progress
        found = evaluate(self.parts.module(self.state.weights))
        if not isinstance(found, Mapping):
            raise NlmError('evaluate gives no dict.\nName its numbers, as in {"loss": 0.5}.')
        if not (metrics := {name: float(value) for name, value in found.items()}):
            return False
        if not math.isfinite(metrics.get("loss", 0)):
            self._diverged()
        self.run.log_evaluation(metrics)
        chooses = self.config.keep_best
        selection_score = self.best_by(metrics) if chooses else []
        best = chooses and (progress.best_merit is None or selection_score > progress.best_merit)
        if best:
            progress.best_step, progress.best_merit = progress.step, selection_score
            progress.evaluations_since_best = 0
        elif chooses and progress.step > self.config.warmup_steps:
            progress.evaluations_since_best += 1
        shown = dict.fromkeys([*list(metrics)[:2], "loss"])  # what fits on a line
        numbers = "  ".join(f"{name} {metrics[name]:.4g}" for name in shown if name in metrics)
        console.say(f"eval at step {progress.step}: {numbers}{'  (best)' if best else ''}")
        return best

    def _due(self, done: int, every: int) -> bool:
        return done % every == 0 or done == self.config.steps

    @contextmanager
    def _pause(self, activity: str) -> Iterator[None]:
        """Let the running step finish, and keep what follows off the clock."""
        self._finish_step()
        self.train_step.release_memory()
        self.display.activity(activity)
        self.run.turn_to(activity)
        yield
        self.run.turn_to("training")
        self.clock = time.perf_counter()

    def _diverged(self, batch: Batch = None) -> NoReturn:
        """Stop, and say what is known of the cause. An evaluation that diverges has no batch."""
        step = self.progress.step
        clues = "" if batch is None else self._clues(batch, step - 1)
        with suppress(TrainingError):
            self.run.publish()
        if cause := self.feed.blame(step - 1):
            raise NlmError(f"The loss is not finite at step {step}. {cause}{clues}")
        lr, lower = self.config.optim.lr, ""
        if lr and not self.config.custom_optimizer:
            lower = f", such as --set optim.lr={min(lr / 10, 1e-4):.2g} (it was {lr:.2g})"
        raise Diverged(
            f"The loss is not finite at step {step}, so training stopped.{clues}\n"
            f"Start again in a new --out with a lower learning rate{lower}. "
            "If the run was in bfloat16, float32 may help: a task's setting is train.precision."
        )

    def _clues(self, batch: Batch, step: int) -> str:
        """Keep the batch, and find the first layer that is not finite, each as a line to show."""
        lines = []
        if self.diagnostics:
            with suppress(jax.errors.JaxRuntimeError):  # Lack of memory must not hide the failure.
                self.train_step.release_memory()
                lines.append(
                    self.diagnostics.origin(self.state, batch, step, self.config.accumulate)
                )
        if self.run.is_kept:
            self.run.keep_batch(batch)
            lines.append(f"The batch is kept in {self.run.name}/{self.run.diverged.name}.")
        return "".join(f"\n{line}" for line in lines)


def _discard(arrays: Any) -> Any:
    """Free the arrays now, whoever else refers to them, and return their shapes and shardings."""

    def discard(array: jax.Array) -> jax.ShapeDtypeStruct:
        abstract = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        array.delete()
        return abstract

    return jax.tree.map(discard, arrays)
