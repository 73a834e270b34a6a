"""A model, found on disk, in a run folder or a bucket, or on the hub, and opened as a spec."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.data.formats.text import suffix_of
from nlm_jax.errors import NlmError, Unavailable, did_you_mean, first_line, listing
from nlm_jax.files import FORMAT_VERSION, KEPT, check_format, read_json, user_path
from nlm_jax.hub import adapters, sentence_settings
from nlm_jax.hub.adapters import Adapter
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.downloads import conversion_note, download, find_conversion, may_lack
from nlm_jax.hub.generation import FIELDS, GENERATION, report_unused
from nlm_jax.hub.model_config import DETAILS, TIED, FolderConfig
from nlm_jax.hub.novelty_file import NOVELTY, read_novelty
from nlm_jax.hub.saving import copy_without
from nlm_jax.hub.sentence_settings import SentenceFiles, copy_sentence_settings
from nlm_jax.hub.spec import ModelSpec, Scratch
from nlm_jax.hub.stored_forms import without_pooling_layer
from nlm_jax.hub.upgrade import Upgrade
from nlm_jax.hub.weights import Weights
from nlm_jax.hub.word_vectors import as_model_folder
from nlm_jax.runtime.buckets import as_url, on_disk
from nlm_jax.tokenizers import Tokenizer, loading

WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
ADAPTER = (adapters.CONFIG, adapters.WEIGHTS)


def open_model(
    name: str,
    replacements: Mapping[str, type] | None = None,
    revision: str | None = None,
    begun_in: int = FORMAT_VERSION,
    under_a_head: bool = False,
) -> ModelSpec:
    """Open a model on the hub, a model folder, a run folder or an adapter.

    `replacements` has the user's class for each part of a block. A run that resumes gives the
    hub's `revision` and the format that it began in. With `under_a_head`, a model that writes is
    opened as the body of its classifier.
    """
    path = find_model(f"{name.partition('@')[0]}@{revision}" if revision else name, begun_in)
    config = find_config(str(path), begun_in, under_a_head)
    details = _details_in(path)
    adapter = _adapter_in(path, begun_in)
    upgrade = Upgrade(begun_in, details)
    is_local = user_path(name).is_dir()
    if not (adapter or is_local):
        _check_fetched(name, path, config)
    if config.unknown_keys:
        console.warn(f"{name}: config.json has unknown fields: {listing(config.unknown_keys)}.")
    config = _with_classes(name, config, replacements or {})
    if path.parent.name == "snapshots" and not is_local:
        revision = path.name

    of_weights = of_tokenizer = path
    if adapter and not (path / "config.json").exists():
        of_weights = _base_folder(name, adapter, config, details.get("base"))
        details = {key: value for key, value in details.items() if key not in ("base", "config")}
        if not (path / "tokenizer_config.json").exists():
            of_tokenizer = of_weights
        if not details:  # Another library's adapter leaves the other files to its base.
            path = of_weights
    weights = Weights(of_weights, config, adapter)
    config = without_pooling_layer(config, weights)
    tokenizer = upgrade.tokenizer(of_tokenizer)
    spec = ModelSpec(
        name,
        config,
        tokenizer,
        is_trained=True,
        path=path,
        weights=weights,
        details=details,
        generation=_generation_in(path, config),
        sentence_files=SentenceFiles(path, tokenizer.max_length),
        novelty=read_novelty(path) if details else None,
        revision=revision,
    )
    spec = upgrade.spec(spec)
    if under_a_head and config.task is None and getattr(config.network, "causal", False):
        spec = _with_padding_token(spec)
    spec = _with_output_layer(spec, weights, upgrade.believes_tying(config))
    report = cache(partial(report_unused, values=spec.generation))
    return replace(spec, config=replace(spec.config, task=_task_of(spec)), report_unused=report)


def pinned(spec: ModelSpec, with_weights: bool) -> ModelSpec:
    """Return a spec with copies of what a run reads again, in case the folder changes meanwhile."""
    if spec.path is None or spec.weights is None:
        return spec
    spec.weights.fingerprint()
    if spec.revision and not spec.weights.adapter:  # A snapshot of the hub never changes.
        return spec
    scratch = Scratch()
    copy_sentence_settings(spec.path, scratch.path, spec.sentence_settings)
    tokenizer = spec.tokenizer.with_files_copied_to(scratch.path)
    weights = spec.weights.copied_to(scratch.path) if with_weights else spec.weights
    return replace(spec, scratch=scratch, tokenizer=tokenizer, weights=weights)


def detached(spec: ModelSpec) -> ModelSpec:
    """Return a spec with a copy of the folder's small files, so that the folder may be deleted."""
    if spec.path is None:
        return spec
    scratch = Scratch()
    path = copy_without(spec.path, scratch.path, "*.safetensors")
    files = spec.sentence_files and replace(spec.sentence_files, folder=path)
    tokenizer = Tokenizer.load(path)
    return replace(spec, scratch=scratch, path=path, tokenizer=tokenizer, sentence_files=files)


