"""`fit`: the trainer, for any NNX module, loss, batches and optax optimizer."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from nlm_jax import __version__, console
from nlm_jax.config.run import Overrides, RunConfig
from nlm_jax.config.settings import (
    apply,
    as_settings,
    as_tables,
    automatic_settings,
    flatten,
    given,
)
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json, user_path, write_json
from nlm_jax.layers.kernel_choice import choose_kernel, stacks_of_any
from nlm_jax.layers.stack import configured
from nlm_jax.parameters import (
    ModuleType,
    buffer_names,
    in_float32,
    join_parameters,
    split_parameters,
)
from nlm_jax.runtime import hardware, hosts
from nlm_jax.runtime.sharding import make_mesh, shardings_of_any
from nlm_jax.training.branching import inherited, parent_of
from nlm_jax.training.changes import check_resume
from nlm_jax.training.checkpoints import Checkpoints
from nlm_jax.training.config import TrainerConfig, usual_log_interval
from nlm_jax.training.environment import environment
from nlm_jax.training.functions import Evaluate, Functions, Loss
from nlm_jax.training.optimizers import Optimizer, check_optimizer, usual_settings
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.state import State
from nlm_jax.training.task import Batch
from nlm_jax.training.tracking import Meter, Tracker
from nlm_jax.training.trainer import run_training

TRAIN_KEYS = ["seed", "accumulate", "eval_every", "log_every", "profile", "keep_best", "patience"]
TRAIN_KEYS += ["checkpoint_every", "keep_every", "branch"]
TRAIN_KEYS += ["precision", "attention_kernel", "deterministic"]
KEYS = ("mesh.", "optim.", "model.attention_dropout", *(f"train.{name}" for name in TRAIN_KEYS))


def fit(
    module: ModuleType,
    loss: Loss,
    batches: Callable[[int], Batch] | Iterable[Batch],
    *,
    steps: int,
    optimizer: Optimizer | None = None,
    out: str | Path | None = None,
    evaluate: Evaluate | None = None,
    settings: Mapping[str, Any] | None = None,
    trackers: Sequence[Tracker] = (),
) -> ModuleType:
    """Train a copy of an NNX module, or resume the run in `out`, and return the trained copy.

    - `module` is any `nnx.Module`. Each `nnx.Param` is trained, and the original is unchanged.
    - `loss(module, batch, key)` returns a mean or a `(sum, weight)` pair. Either may be followed by
      a dict of other numbers to log.
    - `batches` is a function from the step number to a batch, or an iterable of batches. A batch is
      any pytree of arrays.
    - `steps` is the number of optimizer steps.
    - `optimizer` is an optax optimizer, which is used without gradient clipping. By default, the
      `optim` settings choose one.
    - `out` is the run folder for the checkpoints and the log. Without it, nothing is saved.
    - `evaluate(module)` returns a dict of numbers to log. By default it is called ten times.
    - `settings` takes the `mesh` and `optim` settings, and these `train` settings: `seed`,
      `accumulate`, `eval_every`, `log_every`, `checkpoint_every`, `keep_every`, `branch`,
      `profile`, `keep_best`, `patience` and `deterministic`. `train.precision`,
      `train.attention_kernel` and `model.attention_dropout` apply to the library's layers within
      the loss.
    - `trackers` are functions, each of which is called with every line of the log.
    """
    asked = _asked(steps, optimizer, settings or {})
    hosts.join()
    if out is None and hosts.are_several():
        raise NlmError("Several hosts need a folder that they share.\nGive fit an out.")
    with ExitStack() as stack, hardware.advice_on_memory():
        place = out or stack.enter_context(TemporaryDirectory())
        run = stack.enter_context(RunFolder(user_path(place)))
        with hosts.first_goes_first():
            module = _trainable(module, asked, run.fetched())
            config, record = _settled(asked, module, run)
            if config.train.keep_best and evaluate is None:
                raise NlmError(
                    "There is nothing to tell the best module by.\nGive fit an evaluate."
                )
            schedule, mesh = TrainerConfig.of(config), make_mesh(**vars(config.mesh))
            changes = _for_the_layers(module, config)
            step_loss = partial(_with_changes, loss, changes)
            task = Functions(step_loss, batches, evaluate, schedule.accumulate, _vocabulary(module))
            if (stored := run.stored_config()) and stored["train"]["steps"] != schedule.steps:
                run.reopen()
            if not (has_finished := run.results.exists()):
                run.write_config(record | environment(mesh))
                run.publish()
        hosts.check_alike(changes)
        module = _sharded_copy(module, mesh)
        if has_finished and run.weights.exists():
            console.say(f"{run.name} has finished already, and is left as it is.")
            return _stored_weights(module, run, read_json(run.results)["best_step"])
        if has_finished and not run.has_checkpoints():
            raise NlmError(
                f"{run.name} has finished, but its weights were deleted with its checkpoints.\n"
                "Put them back, or give a new out."
            )
        trained, progress, _ = run_training(module, task, schedule, mesh, run, Meter(), trackers)
        kept = progress.best_step or progress.step
        if out is not None:
            _store_weights(trained, run, kept)
        if hosts.is_first():
            scores = {
                name.removeprefix("eval_"): value
                for line in run.metrics.lines()
                for name, value in line.items()
                if line["step"] == kept and name.startswith("eval_")
            }
            speeds = Meter().speeds(progress.examples_per_second)
            write_json(run.results, scores | speeds | {"steps": progress.step, "best_step": kept})
        run.share()
    return trained


def _store_weights(module: nnx.Module, run: RunFolder, step: int) -> None:
    """Keep them apart from the checkpoints, which may then be deleted."""
    if hosts.is_first() and run.weights.exists():  # They are those of an earlier training.
        run.weights.rmtree()
    hosts.wait_for_all()
    with closing(Checkpoints(run.weights, in_background=False)) as stored:
        stored.save(step, State(split_parameters(module)[1], (), {}, {}), {}, best=True)


def _stored_weights(module: ModuleType, run: RunFolder, step: int) -> ModuleType:
    graph, like = split_parameters(module)
    with closing(Checkpoints(run.weights, in_background=False, is_ours=False)) as stored:
        return join_parameters(graph, stored.restore(step, State(like, (), {}, {}))[0].parameters)


def _vocabulary(module: nnx.Module) -> int | None:
    """Return the rows of the largest table of token embeddings, if the module has one."""
    arrays = split_parameters(module)[1].items()
    return max((len(a) for n, a in arrays if n.endswith(("tokens", "embedding"))), default=None)


def _for_the_layers(module: nnx.Module, config: RunConfig) -> dict[str, Any]:
    """Return the fields that give the library's layers the run's precision and kernel."""
    train, dropout = config.train, config.model.attention_dropout
    changes = given({"precision": train.precision, "attention_dropout": dropout})
    # The rows are not known yet, so the kernel's first trial is with the simplest.
    if not (stacks := stacks_of_any(module, packed=False, **changes)):
        if train.attention_kernel or dropout is not None:
            raise NlmError(
                f"{type(module).__name__} has none of the library's attention layers.\n"
                "Leave out train.attention_kernel and model.attention_dropout."
            )
        return {}
    devices = hardware.present_devices()
    choice = choose_kernel(stacks, devices, train.attention_kernel, train.deterministic)
    console.say(choice.describe())
    return changes | {"attention_kernel": choice.kernel}


def _with_changes(
    loss: Loss, changes: dict[str, Any], module: Any, batch: Batch, key: PRNGKeyArray
) -> Any:
    """Change only the step's own copy of the module."""
    return loss(configured(module, **changes) if changes else module, batch, key)


