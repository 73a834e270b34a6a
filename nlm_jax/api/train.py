"""`train`: from a task and a file to a finished run folder."""

import gc
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from nlm_jax import console, heap, hub, in_memory
from nlm_jax.api.model import Data, Model, checked, load
from nlm_jax.api.resume import as_inherited, settle
from nlm_jax.config.architecture import OF_TRAINING, NetworkConfig
from nlm_jax.config.experiment_files import read_experiment
from nlm_jax.config.run import Overrides, RunConfig
from nlm_jax.config.settings import Settings, apply, given
from nlm_jax.errors import NlmError, listing
from nlm_jax.evaluation.metrics import selection_score
from nlm_jax.export.card import CARD, model_card
from nlm_jax.files import atomically, user_path, write_json, write_text
from nlm_jax.hub.adapter_export import write_adapter
from nlm_jax.layers import Attention
from nlm_jax.parameters import count_parameters, join_parameters, split_parameters
from nlm_jax.planning.device_settings import kernel_for
from nlm_jax.planning.preparation import applicable_settings, prepare
from nlm_jax.runtime import hardware, hosts
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.tasks.base.job import Job, matrix_dtype
from nlm_jax.tasks.custom import CustomTask, TextTask
from nlm_jax.training.environment import environment
from nlm_jax.training.optimizers import Optimizer
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.tracking import Meter, Tracker
from nlm_jax.training.trainer import Progress, run_training


def train(
    task: str | Path | TextTask,
    *,
    model: str | Path | NetworkConfig | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    out: str | Path | None = None,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | None = None,
    settings: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    trackers: Sequence[Tracker] = (),
    optimizer: Optimizer | None = None,
    attention: type[Attention] | None = None,
    feed_forward: type[nnx.Module] | None = None,
    norm: type[nnx.Module] | None = None,
) -> Model:
    """Train a model as `nlm train` does, or resume the run in `out`, and return the `Model`.

    - `task` is a task's name, such as "classify" or "lm", the path of a TOML experiment file, or an
      instance of your own `TextTask`.
    - `model` is the model to start from: a Hugging Face name, a model or run folder, a preset's
      name, or a config such as `TransformerConfig`. Each task has a default.
    - `data` is the training data: a path, a glob, a list of those, or a table in memory such as a
      DataFrame.
    - `eval_data` is the validation data, in the same forms. Without it, the run is scored on
      held-out parts of `data`.
    - `out` is the run folder. The default is a folder under `runs/`.
    - `text` and `label` choose the columns, by name or by position counted from 1. `text` may list
      two columns, for pairs of texts.
    - `settings` is a dict of the settings that `--set` takes, such as `{"train.epochs": 2}`.
    - `data_root` is the folder to which an experiment file's paths are relative.
    - `trackers` are functions, each of which is called with every line of the log.
    - `optimizer` is an optax optimizer to use instead of the `optim` settings.
    - `attention`, `feed_forward` and `norm` are classes that replace those layers.

    A mistake in the input raises `NlmError`. Ctrl-C or SIGTERM saves a checkpoint and then raises
    `KeyboardInterrupt`.
    """
    custom, task = (None, task) if isinstance(task, str | Path) else (task, CustomTask.name)
    code = Overrides(custom, attention, feed_forward, norm, optimizer)
    arguments: dict[str, Any] = {"model.name": model}
    if isinstance(model, NetworkConfig):
        code, arguments = _with_network(code, model)
    code = checked(code)
    with in_memory.as_sources(data=data, eval_data=eval_data) as (source, eval_source):
        arguments |= {"data.train": source, "data.eval": eval_source}
        arguments |= {"data.text": text, "data.label": label}
        config = replace(configured(task, data_root, arguments, settings or {}), code=code)
        return train_config(config, user_path(out or _usual_folder(task, config)), trackers)


def _usual_folder(task: str | Path, config: RunConfig) -> Path:
    if config.train.branch:
        raise NlmError("A branch needs a folder of its own.\nGive it a new --out.")
    if _is_experiment(task):
        return Path("runs", Path(task).stem)
    source = config.data.train or ""
    stem = Path(source if isinstance(source, str) else source[-1]).stem
    stem = re.sub(r":.*", "", stem).replace("*", "")  # without a TFDS split, or a glob's star
    return Path("runs", f"{config.code.names()['task'] or task}-{stem}")


