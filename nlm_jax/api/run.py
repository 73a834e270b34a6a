"""`train`: from a task and a file to a finished run folder."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from nlm_jax import console, hardware
from nlm_jax.api.jobs import prepare
from nlm_jax.api.jobs.job import Job
from nlm_jax.api.model import Data, Model, load
from nlm_jax.api.resume import settle
from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.config.settings import apply, given, read_experiment
from nlm_jax.errors import NlmError
from nlm_jax.files import atomically, write_json, write_text
from nlm_jax.parameters import count_parameters
from nlm_jax.sharding import make_mesh
from nlm_jax.tasks.metrics import merit
from nlm_jax.training.adaptation import Adaptation
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.schedule import Schedule
from nlm_jax.training.trainer import Progress, fit


def train(
    task: str | Path,
    *,
    model: str | Path | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    out: str | Path | None = None,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | None = None,
    settings: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
) -> Model:
    """Train a model as `nlm train` does, or resume the run in `out`, and return the best one.

    `task` is a name, such as "classify" or "lm", or a TOML file. `settings` takes the keys of
    `--set`, such as {"train.epochs": 2}.
    """
    is_experiment = str(task).lower().endswith(".toml")
    root = None if data_root is None else Path(data_root)
    config = read_experiment(Path(task), root) if is_experiment else RunConfig(task=str(task))
    arguments = {"model.name": model, "data.train": data, "data.eval": eval_data}
    config = apply(config, given(arguments | {"data.text": text, "data.label": label}))
    config = apply(config, settings or {})
    mesh = make_mesh(config.mesh.data)

    source = config.data.train or ""
    stem = Path(source if isinstance(source, str) else source[-1]).stem
    stem = re.sub(r":.*", "", stem).replace("*", "")  # without a TFDS split, or a glob's star
    name = Path(task).stem if is_experiment else f"{task}-{stem}"
    with RunFolder(Path(out or Path("runs", name)).expanduser()) as run:
        job = prepare(config, run.tokenizer)
        config, record = settle(config, job, run.stored_config(), run.path)
        if run.results.exists():
            console.say(f"{run.path} has finished already, and is left as it is.")
        else:
            console.say("\n".join(job.describe()))
            progress = _train(config, record, job, mesh, run)
            hardware.return_freed_memory()
            _score_and_report(config, job, progress, mesh, run)
    console.say(f"The model is in {run.model}, and its report is {run.report}")
    return load(run.path, settings={"mesh.data": config.mesh.data})


def _train(
    config: RunConfig, record: dict[str, Any], job: Job, mesh: Mesh, run: RunFolder
) -> Progress:
    """Train, and save the best model."""
    (model, task), schedule, train = job.set_up(config, mesh), _schedule(config), config.train
    batch = f"{train.batch_size} examples" if train.batch_size else f"{train.batch_tokens:,} tokens"
    console.say(
        f"{'Fine-tuning' if job.start.is_trained else 'Training'} {config.model.name} "
        f"({count_parameters(model):,} parameters, a vocabulary of "
        f"{job.start.tokenizer.vocab_size:,}) for "
        f"{schedule.steps:,} steps of {batch}, at a learning rate of {schedule.lr:g}, "
        f"in {train.precision} on {hardware.describe_devices(mesh.size)}"
    )
    run.write_config(record)
    if not job.start.is_trained and not run.tokenizer.exists():
        _keep_tokenizer(job, run)
    model, progress = fit(model, task, schedule, mesh, run)
    job.save(run.model, model, task)
    return progress


def _keep_tokenizer(job: Job, run: RunFolder) -> None:
    """Training a tokenizer twice need not give the same ids, so a resumed run reads this one."""
    if any(run.checkpoints.glob("[0-9]*")):
        raise NlmError(
            f"{run.tokenizer} is gone, and the checkpoints are of its tokens.\n"
            "Put it back, or give a new --out."
        )
    with atomically(run.tokenizer) as draft:
        job.start.tokenizer.save(draft)


def _schedule(config: RunConfig) -> Schedule:
    train, optim = config.train, config.optim
    assert train.steps and train.accumulate and train.eval_every and train.log_every
    assert optim.lr and optim.beta2 is not None
    return Schedule(
        steps=train.steps,
        lr=optim.lr,
        decay=optim.schedule,
        warmup_steps=math.floor(optim.warmup * train.steps),
        beta2=optim.beta2,
        weight_decay=optim.weight_decay,
        clip=optim.clip,
        seed=train.seed,
        accumulate=train.accumulate,
        patience=train.patience,
        eval_every=train.eval_every,
        log_every=train.log_every,
        checkpoint_every=train.checkpoint_every,
        adaptation=_adaptation(train),
    )


def _adaptation(train: TrainConfig) -> Adaptation:
    if train.lora_rank:  # queries and values, as in the paper
        adapted = "attention.query.kernel", "attention.value.kernel"
        return Adaptation(trained=("head.", "word_head."), adapted=adapted, rank=train.lora_rank)
    return Adaptation(trained=("head.",)) if train.freeze else Adaptation()


def _score_and_report(
    config: RunConfig, job: Job, progress: Progress, mesh: Mesh, run: RunFolder
) -> None:
    """Score the model as it was saved, in float32, so that `nlm eval` gives the same figures."""
    from nlm_jax.figures.report import render_report  # Matplotlib is slow to import

    saved = load(run.model, settings={"mesh.data": mesh.size}).module
    results, details = job.score(config, saved, mesh, progress.examples)
    metric, baseline = str(config.train.metric), results.get("baseline", {})
    if metric in baseline and merit(metric, results) <= merit(metric, baseline):
        console.warn(
            f"The model's {metric} is no better than a baseline that {details['baseline']}. "
            "Check the data, leave optim.lr to its default, or train for longer or on more data."
        )
    results |= {
        "examples_per_second": progress.examples_per_second,
        "steps": progress.step,
        "best_step": progress.best_step or progress.step,
    }
    write_text(run.report, render_report(config, results, run.logged(), job.describe(), details))
    write_json(run.results, results)