def _trainable(module: ModuleType, asked: RunConfig, run: RunFolder) -> ModuleType:
    """Widen matrices that `load` has held in bfloat16, unless the run began on them as they are."""
    stacks = stacks_of_any(module) if isinstance(module, nnx.Module) else []
    if not any(stack.matrix_dtype == "bfloat16" for stack in stacks):
        return module
    begun_on = (run.stored_config() or {}).get("fingerprints", {}).get("shapes")
    is_as_begun = begun_on == _fingerprint(module, TrainerConfig.of(_resolved(asked)))
    return module if is_as_begun else in_float32(module)


def _asked(steps: int, optimizer: Optimizer | None, settings: Mapping[str, Any]) -> RunConfig:
    asked = apply(RunConfig("fit", code=Overrides(optimizer=optimizer)), settings)
    if foreign := [key for key in flatten(settings) if not key.startswith(KEYS)]:
        raise NlmError(f"fit has no use for {listing(foreign)}.\nLeave that out.")
    return apply(asked, {"train.steps": steps})


def _resolved(asked: RunConfig) -> RunConfig:
    steps, optimizer = asked.train.steps or 0, asked.code.optimizer
    check_optimizer(asked.optim, optimizer)
    devices = hardware.present_devices()
    usual = {
        "train.accumulate": 1,
        "train.eval_every": math.ceil(steps / 10),
        "train.log_every": usual_log_interval(steps),
        "train.keep_best": bool(asked.train.patience),
        "train.metric": "loss",
        # On a CPU, a module keeps the precision that it was given.
        "train.precision": None if devices.platform == "cpu" else devices.precision,
        **({} if optimizer else usual_settings(asked.optim, lr=1e-3, beta2=0.999)),
    }
    stated = as_settings(asked)
    return apply(asked, {key: value for key, value in usual.items() if stated[key] is None})


