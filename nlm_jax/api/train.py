"""The road from a file to a model: its batches, `fit` by a recipe, and the saved `Model`."""

import gc
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

from flax import nnx
from jax.sharding import Mesh

from nlm_jax import console, heap, hub, in_memory
from nlm_jax.api.model import Data, Model, checked, load
from nlm_jax.config.architecture import OF_TRAINING, NetworkConfig
from nlm_jax.config.experiment_files import read_experiment
from nlm_jax.config.run import Overrides, RunConfig
from nlm_jax.config.settings import Settings, apply, given
from nlm_jax.config.stored import NEW_RUN, ResumeState
from nlm_jax.errors import NlmError
from nlm_jax.evaluation.metrics import selection_score
from nlm_jax.export.card import CARD, model_card
from nlm_jax.files import atomically, read_json, user_path, write_text
from nlm_jax.hub.novelty_file import write_novelty
from nlm_jax.hub.saving import write_adapter
from nlm_jax.layers import Attention
from nlm_jax.models.novelty import Novelty
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.planning import plan as planning
from nlm_jax.planning.defaults import applicable_settings, check_settings, resolve_config
from nlm_jax.planning.device_settings import fitted, matrix_dtype
from nlm_jax.planning.resolved import ResolvedRun, resolve
from nlm_jax.recipes import adaptive, distillation, encoder_search, plain
from nlm_jax.runtime import hardware, hosts
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.tasks import task_of
from nlm_jax.tasks.batches import PackedBatches, TrainingData
from nlm_jax.tasks.custom import CustomTask, TextTask
from nlm_jax.tasks.distill import Distill
from nlm_jax.tasks.heads import HeadTask
from nlm_jax.tasks.next_token import WritingTask
from nlm_jax.tasks.task import EvalResults, PlainTask
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.training.interface import Batches, Loss, Optimizer, Tracker
from nlm_jax.training.run import Run


