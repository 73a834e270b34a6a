"""`fit`: the trainer, for any NNX module, loss, batches and optax optimizer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from flax.nnx.filterlib import Filter

from nlm_jax import console
from nlm_jax.config.run import Overrides, RunConfig
from nlm_jax.config.settings import apply, as_settings, flatten, given
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json
from nlm_jax.layers.kernel_choice import choose_kernel, stacks_of_any
from nlm_jax.parameters import ModuleType
from nlm_jax.runtime import hardware, hosts
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.training.checkpoints import Checkpoints
from nlm_jax.training.config import FIT_SETTINGS, OF_LAYERS, TrainerConfig, usual_log_interval
from nlm_jax.training.feed import Feed
from nlm_jax.training.interface import Batch, Evaluate, Loss, Optimizer, SparseLoss, Tracker
from nlm_jax.training.optimizers import check_optimizer, usual_settings
from nlm_jax.training.partition import Partition, check_lora, partitioned
from nlm_jax.training.run import Run
from nlm_jax.training.sparse_step import SparseStep
from nlm_jax.training.step import State, TrainStep
from nlm_jax.training.trainer import Trainer


def lowest_loss(metrics: dict[str, float]) -> list[float]:
    if "loss" not in metrics:
        raise NlmError("The best module has the lowest loss.\nHave evaluate give a `loss`.")
    return [-metrics["loss"]]


def fit(
    module: ModuleType | Callable[[], ModuleType],
    loss: Loss | SparseLoss,
    batches: Callable[[int], Batch] | Iterable[Batch],
    *,
    steps: int,
    trainable: Filter = nnx.Param,
    unfrozen: Filter = False,
    optimizer: Optimizer | None = None,
    out: str | Path | Run | None = None,
    evaluate: Evaluate | None = None,
    best_by: Callable[[dict[str, float]], list[float]] = lowest_loss,
    settings: Mapping[str, Any] | None = None,
    trackers: Sequence[Tracker] = (),
    donate: bool = False,
    cache: dict[Any, Any] | None = None,
) -> ModuleType:
    """Train a copy of an NNX module, or resume the run in `out`, and return the trained copy.

    - `module` is any `nnx.Module`, or a function that builds one, which is then created in its
      shards.
    - `loss(module, batch, key)` returns a mean or a `(sum, weight)` pair. Either may be followed by
      a dict of other numbers to log.
    - `batches` is a function from the step number to a batch, or an iterable of batches. A batch is
      any pytree of arrays.
    - `steps` is the number of optimizer steps.
    - `trainable` is an NNX filter. A parameter that it leaves out is sharded, but has no gradient,
      weight decay or optimizer state, and no place in a checkpoint.
    - `unfrozen` is a filter for parameters of blocks or embeddings that LoRA is to train in full.
    - `optimizer` is an optax optimizer, which is used without gradient clipping. By default, the
      `optim` settings choose one.
    - `out` is the run folder for the checkpoints and the log, or a `Run` that you have begun.
      Without it, nothing is saved.
    - `evaluate(module)` returns a dict of numbers to log. By default it is called ten times.
    - `best_by(numbers)` returns a list by which `train.keep_best` and `train.patience` compare
      evaluations. Larger is better, and later items break ties.
    - `settings` takes the `mesh` and `optim` settings, and those `train` and `model` settings that
      are about the trainer, LoRA, precision, dropout and the attention kernel.
    - `trackers` are functions, each of which is called with every line of the log.
    - `donate` lets `fit` use up the module's arrays instead of copying them.
    - `cache` is a dict in which compiled steps are kept, for later calls with the same loss.
    """
    asked = _asked(steps, optimizer, settings or {})
    with nullcontext(out) if isinstance(out, Run) else Run(out) as run:
        is_ours = not run.has_begun
        if is_ours:
            asked = run.inherit(asked)
        config = _resolved(asked, run, has_evaluate=evaluate is not None)
        mesh = make_mesh(**vars(config.mesh))
        parts = partitioned(module, mesh, trainable, unfrozen, config.train, donate)
        if hasattr(batches, "check"):
            batches.check(parts.module())
        if is_ours:
            config, parts = _begin(run, config, parts)
        if run.has_finished and run.weights.exists():
            return _stored_module(parts, run)
        if run.has_finished and not run.has_checkpoints():
            raise NlmError(
                f"{run.name} has finished, but its weights were deleted with its checkpoints.\n"
                "Put them back, or give a new out."
            )

        trainer = TrainerConfig.of(config, _for_the_layers(parts.module(), config))
        feed = Feed(batches, trainer.accumulate, parts.vocabulary)
        step: TrainStep | SparseStep
        if isinstance(loss, SparseLoss):
            step = SparseStep(parts, loss, trainer, mesh)
        else:
            step = TrainStep(parts, loss, trainer, mesh, cache=cache)
        if not run.has_finished:
            run.store_config()
        weights = Trainer(parts, step, feed, trainer, mesh, run, evaluate, best_by).train(trackers)
        if is_ours and run.is_kept:
            _finish(run, weights)
        return parts.module(weights)


def _asked(steps: int, optimizer: Optimizer | None, settings: Mapping[str, Any]) -> RunConfig:
    asked = apply(RunConfig("fit", code=Overrides(optimizer=optimizer)), settings)
    if foreign := [key for key in flatten(settings) if key not in FIT_SETTINGS]:
        raise NlmError(f"fit has no use for {listing(foreign)}.\nLeave that out.")
    return apply(asked, {"train.steps": steps})


def _resolved(asked: RunConfig, run: Run, has_evaluate: bool) -> RunConfig:
    """Give each automatic setting its usual value."""
    steps, optimizer = asked.train.steps, asked.code.optimizer
    assert steps is not None
    check_optimizer(asked.optim, optimizer)
    check_lora(asked.train)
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
    config = apply(asked, {key: value for key, value in usual.items() if stated[key] is None})
    if config.train.keep_best and not has_evaluate:
        raise NlmError("There is nothing to tell the best module by.\nGive fit an evaluate.")
    if config.train.keep_best and hosts.are_several() and not run.is_kept:
        raise NlmError("Several hosts need a folder that they share.\nGive fit an out.")
    return config


def _begin(run: Run, config: RunConfig, parts: Partition) -> tuple[RunConfig, Partition]:
    """Check the run against the one that is stored, and begin it."""
    stored = run.resume_state.stored
    if stored and config.optim.muon_on is None and "optim.muon_on" in stored["automatic"]:
        # It shapes the optimizer's state, and so is needed for the fingerprint.
        config = apply(config, {"optim.muon_on": stored["optim"]["muon_on"]})
    optimizer = TrainerConfig.of(config).optimizer()
    # A run that began on matrices in bfloat16 goes on with them.
    if not (stored and stored["fingerprints"].get("shapes") == parts.digest_of_shapes(optimizer)):
        parts = parts.widened()
    fingerprints: dict[str, str | None] = {"shapes": parts.digest_of_shapes(optimizer)}
    if run.is_kept:
        fingerprints["frozen"] = parts.digest_of_frozen()
    with hosts.first_goes_first():
        config = run.check(config, fingerprints)
        run.begin(config, devices=hardware.record_of(make_mesh(**vars(config.mesh))))
    return config, parts


def _for_the_layers(module: nnx.Module, config: RunConfig) -> dict[str, Any]:
    """Return the fields that give the library's layers the run's precision, dropout and kernel."""
    train, settings = config.train, as_settings(config)
    of_layers = {key: settings[key] for key in OF_LAYERS.split()}
    changes = {key.partition(".")[2]: value for key, value in of_layers.items()}
    changes = given(changes | {"precision": train.precision})
    # The rows are not known yet, so the kernel's first trial is with the simplest.
    if not (stacks := stacks_of_any(module, packed=False, **changes)):
        if stated := given(of_layers):
            raise NlmError(
                f"{type(module).__name__} has none of the library's attention layers.\n"
                f"Leave out {listing(stated)}."
            )
        return {}
    devices = hardware.present_devices()
    choice = choose_kernel(stacks, devices, train.attention_kernel, train.deterministic)
    if choice.kernel != train.attention_kernel:
        console.say(choice.describe())
    hosts.check_alike(choice.kernel, train.accumulate, train.rematerialize)
    return changes | {"attention_kernel": choice.kernel}


def _finish(run: Run, weights: dict[str, jax.Array]) -> None:
    """Store the weights apart from the checkpoints, which may then be deleted, and the results."""
    if hosts.is_first() and run.weights.exists():  # They are those of an earlier training.
        run.weights.rmtree()
    hosts.wait_for_all()
    with closing(Checkpoints(run.weights, in_background=False)) as stored:
        stored.save(run.kept_step, State(weights, (), {}, {}), {}, best=True)
    scores = {
        name.removeprefix("eval_"): value
        for line in run.metrics.lines()
        for name, value in line.items()
        if line["step"] == run.kept_step and name.startswith("eval_")
    }
    run.finish(scores)


def _stored_module(parts: Partition, run: Run) -> Any:
    like = State(parts.trained | parts.buffers, (), {}, {})
    with closing(Checkpoints(run.weights, in_background=False, is_ours=False)) as stored:
        state, _ = stored.restore(read_json(run.results)["best_step"], like)
    return parts.module(state.parameters)