def _with_network(code: Overrides, network: NetworkConfig) -> tuple[Overrides, dict[str, Any]]:
    """Move a config's classes into the code, and its fields of training into settings."""
    usual = {field.name: field.default for field in fields(network)}
    of_training = usual.keys() & set(OF_TRAINING)
    settings = {f"train.{n}": v for n in of_training if (v := getattr(network, n)) != usual[n]}
    classes: Any = network.replacements | code.replacements
    plain: Any = {n: usual[n] for n in usual if n in of_training or n.endswith("_class")}
    return code._replace(network=replace(network, **plain), **classes), settings


def _is_experiment(task: str | Path) -> bool:
    return str(task).lower().endswith(".toml")


def configured(
    task: str | Path, data_root: str | Path | None, arguments: Settings, settings: Settings
) -> RunConfig:
    root = None if data_root is None else Path(data_root)
    config = read_experiment(Path(task), root) if _is_experiment(task) else RunConfig(str(task))
    return apply(apply(config, given(arguments)), settings)


def train_config(config: RunConfig, out: Path, trackers: Sequence[Tracker] = ()) -> Model:
    hosts.join()
    with RunFolder(out) as run, hardware.advice_on_memory():
        with hosts.first_goes_first():  # since training a tokenizer twice may give other ids
            config, stored, parent = as_inherited(config, run)
            mesh, tokenizer = (
                make_mesh(**vars(config.mesh)),
                (parent.run if parent else run).tokenizer,
            )
            job = prepare(config, tokenizer, stored)
            asked = config
            config, record = settle(asked, job, mesh, stored, run, parent)
            record |= environment(mesh)
            if stored and config.train.steps != stored["train"]["steps"]:
                if not job.start.is_trained:
                    _check_tokenizer(run)
                run.reopen()
            has_finished = run.results.exists()
            if not (has_finished or job.start.is_trained or run.tokenizer.exists()):
                _check_tokenizer(parent.run if parent else run)
                run.write_config(record)
                with atomically(run.tokenizer) as draft:
                    job.start.tokenizer.save(draft)
                run.publish()
        if has_finished:
            console.say(f"{run.name} has finished already, and is left as it is.")
        else:
            console.say("\n".join(job.describe()))
            for warning in job.warnings():
                console.warn(warning)
            console.say(_about_attention(asked, config, job))
            train = config.train
            hosts.check_alike(train.attention_kernel, train.accumulate, train.rematerialize)
            progress = _train(config, record, job, mesh, run, trackers)
            gc.collect()  # the trainer's arrays, before the model is loaded again
            heap.return_freed_memory()
            _score_and_report(config, record["automatic"], job, progress, mesh, run)
    console.say(f"The model is in {run.name}/model, and its report is {run.name}/report.html")
    return _loaded(run.path, config, job)


def _loaded(path: Path, config: RunConfig, job: Job) -> Model:
    """In float32, unless the run has kept a writer's base in bfloat16: it may fit in no more."""
    is_halved = matrix_dtype(job.start, config) == config.train.precision == "bfloat16"
    options: Any = config.code.of_the_model() | {"settings": {"mesh": vars(config.mesh)}}
    with console.quietly():  # Whatever is odd about the folder was said of the starting model.
        return load(
            path,
            precision="bfloat16" if is_halved and job.task.writes_text else "float32",
            **options,
        )