def _check_fetched(name: str, path: Path, config: FolderConfig) -> None:
    """Refuse a cached model that may lack a file which would change its results."""
    of_writing = [] if config.family == "encoder" else [GENERATION]
    for file in ("tokenizer_config.json", *of_writing):
        if may_lack(path, file):
            raise Unavailable(
                f"The hub cannot be reached, and the cache may lack {name}'s {file}.\n"
                "Run this once with the network."
            )


def _with_classes(name: str, config: FolderConfig, classes: Mapping[str, type]) -> FolderConfig:
    """Put in the user's layer classes, which must include those that the model was trained with."""
    for part, stored in config.replaced.items():
        if part not in classes or classes[part].__name__ != stored:
            raise NlmError(
                f"{name} was trained with the {part} {stored}, whose code is not stored.\n"
                f"In Python, pass that class as {part}={stored}."
            )
    return config.with_classes(classes)


def _base_folder(name: str, adapter: Adapter, config: FolderConfig, digest: str | None) -> Path:
    """Find an adapter's base, and check it against the digest of the one that was trained over."""
    folder = find_model(adapter.base)
    if digest not in (None, Weights(folder, config).fingerprint()):
        raise NlmError(
            f"{name} was trained over other weights than {adapter.base} has now.\n"
            "Restore that model, or use the run's model/ folder, which needs no base."
        )
    return folder


def _generation_in(folder: Path, config: FolderConfig) -> dict[str, Any]:
    """Read generation_config.json, whose fields an older folder has in config.json."""
    if config.family == "encoder":
        return {}
    if (folder / GENERATION).exists():
        return read_json(folder / GENERATION)
    return {key: config.values[key] for key in sorted(FIELDS & config.values.keys())}


def _with_padding_token(spec: ModelSpec) -> ModelSpec:
    """Name a padding token, without which Transformers cannot find each row's last token."""
    known = spec.config.values.get("pad_token_id"), spec.tokenizer.padding_id, *spec.end_ids
    if (padding := next((index for index in known if index is not None), None)) is None:
        return spec
    config = spec.config.with_values(pad_token_id=padding)
    return replace(spec, config=config, tokenizer=spec.tokenizer.with_padding(padding))


def _with_output_layer(spec: ModelSpec, weights: Weights, believes_tying: bool) -> ModelSpec:
    """Add what config.json does not show: the first token, and the output layer's own parts."""
    config = spec.config
    changes: dict[str, Any] = {}
    if config.family == "encoder-decoder":
        changes["start_id"] = spec.generation.get("decoder_start_token_id")
    if config.family != "encoder" and weights.has_output_bias():
        changes["output_bias"] = True
    has_logits = config.family != "encoder" or "mlm" in config.architecture.heads
    if has_logits and config.says_tied and not believes_tying and weights.has_own_output_table():
        changes["tied_output"] = False
        if config.family == "encoder":
            config = config.with_values(**{TIED: False})
    if config.values["model_type"] in ("t5", "mt5") and not weights.has_output_table:
        changes["tied_output"] = True  # Transformers 5 ties every T5.
    return replace(spec, config=replace(config, network=spec.network_config(**changes)))


