"""`train`: from a task and a file to a finished run folder."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from nlm_jax import console, hardware
from nlm_jax.api.defaults import DEFAULT_MODEL
from nlm_jax.api.model import Model, load
from nlm_jax.api.prepare import Prepared, prepare
from nlm_jax.api.resume import settle
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, given, read_experiment
from nlm_jax.data.order import Order
from nlm_jax.files import write_json, write_text
from nlm_jax.models import SequenceClassifier
from nlm_jax.sharding import make_mesh
from nlm_jax.tasks.fine_tuning import FineTuning, plan_batches
from nlm_jax.tasks.inference import outputs_for
from nlm_jax.tasks.metrics import merit
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.schedule import Schedule
from nlm_jax.training.trainer import Progress, fit


def train(
    task: str | Path,
    *,
    model: str | Path | None = None,
    data: str | Path | None = None,
    eval_data: str | Path | None = None,
    out: str | Path | None = None,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | None = None,
    settings: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
) -> Model:
    """Fine-tune a model as `nlm train` does, or resume the run in `out`, and return the best one.

    `task` is "classify", "regress" or a TOML file. `settings` takes the keys of `--set`, such as
    {"train.epochs": 2}.
    """
    is_experiment = str(task).lower().endswith(".toml")
    root = None if data_root is None else Path(data_root)
    config = read_experiment(Path(task), root) if is_experiment else RunConfig(task=str(task))
    arguments = {"model.name": model, "data.train": data, "data.eval": eval_data}
    config = apply(config, given(arguments | {"data.text": text, "data.label": label}))
    config = apply(config, settings or {})
    mesh = make_mesh(config.mesh.data)

    stem = Path(config.data.train or "").stem.replace("*", "")
    name = Path(task).stem if is_experiment else f"{task}-{stem}"
    with RunFolder(Path(out or Path("runs", name)).expanduser()) as run:
        prepared = prepare(config, config.model.name or DEFAULT_MODEL)
        config, record = settle(config, prepared, run.stored_config(), run.path)
        if run.results.exists():
            console.say(f"{run.path} has finished already, and is left as it is.")
        else:
            console.say("\n".join(prepared.describe()))
            progress = _fine_tune(config, record, prepared, mesh, run)
            hardware.return_freed_memory()
            _score_and_report(config, prepared, progress, mesh, run)
    console.say(f"The model is in {run.model}, and its report is {run.report}")
    return load(run.path, settings={"mesh.data": config.mesh.data})


def _fine_tune(
    config: RunConfig, record: dict[str, Any], prepared: Prepared, mesh: Mesh, run: RunFolder
) -> Progress:
    """Train, and save the best model."""
    model, schedule, job = set_up(config, prepared, mesh)
    console.say(
        f"Fine-tuning {config.model.name} for {schedule.steps:,} steps of "
        f"{config.train.batch_size} examples, at a learning rate of {schedule.lr:g}, "
        f"in {config.train.precision} on {hardware.describe_devices(mesh.size)}"
    )
    new = prepared.folder.new_head_layers(prepared.keeps_output_layer)
    if new and run.stored_config() is None:
        console.say(f"New, with random weights: the head's {' and '.join(new)} layer.")
    run.write_config(record)
    model, progress = fit(model, job, schedule, mesh, run)
    details = {
        "task": config.task,
        "text": prepared.columns.text,
        "label": prepared.columns.label,
        "max_length": prepared.max_length,
    }
    prepared.folder.save_fine_tuned(run.model, job.in_label_units(model), job.task.labels, details)
    return progress


def set_up(
    config: RunConfig, prepared: Prepared, mesh: Mesh
) -> tuple[SequenceClassifier, Schedule, FineTuning]:
    """What the trainer takes, from a resolved config."""
    train, folder = config.train, prepared.folder
    assert train.steps and train.batch_size and train.accumulate and train.metric
    assert train.eval_every and train.log_every and config.optim.lr
    schedule = Schedule(
        steps=train.steps,
        lr=config.optim.lr,
        warmup_steps=math.floor(config.optim.warmup * train.steps),
        weight_decay=config.optim.weight_decay,
        clip=config.optim.clip,
        seed=train.seed,
        accumulate=train.accumulate,
        patience=train.patience,
        eval_every=train.eval_every,
        log_every=train.log_every,
        checkpoint_every=train.checkpoint_every,
    )
    dropout, attention_dropout = config.model.dropout, config.model.attention_dropout
    encoder = folder.encoder_config(
        dropout=dropout,
        attention_dropout=dropout if attention_dropout is None else attention_dropout,
        precision=train.precision,
    )
    order = Order(len(prepared.train.examples), train.batch_size, train.seed)
    multiple = mesh.size * train.accumulate
    plan = plan_batches(prepared.train.encoded, order, train.steps, multiple, encoder)
    job = FineTuning(prepared.task, prepared.train, prepared.held_out, plan, train.metric, mesh)

    new = folder.new_head_layers(prepared.keeps_output_layer)
    head = folder.config.head(len(job.task.labels), dropout)
    model = folder.classifier(encoder, head, new, train.seed)
    return (job.in_training_units(model) if prepared.keeps_output_layer else model), schedule, job


def _score_and_report(
    config: RunConfig, prepared: Prepared, progress: Progress, mesh: Mesh, run: RunFolder
) -> None:
    """Score the model as it was saved, in float32, so that `nlm eval` gives the same figures."""
    from nlm_jax.figures.report import render_report  # Matplotlib is slow to import

    task, held_out = prepared.task, prepared.held_out
    results: dict[str, Any] = {}
    outputs = np.empty((0, len(task.labels)))
    if held_out.examples:
        saved = load(run.model, settings={"mesh.data": mesh.size})
        outputs = outputs_for(saved.module, held_out.encoded, mesh)
        constant = np.broadcast_to(task.baseline(prepared.train.targets), outputs.shape)
        results |= task.metrics(outputs, held_out.targets)
        results["baseline"] = task.metrics(constant, held_out.targets)
        _warn_if_nothing_was_learned(str(config.train.metric), results)
    results |= {
        "examples_per_second": progress.examples_per_second,
        "steps": progress.step,
        "best_step": progress.best_step or progress.step,
    }
    page = render_report(
        config, task, held_out, outputs, results, run.logged(), prepared.describe()
    )
    write_text(run.report, page)
    write_json(run.results, results)


def _warn_if_nothing_was_learned(metric: str, results: dict[str, Any]) -> None:
    if merit(metric, results) <= merit(metric, results["baseline"]):
        console.warn(
            f"The model's {metric} is no better than that of a constant guess. Check the labels, "
            "leave optim.lr to its default, or train for more epochs or on more data."
        )
