"""Finding a model's folder: on disk, in a run folder or a bucket, or on the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.data.formats.text import suffix_of
from nlm_jax.errors import NlmError, did_you_mean, first_line, listing
from nlm_jax.files import FORMAT_VERSION, KEPT, check_format, read_json, user_path
from nlm_jax.hub import adapters, sentence_settings
from nlm_jax.hub.adapters import Adapter
from nlm_jax.hub.downloads import conversion_note, download, find_conversion
from nlm_jax.hub.generation import GENERATION
from nlm_jax.hub.model_config import DETAILS, FolderConfig
from nlm_jax.hub.upgrade import Upgrade
from nlm_jax.hub.word_vectors import as_model_folder
from nlm_jax.runtime.buckets import as_url, on_disk
from nlm_jax.tokenizers import loading

WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
ADAPTER = (adapters.CONFIG, adapters.WEIGHTS)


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
    patterns += [*WEIGHTS, *ADAPTER]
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


def adapter_in(folder: Path, begun_in: int = FORMAT_VERSION) -> Adapter | None:
    """Open the adapter in a folder, if it has one."""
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
    details = details_in(folder)
    if (adapter := adapter_in(folder, begun_in)) and not file.exists():
        file = _base_of(adapter) / "config.json"
    values = Upgrade(begun_in, details_in(file.parent)).config_values(read_json(file))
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


def details_in(folder: Path) -> dict[str, Any]:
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
    kept = [int(path.name) for path in folder.glob(f"{KEPT}/*") if path.name.isdecimal()]
    raise NlmError(
        f"{folder} is a run that has not finished, so it has no model yet.\n"
        "Run the same nlm train command again to resume it."
        + (f" Or give a step that it has kept, as in {folder}@{max(kept)}." if kept else "")
    )