def _task_of(spec: ModelSpec) -> str | None:
    """Name the model's task, which for some only the weights or our own file can show."""
    if spec.own_task:  # Its outputs are not classes, and mean nothing without its code.
        return None
    # A denoiser has the same head as a translator.
    if spec.module_class or (spec.config.task, spec.details.get("task")) == (
        "translate",
        "denoise",
    ):
        return spec.details.get("task")
    if spec.config.task:
        return spec.config.task
    if spec.config.says_tied and not spec.lacks("mlm", ["word_head"]):
        return "mlm"
    stated = spec.details.get("task")
    return None if stated in HEADS else stated


def find_model(name: str, begun_in: int = FORMAT_VERSION) -> Path:
    """Return the local folder of a MODEL, downloaded if need be."""
    # The config comes first, so that nobody downloads gigabytes of a model that we cannot run.
    name = _local(name)
    folder = _with_config(name)
    _config_in(folder, begun_in)
    if user_path(name).is_dir():
        return folder
    first_time = not (any(folder.glob("*.safetensors")) or conversion_note(folder).exists())
    if first_time:
        console.say(f"Downloading {name}")
    patterns = ["config.json", DETAILS, GENERATION, *loading.FILES, *sentence_settings.FILES]
    patterns += [*WEIGHTS, *ADAPTER, NOVELTY]
    show_progress = first_time and console.stderr.is_terminal
    folder = download(name, patterns, show_progress)
    if not any(folder.glob("*.safetensors")) and (revision := find_conversion(name, folder)):
        return download(f"{name.partition('@')[0]}@{revision}", patterns, show_progress)
    return folder


def find_config(
    name: str, begun_in: int = FORMAT_VERSION, under_a_head: bool = False
) -> FolderConfig:
    """Fetch only a MODEL's config. `begun_in` is the format of the run that asks."""
    return _config_in(_with_config(_local(name)), begun_in, under_a_head)


def _adapter_in(folder: Path, begun_in: int) -> Adapter | None:
    has_one = (folder / adapters.CONFIG).exists() and Upgrade(begun_in).reads_adapters
    return Adapter(folder) if has_one else None


def _with_config(name: str) -> Path:
    if not (path := user_path(name)).is_dir():
        if name in ALL_PRESETS:
            raise NlmError(
                f"{name} is a preset, and has no weights.\nTrain it: nlm train TASK --model {name}"
            )
        _check_hub_name(name, "metrics.jsonl")
        path = download(name, ["config.json", DETAILS, *ADAPTER])
    return path if (path / adapters.CONFIG).exists() else _model_in(path)


def _config_in(folder: Path, begun_in: int, under_a_head: bool = False) -> FolderConfig:
    file = folder / "config.json"
    details = _details_in(folder)
    if (adapter := _adapter_in(folder, begun_in)) and not file.exists():
        file = _base_of(adapter) / "config.json"
    values = Upgrade(begun_in, _details_in(file.parent)).config_values(read_json(file))
    if adapter:  # One of ours has the whole config, with the labels' names.
        values = details.get("config") or values | adapter.head_values(values)
    return FolderConfig.read(file, values, under_a_head)


def _base_of(adapter: Adapter) -> Path:
    remedy = f"Its base is named in {adapter.files[0]}, as base_model_name_or_path."
    try:
        folder = _with_config(_local(adapter.base))
    except NlmError as error:
        raise type(error)(f"{first_line(error)}\n{remedy}") from error
    if (folder / adapters.CONFIG).exists():
        raise NlmError(f"{adapter.base} is an adapter, and cannot be another's base.\n{remedy}")
    return folder