def _settled(
    asked: RunConfig, module: nnx.Module, run: RunFolder
) -> tuple[RunConfig, dict[str, Any]]:
    """The resolved config, and what config.json is to hold. Refuses a run that has changed."""
    stored = run.stored_config()
    # Until a run has saved a checkpoint, a mended script may start it afresh.
    if stored and stored["task"] == "fit" and not (run.has_checkpoints() or run.results.exists()):
        stored = None
    parent = None if stored else parent_of(asked, run)
    before = parent.stored if parent else stored
    if before and asked.train.branch and before["task"] == "fit":
        asked = inherited(asked, before)
    config, automatic = _resolved(asked), automatic_settings(asked)
    if before and "optim.muon_on" in {*automatic} & {*before["automatic"]}:  # It shapes the state.
        config = apply(config, {"optim.muon_on": before["optim"]["muon_on"]})
    fingerprint = _fingerprint(module, TrainerConfig.of(config))
    if before:
        is_other = before["fingerprints"].get("shapes") != fingerprint
        changes = ["the module or the optimizer has other arrays"] * is_other
        config = check_resume(config, asked, before, run, parent, changes)
    record = {"automatic": automatic, "fingerprints": {"shapes": fingerprint}}
    return config, as_tables(config) | record | {"nlm_jax_version": __version__}


def _sharded_copy(module: ModuleType, mesh: Mesh) -> ModuleType:
    """The trainer uses up the arrays that it is given, and these are the caller's."""
    graph, arrays = split_parameters(module)
    copies = {
        name: jax.device_put(jnp.array(arrays[name]), sharding)
        for name, sharding in shardings_of_any(module, mesh).items()
    }
    return join_parameters(graph, copies)


def _fingerprint(module: nnx.Module, schedule: TrainerConfig) -> str:
    """A digest of the shapes and dtypes of the module's arrays and of the optimizer's."""
    if not (isinstance(module, nnx.Module) and jax.tree.leaves(nnx.state(module, nnx.Param))):
        raise NlmError(
            f"{type(module).__name__} has nothing to train.\nGive an nnx.Module that has."
        )
    arrays, buffers = split_parameters(module)[1], buffer_names(module)
    parameters = {name: array for name, array in arrays.items() if name not in buffers}
    optimizer = jax.tree.leaves(jax.eval_shape(schedule.optimizer().init, parameters))
    named = [*sorted(arrays.items()), *enumerate(optimizer)]
    shapes = [(name, array.shape, str(array.dtype)) for name, array in named]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()