def _train(
    config: RunConfig,
    record: dict[str, Any],
    job: Job,
    mesh: Mesh,
    run: RunFolder,
    trackers: Sequence[Tracker],
) -> Progress:
    """Train, and save the model that is kept."""
    job.start = hub.pinned(job.start, job.rereads_weights)
    model, train = job.set_up(config, mesh), config.train
    schedule = job.schedule()
    if new := sorted(job.new_parameters):
        console.say(f"New parameters of your classes: {listing(new)}.")
    batch = f"{train.batch_size} examples" if train.batch_size else f"{train.batch_tokens:,} tokens"
    rate = f"at a learning rate of {config.optim.lr:g}" if config.optim.lr else "by your optimizer"
    console.say(
        f"{'Fine-tuning' if job.start.is_trained else 'Training'} {config.model.name} "
        f"({count_parameters(model):,} parameters, a vocabulary of "
        f"{job.start.tokenizer.vocab_size:,}) for "
        f"{schedule.steps:,} steps of {batch}, {rate}, "
        f"in {train.precision} on {hardware.describe_devices(mesh)}"
    )
    run.write_config(record)
    job.record_examples(run)
    run.publish()

    def save(path: Path, model: nnx.Module) -> None:
        graph, parameters = split_parameters(model)
        hosts.on_the_first(lambda some: job.save(path, join_parameters(graph, some)), parameters)

    def keep(model: nnx.Module, step: int) -> None:
        run.kept(step).parent.mkdir(exist_ok=True)
        save(run.kept(step), model)

    meter, finish = _meter(config, job, mesh), partial(job.finish, run)
    model, progress, updates = run_training(
        model, job, schedule, mesh, run, meter, trackers, finish, keep
    )
    save(run.model, model)
    # RUN@STEP is to be one model, and this one may have been calibrated since it was kept.
    step = progress.best_step or progress.step
    if hosts.is_first() and run.kept(step).exists():
        with atomically(run.kept(step)) as draft:
            shutil.copytree(run.model, draft)
    if updates and job.start.weights and hosts.is_first():
        write_adapter(run.adapter, run.model, job.start, updates, train.lora_alpha)
    run.share()
    return progress


def _about_attention(asked: RunConfig, config: RunConfig, job: Job) -> str:
    stated = apply(config, {"train.attention_kernel": asked.train.attention_kernel})
    choice = kernel_for(stated, job.start, hardware.present_devices(), job.load(config).texts)
    if asked.model.attention_dropout is None and config.model.attention_dropout == 0:
        return f"{choice.describe()} Attention dropout is off, for a fused kernel's sake."
    return choice.describe()


def _meter(config: RunConfig, job: Job, mesh: Mesh) -> Meter:
    known = hardware.present_devices().peak_flops
    each = known or hardware.measured_flops(config.train.precision)
    # Simulated devices share the cores that the measurement had to itself.
    return Meter(
        job.work(), each * (jax.process_count() if jax.default_backend() == "cpu" else mesh.size)
    )


def _check_tokenizer(run: RunFolder) -> None:
    """Training a tokenizer twice need not give the same ids, so a resumed run reads its own."""
    if run.has_checkpoints() and not run.tokenizer.exists():
        raise NlmError(
            f"{run.name}/tokenizer is gone, and the checkpoints are of its tokens.\n"
            "Put it back, or give a new --out."
        )


def _score_and_report(
    config: RunConfig,
    automatic: Sequence[str],
    job: Job,
    progress: Progress,
    mesh: Mesh,
    run: RunFolder,
) -> None:
    """Score the model as it was saved, so that `nlm eval` gives the same figures."""
    from nlm_jax.report.runs import render_report  # Matplotlib is slow to import

    saved = _loaded(run.model, config, job)
    results, details, found = job.score(saved._module, progress.examples)
    warnings = list(found)
    metric, baseline = str(config.train.metric), results.get("baseline", {})
    lower = job.task.lower_is_better
    if metric in baseline and selection_score(metric, results, lower) <= selection_score(
        metric, baseline, lower
    ):
        warnings.append(
            f"The model's {metric} is no better than a baseline that {details['baseline']}. "
            "Check the data, leave optim.lr to its default, or train for longer or on more data."
        )
    for warning in warnings:
        console.warn(warning)
    results |= _meter(config, job, mesh).speeds(progress.examples_per_second) | {
        "steps": progress.step,
        "best_step": progress.best_step or progress.step,
    }
    if hosts.is_first():
        details |= {"about_data": job.describe(), "warnings": warnings + job.warnings()}
        details["purpose"] = job.task.purpose or job.task.name
        settings = applicable_settings(config)
        write_text(
            run.report, render_report(config, settings, results, run.metrics.lines(), details)
        )
        card = model_card(config, automatic, job.start, saved.labels, results)
        write_text(run.model / CARD, card)
        write_json(run.results, results)
    run.share()