def train(
    task: str | Path | TextTask,
    *,
    model: str | Path | NetworkConfig | nnx.Module | None = None,
    tokenizer: Tokenizer | None = None,
    loss: Loss | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    out: str | Path | None = None,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | None = None,
    descriptions: str | Path | Mapping[str, str] | None = None,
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
      name, a config such as `TransformerConfig`, or an NNX module. Each task has a default.
    - `tokenizer` goes with a module. For a preset or a config, it saves training a new one.
    - `loss` replaces the task's loss in training, and is as in `fit`.
    - `data` is the training data: a path, a glob, a list of those, or a table in memory such as a
      DataFrame.
    - `eval_data` is the validation data, in the same forms. Without it, the run is scored on
      held-out parts of `data`.
    - `out` is the run folder. The default is a folder under `runs/`.
    - `text` and `label` choose the columns, by name or by position counted from 1. `text` may list
      two columns, for pairs of texts.
    - `descriptions` says what each class is about, as a dict or a file with two columns.
    - `settings` is a dict of the settings that `--set` takes, such as `{"train.epochs": 2}`.
    - `data_root` is the folder to which an experiment file's paths are relative.
    - `trackers` are functions, each of which is called with every line of the log.
    - `optimizer` is an optax optimizer to use instead of the `optim` settings.
    - `attention`, `feed_forward` and `norm` are classes that replace those layers.

    A mistake in the input raises `NlmError`. Ctrl-C or SIGTERM saves a checkpoint and then raises
    `KeyboardInterrupt`.
    """
    custom, task = (None, task) if isinstance(task, str | Path) else (task, CustomTask.name)
    code = Overrides(
        custom, attention, feed_forward, norm, optimizer, tokenizer=tokenizer, loss=loss
    )
    arguments: dict[str, Any] = {"model.name": model}
    if isinstance(model, NetworkConfig):
        code, arguments = _with_network(code, model)
    elif isinstance(model, nnx.Module):
        code, arguments = code._replace(module=model), {}
    code = checked(code)
    with in_memory.as_sources(data=data, eval_data=eval_data) as (source, eval_source):
        arguments |= {"data.train": source, "data.eval": eval_source}
        arguments |= {"data.text": text, "data.label": label, "data.descriptions": descriptions}
        config = replace(configured(task, data_root, arguments, settings or {}), code=code)
        return train_config(config, user_path(out or _usual_folder(task, config)), trackers)


def distill(
    teacher: str | Path | Model,
    data: Data,
    *,
    out: str | Path | None = None,
    model: str | Path | None = None,
    eval_data: Data | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Train a smaller classifier to answer as `teacher` does, and return it.

    - `teacher` is a classifier's run folder, model folder or name, or a `Model` loaded from one.
    - `data` has the texts, which need no labels: a path, a glob, a table in memory, or the texts.
    - `model` is the student's encoder. By default it is the lowest third of the teacher's.
    - `eval_data` has labelled rows, on which both models are scored.
    - `out` and `settings` are as in `train`.
    """
    if isinstance(teacher, Model):
        teacher._notice_changes()
        if not teacher._is_as_stored:
            raise NlmError("The teacher is read from its folder.\nSave it, and give that folder.")
        teacher = teacher._spec.name
    settings = {**(settings or {}), "train.distill_from": teacher}
    data = in_memory.texts_as_a_table(data)
    return train("distill", model=model, data=data, eval_data=eval_data, out=out, settings=settings)


def batches(
    task: str | TextTask,
    data: Data,
    tokenizer: Tokenizer | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> Batches:
    """Return the batches that `train` would use, as a function of the step, for `fit`.

    A batch is a dict of the module's `inputs`, the `targets`, and the `weights` of their losses.
    As in `train`, a part of the data is held out, unless `data.eval_share` is 0.

    - `task` and `data` are as in `train`.
    - `tokenizer` turns the texts into ids. Without it, the model that `model.name` names in the
      settings, or the task's default model, gives the tokenizer.
    - `settings` are as in `train`, such as `data.max_length`, `train.batch_size` and `train.seed`.
    """
    custom, name = (None, task) if isinstance(task, str) else (task, CustomTask.name)
    config = RunConfig(name, code=checked(Overrides(custom, tokenizer=tokenizer)))
    with in_memory.as_sources(data=data) as (source,):
        config = apply(apply(config, {"data.train": source}), settings or {})
        if tokenizer and config.model.name is None:
            config = apply(config, {"model.name": task_of(config).usual_preset})
        planned = resolved(config).batches
    # The module and the mesh that they will be used with are not known here.
    if isinstance(planned, PackedBatches):
        return replace(planned, host_mesh=None, work=planned.work._replace(flops=None))
    return planned


def plan(config: RunConfig, devices: str | None = None) -> planning.Planned:
    """Work out what `train` would do with a config, without allocating its model."""
    return planning.plan(config, prepared(config) if config.data.train else None, devices)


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


def prepared(
    config: RunConfig, resume: ResumeState = NEW_RUN, mesh: Mesh | None = None
) -> TrainingData:
    """Check the settings, read and encode the data, and open the base model.

    With a mesh, a recipe may run the model to choose its defaults.
    """
    check_settings(config)
    task = task_of(config)
    if isinstance(task, HeadTask):
        prepare = encoder_search.prepare if config.train.try_encoders else adaptive.prepare
        # Several hosts prepare one after the other, and so cannot run a model together.
        mesh = None if hosts.are_several() else mesh
        if hosts.are_several() and config.train.try_encoders:
            raise NlmError("Encoders are tried on one host.\nChoose one there, and give --model.")
        data: TrainingData = prepare(task, adaptive.read(task, config), config, resume, mesh)
    elif isinstance(task, Distill):
        data = distillation.prepare(task, config, resume)
    else:
        data = cast(PlainTask, task).prepare(config, resume)
    fingerprints = dict(data.fingerprints)
    if "model.name" not in fingerprints:
        fingerprints["model.name"] = data.spec.fingerprint()
    return replace(data, fingerprints=fingerprints)


def resolved(config: RunConfig) -> ResolvedRun:
    """Prepare the data of a new run, and resolve its settings for this machine."""
    mesh = make_mesh(**vars(config.mesh))
    return resolve(config, prepared(config, mesh=mesh), mesh)


def train_config(config: RunConfig, out: Path, trackers: Sequence[Tracker] = ()) -> Model:
    """Train, or resume, the run that a config describes."""
    with Run(out) as run:
        with hosts.first_goes_first():  # Training a tokenizer twice may give other ids.
            plan = _begin(run, config)
        model = _loaded(run, plan) if run.has_finished else _trained(plan, run, trackers)
    console.say(f"The model is in {run.name}/model, and its report is {run.name}/report.html")
    return model


def _trained(plan: ResolvedRun, run: Run, trackers: Sequence[Tracker]) -> Model:
    """Train by the task's recipe, save the model, and score and report on it as it was saved."""
    run.on_keep = lambda module, step: _save(plan, module, run.kept(step))
    recipe = adaptive.train if isinstance(plan.task, HeadTask) else plain.train
    if isinstance(plan.task, Distill):
        recipe = distillation.train
    module, results_of, novelty = recipe(plan, run, trackers)
    run.turn_to("saving")
    with console.spinner("Saving the model"):
        _save_the_last(plan, module, novelty, run)
        del module  # Its arrays make room for the saved model.
        gc.collect()
        heap.return_freed_memory()
        saved = _loaded(run, plan)
    run.turn_to("scoring")
    found = results_of(saved._loaded(plan.config)._replace(spec=plan.data.spec))
    run.turn_to("reporting")
    with console.spinner("Writing the report"):
        run.finish(_report(plan, found, saved.labels, run))
    saved.results = read_json(run.results)
    return saved


def _begin(run: Run, asked: RunConfig) -> ResolvedRun:
    """Read the data, resolve each setting once, and begin the run or go on with the stored one."""
    asked = run.inherit(asked)
    resume, devices = run.resume_state, hardware.present_devices()
    if resume.stored and resume.stored["task"] != asked.task == Distill.name:
        run.check(asked, {})  # It refuses now, and not once the teacher has answered every text.
    mesh: Mesh = make_mesh(**vars(asked.mesh))
    data = prepared(asked, resume, mesh)
    config = resolve_config(asked, data, mesh, devices, resume.stored)
    config = run.check(config, data.fingerprints)
    on_these_devices = resume.stored if run.has_checkpoints() else None
    config, about_attention = fitted(config, data, mesh, devices, on_these_devices, asked)

    spec = data.spec
    has_own_tokenizer = not (spec.is_trained or config.code.tokenizer)
    is_over = run.results.exists() and config.train.steps == run.stored_steps()
    if has_own_tokenizer and not is_over:
        _check_tokenizer(run)
    run.begin(
        config, revision=spec.revision, history=spec.history, devices=hardware.record_of(mesh)
    )
    if run.has_finished:
        return ResolvedRun(config, data, mesh)
    if has_own_tokenizer and not run.tokenizer.exists():
        run.store_config()
        with atomically(run.tokenizer) as draft:
            spec.tokenizer.save(draft)
        run.publish()
    console.say("\n".join(data.notes))
    for warning in data.warnings:
        console.warn(warning)
    if about_attention:
        console.say(about_attention)
    return ResolvedRun(config, replace(data, spec=hub.pinned(spec, data.rereads_weights)), mesh)


def _check_tokenizer(run: Run) -> None:
    """Refuse to go on without the run's own tokenizer, since a new one may have other ids."""
    source = run.parent.run if run.parent else run
    if source.has_checkpoints() and not source.tokenizer.exists():
        raise NlmError(
            f"{source.name}/tokenizer is gone, and the checkpoints are of its tokens.\n"
            "Put it back, or give a new --out."
        )


def _save(plan: ResolvedRun, module: nnx.Module, path: Path) -> None:
    graph, parameters = split_parameters(module)
    data, dtype = plan.data, plan.config.train.export_dtype

    def write(gathered: dict[str, Any]) -> None:
        path.parent.mkdir(exist_ok=True)
        plan.task.save(data.spec, join_parameters(graph, gathered), path, data.details, dtype)

    hosts.on_the_first(write, parameters)


def _save_the_last(
    plan: ResolvedRun, module: nnx.Module, novelty: Novelty | None, run: Run
) -> None:
    _save(plan, module, run.model)
    if hosts.is_first():
        write_novelty(run.model, novelty)
    # RUN@STEP is to be one model, and this one may have been calibrated since it was kept.
    if hosts.is_first() and run.kept(run.kept_step).exists():
        with atomically(run.kept(run.kept_step)) as draft:
            shutil.copytree(run.model, draft)
    if plan.config.train.lora_rank and plan.data.spec.weights and hosts.is_first():
        write_adapter(run.adapter, run.model, plan.data.spec, module, plan.config.train.lora_alpha)
    run.share()


def _loaded(run: Run, plan: ResolvedRun) -> Model:
    """Load in float32, except a generative model whose base stayed in bfloat16 to fit in memory."""
    config = plan.config
    is_halved = matrix_dtype(plan.data.spec, config) == config.train.precision == "bfloat16"
    precision = "bfloat16" if is_halved and isinstance(plan.task, WritingTask) else "float32"
    options: Any = config.code.of_the_model() | {"settings": {"mesh": vars(config.mesh)}}
    if plan.data.spec.module_class:
        options["module"] = config.code.module
    with console.quietly():  # Whatever is odd about the folder was said of the base model.
        return load(run.path, precision=precision, **options)


def _report(
    plan: ResolvedRun, found: EvalResults, labels: Sequence[str], run: Run
) -> dict[str, Any]:
    """Warn if the model has not learned, write the report and the card, and return the results."""
    from nlm_jax.report.runs import render_report  # Matplotlib is slow to import.

    config, task, metric = plan.config, plan.task, plan.metric
    results: dict[str, Any] = found.results | run.summary()
    warnings = list(found.warnings)
    if metric in (baseline := results.get("baseline", {})):
        ours, theirs = (
            selection_score(metric, s, task.lower_is_better) for s in (results, baseline)
        )
        if ours <= theirs:
            warnings.append(
                f"The model's {metric} is no better than a baseline that "
                f"{found.for_report['baseline']}. Check the data, leave optim.lr to its default, "
                "or train for longer or on more data."
            )
    for warning in warnings:
        console.warn(warning)
    if hosts.is_first():
        details = found.for_report | {
            "about_data": list(plan.data.notes),
            "warnings": [*warnings, *plan.data.warnings],
            "purpose": task.purpose or task.name,
        }
        settings, log = applicable_settings(config), run.metrics.lines()
        page = render_report(config, settings, results, log, details, run.layers.lines())
        write_text(run.report, page)
        card = model_card(config, run.automatic, plan.data.spec, labels, results)
        write_text(run.model / CARD, card)
    return results
