"""A model folder, opened as a spec. Its weights are read when a module is built."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.errors import NlmError, Unavailable, listing
from nlm_jax.files import FORMAT_VERSION, read_json, user_path
from nlm_jax.hub.adapters import Adapter
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.downloads import may_lack
from nlm_jax.hub.fetch import adapter_in, details_in, find_config, find_model
from nlm_jax.hub.generation import FIELDS, GENERATION, report_unused
from nlm_jax.hub.model_config import TIED, FolderConfig
from nlm_jax.hub.sentence_settings import SentenceFiles, copy_sentence_settings
from nlm_jax.hub.spec import ModelSpec, Scratch
from nlm_jax.hub.stored_forms import without_pooling_layer
from nlm_jax.hub.upgrade import Upgrade
from nlm_jax.hub.weights import Weights
from nlm_jax.tokenizers import Tokenizer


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
    details = details_in(path)
    adapter = adapter_in(path, begun_in)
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
    weights = {file.name for file in spec.path.glob("*.safetensors")}

    def left_out(folder: str, _: list[str]) -> set[str]:
        return weights if Path(folder) == spec.path else set()

    path = shutil.copytree(spec.path, scratch.path, ignore=left_out, dirs_exist_ok=True)
    files = spec.sentence_files and replace(spec.sentence_files, folder=path)
    tokenizer = Tokenizer.load(path)
    return replace(spec, scratch=scratch, path=path, tokenizer=tokenizer, sentence_files=files)


def _check_fetched(name: str, path: Path, config: FolderConfig) -> None:
    """Refuse a cached model that may lack a file which would change its results."""
    needed = ["tokenizer_config.json"]
    if config.family != "encoder":
        needed.append(GENERATION)
    if unfetched := [file for file in needed if may_lack(path, file)]:
        raise Unavailable(
            f"The hub cannot be reached, and the cache may lack {name}'s {unfetched[0]}.\n"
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
    if config.values["model_type"] == "t5" and not weights.has_output_table:
        changes["tied_output"] = True  # Transformers 5 ties every T5.
    return replace(spec, config=replace(config, network=spec.network_config(**changes)))


def _task_of(spec: ModelSpec) -> str | None:
    """Name the model's task, which for some only the weights or our own file can show."""
    if spec.own_task:  # Its outputs are not classes, and mean nothing without its code.
        return None
    if spec.module_class:
        return spec.details.get("task")
    if spec.config.task:
        return spec.config.task
    if spec.config.says_tied and not spec.lacks("mlm", ["word_head"]):
        return "mlm"
    stated = spec.details.get("task")
    return None if stated in HEADS else stated
