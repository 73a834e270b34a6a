"""A LoRA adapter, written in PEFT's format."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from flax import nnx

from nlm_jax.errors import NlmError, listing
from nlm_jax.files import atomically, private_cache, read_json, write_json, write_text
from nlm_jax.hub import adapters
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.building import stored_prefix
from nlm_jax.hub.export import Sources, sources_of, tensor_of
from nlm_jax.hub.model_config import DETAILS, POOLING_LAYER
from nlm_jax.hub.saving import details_for, saved_config, stored_form, write_small_files
from nlm_jax.hub.sentence_settings import SentenceSettings
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.tensors import tensors_in, write_tensors
from nlm_jax.parameters import LowRank, split_parameters

Readers = Mapping[str, Callable[[], np.ndarray]]  # for each tensor of the merged model


def save_adapter(
    spec: ModelSpec,
    module: nnx.Module,
    path: Path,
    base: ModelSpec,
    details: Mapping[str, Any] | None = None,
    labels: tuple[str, ...] | None = None,
    multi_label: bool | None = None,
    sentence_settings: SentenceSettings | None = None,
    alpha: float | None = None,
) -> None:
    """Write a module's `LowRank` leaves and its head as an adapter, which PEFT and `load` open.

    Every other weight is taken to be that of `base`, the opened model that was adapted. `alpha` is
    the one to state, by default the rank, and changes no output. The rest is as in `save`.
    """
    details = details_for(spec, details)
    task = details.get("task", "")
    updates = _updates_in(module, base)
    config, parameters = stored_form(saved_config(base, spec, task, labels, multi_label), module)
    if problem := _obstacle(base, task, config.values) or _misfit(spec, base, task, updates):
        raise NlmError(f"PEFT cannot hold this adapter: {problem}.\nSave the whole model instead.")
    sources = sources_of(config, task, {name: array.shape for name, array in parameters.items()})
    stored = {n: partial(tensor_of, some, parameters, "float32") for n, some in sources.items()}
    with atomically(path) as draft:
        draft.mkdir()
        write_small_files(draft, spec, details, sentence_settings)
        _write_updates(draft, base, dict(config.values), details, stored, updates, alpha)


def write_adapter(
    path: Path, saved: Path, base: ModelSpec, module: nnx.Module, alpha: float | None
) -> None:
    """Write a run's adapter, if PEFT can hold it.

    `saved` is the merged model's folder, which has the trained head and the other files.
    """
    details = read_json(saved / DETAILS)
    stated = read_json(saved / "config.json")
    if _obstacle(base, details["task"], stated):
        return
    stored = {t.name: t.read for file in saved.glob("*.safetensors") for t in tensors_in(file)}
    if base.path and not base.revision:
        write_text(path.parent / adapters.BASE, str(base.path.resolve()))
    with atomically(path) as draft:
        # Beside a config.json, Transformers would look here for the base too.
        of_the_whole = {"config.json", *(file.name for file in saved.glob("model*.safetensors*"))}
        shutil.copytree(saved, draft, ignore=lambda at, _: of_the_whole if at == str(saved) else ())
        _write_updates(draft, base, stated, details, stored, _updates_in(module, base), alpha)


def _updates_in(module: nnx.Module, base: ModelSpec) -> dict[str, LowRank]:
    prefix = stored_prefix(base.config, module)
    return {
        prefix + name: leaf
        for name, leaf in split_parameters(module)[1].items()
        if isinstance(leaf, LowRank) and not name.startswith("head.")
    }


def _obstacle(base: ModelSpec, task: str, stated: Mapping[str, Any]) -> str | None:
    """Say why PEFT could not run an adapter over this base, whose merged config is `stated`."""
    if base.weights is None:
        return f"{base.name} has no stored weights"
    if base.config.values["model_type"] not in PUBLISHED or base.network.replacements:
        return f"Transformers does not open {base.name}"
    if base.weights.adapter:
        return f"{base.name} is an adapter itself"
    if task == "mlm":
        return "the head for masks is tied to the embeddings"
    if base.config.has_pooling_layer != (POOLING_LAYER in stated):
        return f"it pools otherwise than {base.name}"
    return None


def _misfit(spec: ModelSpec, base: ModelSpec, task: str, updates: dict[str, LowRank]) -> str | None:
    """Say why these leaves are not an adapter of the base."""
    assert base.weights
    if not updates:
        return "the module has no LowRank leaves"
    if spec.module_class or spec.config.family != base.config.family:
        return f"the module is not of the architecture of {base.name}"
    if len({update.a.shape[-1] for update in updates.values()}) > 1:
        return "its ranks differ"
    foreign = [
        name
        for name, update in updates.items()
        if ".blocks." not in name or not base.weights.fits(name, update.shape, task)
    ]
    if foreign:
        return f"{listing(foreign, 3)} is not a matrix in the blocks of {base.name}"
    if spec.network.layers != base.network.layers:
        return f"{base.name} has another number of layers"
    return None


def _write_updates(
    folder: Path,
    base: ModelSpec,
    stated: dict[str, Any],
    details: dict[str, Any],
    stored: Readers,
    updates: dict[str, LowRank],
    alpha: float | None,
) -> None:
    """Write PEFT's two files, and note the merged model's config and its base in nlm.json."""
    assert base.path and base.weights
    config = base.config
    task = details.get("task", "")
    prefix = config.architecture.prefix
    of_head = [theirs for ours, theirs in config.modules(task).items() if ours.startswith("head.")]
    heads = tuple(f"{module.format(base=prefix)}." for module in of_head)
    tensors = {n: read().astype(np.float32) for n, read in stored.items() if n.startswith(heads)}

    sources = sources_of(config, task, {name: update.shape for name, update in updates.items()})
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
        "modules_to_save": sorted({h.removeprefix(prefix).partition(".")[0] for h in heads})
        or None,
        "fan_in_fan_out": not config.architecture.kernels_transposed,
        "inference_mode": True,
    }
    digest = base.weights.fingerprint()
    if not base.revision:
        with suppress(OSError):  # The note only serves an adapter that is in no run folder.
            private_cache("bases")
            write_text(adapters.note_of_base(digest), str(base.path.resolve()))
    write_json(folder / DETAILS, details | {"config": stated, "base": digest})
    write_json(folder / adapters.CONFIG, values)
    named = {adapters.WRAPPERS + n: np.ascontiguousarray(t) for n, t in tensors.items()}
    write_tensors(folder / adapters.WEIGHTS, named)


def _factors(sources: Sources, updates: dict[str, LowRank]) -> tuple[np.ndarray, np.ndarray]:
    """Return one update for the matrices that share a tensor. Its rank is the sum of theirs."""
    each = {part.share: (updates[name], part.at) for name, part in sources}
    (_, first), *_ = sources
    untouched = np.zeros((0, first.shape[-1]), np.float32)
    a = np.hstack([np.asarray(update.a)[index] for update, index in each.values()])
    bs = [
        np.asarray(each[n][0].b)[each[n][1]] if n in each else untouched
        for n in range(first.shares)
    ]
    return a, scipy.linalg.block_diag(*bs)