def _details_in(folder: Path) -> dict[str, Any]:
    """Read nlm.json, which only a folder that we wrote has."""
    if not (folder / DETAILS).exists():
        return {}
    check_format(folder / DETAILS, details := read_json(folder / DETAILS))
    return dict(details)


def find_tokenizer(name: str) -> Path:
    """Return the local folder of a tokenizer, or of any model's, even one that we cannot run."""
    path = user_path(_local(name))
    if not path.is_dir():
        if name in ALL_PRESETS:
            raise NlmError(f"{name} is a preset, and has no tokenizer.\nGive a trained model.")
        _check_hub_name(name, "tokenizer.json")
        return download(name, list(loading.FILES))
    return next((path / part for part in ("model", "tokenizer") if (path / part).is_dir()), path)


def _local(name: str) -> str:
    """Return the folder that stands for RUN@STEP, for a bucket's, or for a file of word vectors."""
    path = user_path(name)
    run, _, step = name.rpartition("@")
    if run and step.isdecimal() and not path.exists():
        if as_url(run):
            with suppress(NlmError):  # It may also be the step of the run's own model.
                return on_disk(f"{run}/{KEPT}/{int(step)}")
            run = on_disk(run)
        if (user_path(run) / "metrics.jsonl").exists():
            return str(_kept(user_path(run), int(step)))
    is_vectors = path.is_file() and suffix_of(path) in (".txt", ".vec")
    return str(as_model_folder(path)) if is_vectors else on_disk(name)


def _kept(run: Path, step: int) -> Path:
    models = {int(p.name): p for p in run.glob(f"{KEPT}/*") if p.name.isdecimal()}
    if (results := run / "results.json").exists() and (run / "model").exists():
        models[read_json(results)["best_step"]] = run / "model"
    if step in models:
        return models[step]
    remedy = "To keep a model every N steps, train with train.keep_every=N."
    if (run / "checkpoints" / str(step)).exists():
        remedy = (
            "It has a checkpoint there, of which this makes a model: "
            f"nlm train TASK --from {run}@{step} --set train.steps={step} --out NEW"
        )
    others = f", only of {listing(sorted(models), 40)}" if models else ""
    raise NlmError(f"{run} has no model of step {step}{others}.\n{remedy}")


def _check_hub_name(name: str, neighbour: str) -> None:
    path = user_path(name)
    hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name, re.ASCII)
    # `runs/typo` is shaped like a hub name, but runs/ is here and holds what nlm has written.
    among_runs = len(path.parts) > 1 and any(path.parent.glob(f"*/{neighbour}"))
    if path.exists() or among_runs or not hub_name:
        beside = [str(entry) for entry in path.parent.glob("*") if entry.is_dir()]
        raise NlmError(
            f"{name} is not a folder. {did_you_mean(name, beside)}\n"
            "Give a model folder, a run folder, or a name such as google-bert/bert-base-uncased."
        )


def _model_in(folder: Path) -> Path:
    stored = read_json(path) if (path := folder / "config.json").exists() else None
    if is_run := "format_version" in (stored or {}):
        check_format(path, stored or {})
    if (folder / "model" / "config.json").exists():
        return folder / "model"
    if stored is None:
        raise NlmError(f"{folder} has no config.json.\nGive a model folder or a run folder.")
    if not is_run:
        return folder
    if stored["task"] == "fit":
        raise NlmError(
            f"{folder} is a run of fit, which stores weights but not the module's code.\n"
            "Call fit again with the same arguments, and it returns the trained module."
        )
    if (folder / "results.json").exists():
        raise NlmError(
            f"{folder} is a finished run whose model/ has been moved or deleted.\n"
            "Put it back. Or delete results.json, and nlm train writes it again from checkpoints/."
        )
    remedy = "Run the same nlm train command again to resume it."
    if kept := [int(path.name) for path in folder.glob(f"{KEPT}/*") if path.name.isdecimal()]:
        remedy += f" Or give a step that it has kept, as in {folder}@{max(kept)}."
    raise NlmError(f"{folder} is a run that has not finished, so it has no model yet.\n{remedy}")
