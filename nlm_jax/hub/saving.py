"""A module written as a model folder, or as a LoRA adapter in PEFT's format."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from nlm_jax.config.architecture import Word2VecConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import FORMAT_VERSION, atomically, read_json, write_json, write_text
from nlm_jax.hub import adapters
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.building import is_random_key, stored_prefix
from nlm_jax.hub.generation import GENERATION
from nlm_jax.hub.model_config import DETAILS, POOLING_LAYER, FolderConfig, has_alternating_sines
from nlm_jax.hub.sentence_settings import (
    SentenceSettings,
    copy_sentence_settings,
    write_sentence_settings,
)
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.stored_forms import with_pooling_layer, with_sines_first
from nlm_jax.hub.tensors import tensors_in, write_tensors
from nlm_jax.hub.weights import Part, parts_of
from nlm_jax.models import SequenceClassifier
from nlm_jax.parameters import LowRank, Parameters, split_parameters

VECTORS = "vectors.txt"
LARGEST_FILE = 5 * 10**9  # bytes, unless one tensor is larger
Vectors = Float[np.ndarray, "words width"]
Sources = list[tuple[str, Part]]  # of one tensor: each parameter's name, and its part


def save(
    spec: ModelSpec,
    module: nnx.Module,
    path: Path,
    details: Mapping[str, Any] | None = None,
    labels: tuple[str, ...] | None = None,
    multi_label: bool | None = None,
    sentence_settings: SentenceSettings | None = None,
    dtype: str = "float32",
) -> None:
    """Write a folder of the spec's architecture, with `details` in a file of ours.

    The task is the one in `details`. Those default to the spec's, as do the labels of a head for
    the spec's own task. A `LowRank` leaf is stored as its sum.
    """
    # A folder's own details are replaced, and not added to.
    kept = spec.details if details is None or spec.path is None else {}
    details = {"format_version": FORMAT_VERSION, **kept, **(details or {})}
    task = details.get("task", "")
    is_same_task = task == spec.config.task
    if labels is None:
        labels = spec.config.labels if is_same_task else ()
    if multi_label is None:
        multi_label = is_same_task and spec.config.multi_label
    config, parameters = _stored_form(spec.config.with_head(task, labels, multi_label), module)
    with atomically(path) as draft:
        _write_small_files(draft, spec, details)
        write_model(draft, config, parameters, dtype)
        if isinstance(spec.network, Word2VecConfig) and task not in HEADS:
            _write_vectors(draft / VECTORS, *spec.word_vectors(parameters["encoder.words"]))
        if sentence_settings:
            write_sentence_settings(draft, sentence_settings, spec.network.width)


def _stored_form(config: FolderConfig, module: nnx.Module) -> tuple[FolderConfig, Parameters]:
    """Return a module's config and arrays in the form that a folder holds them in."""
    config = config.as_saved()
    prefix = stored_prefix(config, module)
    parameters = {
        prefix + name: jax.random.key_data(array) if is_random_key(array) else array
        for name, array in split_parameters(module)[1].items()
    }
    if config.values["model_type"] == "marian" and has_alternating_sines(config.network):
        return config, with_sines_first(parameters, config.network.width)
    is_classifier = isinstance(module, SequenceClassifier) and not config.module_class
    if is_classifier and module.head.config.pooling == "mean_block":  # type: ignore[attr-defined]
        return with_pooling_layer(config, parameters)
    return config, parameters


def _write_small_files(folder: Path, spec: ModelSpec, details: Mapping[str, Any]) -> None:
    """Make a folder with all that a model's has but its config and its weights."""
    folder.mkdir()
    write_json(folder / DETAILS, details)
    if spec.generation:
        write_json(folder / GENERATION, dict(spec.generation))
    # A generator's prompts are never cut, so Transformers is not told to cut them.
    cuts = spec.config.family == "encoder"
    spec.tokenizer.save(folder, details.get("max_length") if cuts else None)
    if source := spec.scratch.path if spec.scratch else spec.path:
        copy_sentence_settings(source, folder, spec.sentence_settings)


def _write_vectors(path: Path, words: Sequence[str], vectors: Vectors) -> None:
    numbers = " %.9g" * vectors.shape[1]  # which are enough digits for any float32
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(f"{len(words)} {vectors.shape[1]}\n")
        for word, vector in zip(words, vectors, strict=True):
            file.write(f"{word}{numbers % tuple(vector.tolist())}\n")


def write_model(folder: Path, config: FolderConfig, parameters: Parameters, dtype: str) -> None:
    """Write config.json, and the weights in one file or, like Transformers, several with an index.

    Each file's layers are fetched as it is written.
    """
    write_json(folder / "config.json", {**config.values, "dtype": dtype})
    sources = _sources_of(config, parameters)
    itemsize = jnp.dtype(dtype).itemsize
    sizes = {name: itemsize * math.prod(some[0][1].stored_shape) for name, some in sources.items()}
    shards: list[list[str]] = [[]]
    room = LARGEST_FILE
    for name, size in sizes.items():
        if shards[-1] and size > room:
            shards.append([])
            room = LARGEST_FILE
        shards[-1].append(name)
        room -= size
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"model{numbering}.safetensors"
        write_tensors(path, {name: _tensor_of(sources[name], parameters, dtype) for name in shard})
        places |= dict.fromkeys(shard, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", index)


def _sources_of(config: FolderConfig, parameters: Mapping[str, Any]) -> dict[str, Sources]:
    """Map the name of each tensor to the parts of these parameters that it stores."""
    sources: dict[str, Sources] = defaultdict(list)
    for name, array in parameters.items():
        for part in parts_of(
            config, config.task, name, np.shape(array), config.architecture.prefix
        ):
            if not part.is_absent:
                sources[part.name].append((name, part))
    return {name: sorted(some, key=lambda s: s[1].share) for name, some in sources.items()}


def _tensor_of(sources: Sources, parameters: Parameters, dtype: str) -> np.ndarray:
    """Join the parts of one tensor. Whole numbers, such as a user's counters, keep their type."""
    shares = [_on_the_host(parameters[name], part.at) for name, part in sources]
    tensor = sources[0][1].tensor_of(shares)
    is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
    return np.asarray(tensor, jnp.dtype(dtype) if is_float else None, order="C")


def _on_the_host(parameter: Any, at: tuple[int, ...]) -> np.ndarray:
    """Fetch a parameter, or its slice for one layer or expert."""
    if isinstance(parameter, LowRank) and parameter.ndim == 2:  # It has no layers to add up singly.
        return np.asarray(parameter.__jax_array__())
    return np.asarray(parameter[at] if at else parameter)


def save_adapter(spec: ModelSpec, module: nnx.Module, path: Path, base: ModelSpec) -> None:
    """Write a module's `LowRank` leaves and its head as an adapter, which PEFT and `load` open.

    Every other weight must be that of `base`, the opened model that was adapted.
    """
    details = {"format_version": FORMAT_VERSION, **spec.details}
    if spec.config.task:  # A new head, or another library's model, has no details.
        details["task"] = spec.config.task
    task = details.get("task", "")
    labels = spec.config.labels if task == spec.config.task else ()
    config = base.config.with_head(task, labels, spec.config.multi_label)
    config, parameters = _stored_form(config, module)
    updates = _updates_in(module, base)
    if problem := _obstacle(base, config) or _misfit(spec, base, updates):
        raise NlmError(f"PEFT cannot hold this adapter: {problem}.\nSave the whole model instead.")
    _check_frozen(base, *next(iter(updates.items())))
    sources = _sources_of(config, parameters)
    stored = {n: partial(_tensor_of, some, parameters, "float32") for n, some in sources.items()}
    with atomically(path) as draft:
        _write_small_files(draft, spec, details)
        _write_updates(draft, base, config, stored, updates)


def write_adapter(
    path: Path, saved: Path, base: ModelSpec, module: nnx.Module, alpha: float | None
) -> None:
    """Write a run's adapter, if PEFT can hold it. `alpha` is only stated, and changes no output.

    `saved` is the merged model's folder, which has the trained head and the other files.
    """
    task = read_json(saved / DETAILS)["task"]
    config = replace(base.config, values=read_json(saved / "config.json"), task=task)
    if _obstacle(base, config):
        return
    stored = {t.name: t.read for file in saved.glob("*.safetensors") for t in tensors_in(file)}
    if base.path and not base.revision:
        write_text(path.parent / adapters.BASE, str(base.path.resolve()))
    with atomically(path) as draft:
        # Beside a config.json, Transformers would look here for the base too.
        copy_without(saved, draft, "config.json", "model*.safetensors*")
        _write_updates(draft, base, config, stored, _updates_in(module, base), alpha)


def copy_without(source: Path, folder: Path, *patterns: str) -> Path:
    """Copy a model's folder but for some of its own files. Its subfolders are copied whole."""
    names = {file.name for pattern in patterns for file in source.glob(pattern)}
    return shutil.copytree(
        source, folder, ignore=lambda at, _: names if Path(at) == source else (), dirs_exist_ok=True
    )


def _updates_in(module: nnx.Module, base: ModelSpec) -> dict[str, LowRank]:
    prefix = stored_prefix(base.config, module)
    return {
        prefix + name: leaf
        for name, leaf in split_parameters(module)[1].items()
        if isinstance(leaf, LowRank) and not name.startswith("head.")
    }


def _obstacle(base: ModelSpec, merged: FolderConfig) -> str | None:
    """Say why PEFT could not run an adapter over this base, to get the `merged` model."""
    if base.weights is None:
        return f"{base.name} has no stored weights"
    if not base.config.is_published or base.network.replacements:
        return f"Transformers does not open {base.name}"
    if base.weights.adapter:
        return f"{base.name} is an adapter itself"
    if merged.task == "mlm":
        return "the head for masks is tied to the embeddings"
    if base.config.has_pooling_layer != (POOLING_LAYER in merged.values):
        return f"it pools otherwise than {base.name}"
    return None


def _misfit(spec: ModelSpec, base: ModelSpec, updates: dict[str, LowRank]) -> str | None:
    """Say why these leaves are not an adapter of the base."""
    assert base.weights
    if not updates:
        return "the module has no LowRank leaves"
    if spec.module_class or spec.config.family != base.config.family:
        return f"the module is not of the architecture of {base.name}"
    if len({update.a.shape[-1] for update in updates.values()}) > 1:
        return "its ranks differ"
    fits = base.weights.fits
    if foreign := [n for n in updates if ".blocks." not in n or not fits(n, updates[n].shape)]:
        return f"{listing(foreign, 3)} is not a matrix in the blocks of {base.name}"
    if spec.network.layers != base.network.layers:
        return f"{base.name} has another number of layers"
    return None


def _check_frozen(base: ModelSpec, name: str, update: LowRank) -> None:
    """Refuse a base whose matrix is not the frozen one. Fine-tuning changes the last layer's."""
    assert base.weights
    at = tuple(size - 1 for size in update.shape[:-2])
    frozen = np.asarray(update.base[at], np.float32)
    stored = np.asarray(base.weights.slice_of(name, *at), np.float32)
    # A model that was loaded in bfloat16 holds its matrices rounded.
    if not (np.array_equal(frozen, stored) or np.array_equal(frozen, stored.astype(jnp.bfloat16))):
        raise NlmError(
            f"The module's frozen {name} is not that of {base.name}, so the adapter would be wrong."
            "\nGive the model that was adapted as base, or save the whole model instead."
        )


def _write_updates(
    folder: Path,
    base: ModelSpec,
    config: FolderConfig,
    stored: Mapping[str, Callable[[], np.ndarray]],
    updates: dict[str, LowRank],
    alpha: float | None = None,
) -> None:
    """Write PEFT's two files, and note the merged model's config and its base in nlm.json.

    `stored` has a reader for each tensor of the merged model.
    """
    assert base.path and base.weights
    task = config.task or ""
    prefix = config.architecture.prefix
    of_head = [theirs for ours, theirs in config.modules(task).items() if ours.startswith("head.")]
    heads = tuple(f"{module.format(base=prefix)}." for module in of_head)
    tensors = {n: read().astype(np.float32) for n, read in stored.items() if n.startswith(heads)}

    sources = _sources_of(config, updates)
    # A model with no head is opened without the prefix.
    dropped = prefix if config.family == "encoder" and task not in HEADS else ""
    modules = {name.removesuffix(".weight").removeprefix(dropped): s for name, s in sources.items()}
    rank = next(iter(updates.values())).a.shape[-1]
    alpha = alpha or rank
    for module, some in modules.items():
        a, b = _factors(some, updates)
        tensors |= {f"{module}.lora_A.weight": a.T, f"{module}.lora_B.weight": b.T * rank / alpha}

    # A last name is enough for PEFT, unless a layer that is not adapted has it too.
    short = {module.rpartition(".")[2]: len(some) for module, some in modules.items()}
    alike = [name for name in stored if name.endswith(tuple(f".{s}.weight" for s in short))]
    wider = {name: shares for name, shares in short.items() if shares > 1}
    whole = sorted({head.removeprefix(prefix).partition(".")[0] for head in heads})
    values: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": adapters.TASK_TYPES.get(task),
        "base_model_name_or_path": base.shared_name.partition("@")[0],
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: shares * rank for name, shares in wider.items()},
        "alpha_pattern": {name: shares * alpha for name, shares in wider.items()},
        "target_modules": sorted(short if len(alike) == len(modules) else modules),
        "modules_to_save": whole or None,
        "fan_in_fan_out": not config.architecture.kernels_transposed,
        "inference_mode": True,
    }
    digest = base.weights.fingerprint()
    if not base.revision:
        adapters.note_base(digest, base.path)
    details = read_json(folder / DETAILS)
    write_json(folder / DETAILS, details | {"config": dict(config.values), "base": digest})
    write_json(folder / adapters.CONFIG, values)
    named = {adapters.WRAPPERS + n: np.ascontiguousarray(t) for n, t in tensors.items()}
    write_tensors(folder / adapters.WEIGHTS, named)


def _factors(sources: Sources, updates: dict[str, LowRank]) -> tuple[np.ndarray, np.ndarray]:
    """Return one update for the matrices that share a tensor. Its rank is the sum of theirs."""
    a = np.hstack([np.asarray(updates[name].a)[part.at] for name, part in sources])
    bs = []
    for name, part in sources:
        own = np.asarray(updates[name].b)[part.at]
        width = own.shape[1] * sum(part.shares) // part.shares[part.share]
        bs.append(np.zeros((len(own), width), np.float32))
        bs[-1][:, part.columns(width)] = own
    return a, np.vstack(bs)
