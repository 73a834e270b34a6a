"""A LoRA run's adapter, written in PEFT's format."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg

from nlm_jax.files import atomically, private_cache, read_json, write_json, write_text
from nlm_jax.hub import adapters, pooling_layer
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.export import Sources, sources_of
from nlm_jax.hub.fetch import DETAILS
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.tensors import tensors_in, write_tensors
from nlm_jax.parameters import LowRank


def write_adapter(
    path: Path, saved: Path, base: ModelSpec, updates: dict[str, LowRank], alpha: float | None
) -> None:
    """`saved` is the merged model's folder, which has the trained head and the other files."""
    assert base.path and base.weights
    config, details = base.config, read_json(saved / DETAILS)
    task, prefix = details["task"], config.architecture.prefix
    is_plain = config.values["model_type"] in PUBLISHED and not config.network.replacements
    # PEFT cannot hold the head for masks apart from the embeddings, to which it is tied.
    if not is_plain or base.weights.adapter or task == "mlm":
        return
    # PEFT would run a base's pooling layer, even where this model has left it out.
    if config.has_pooling_layer and pooling_layer.KEY not in read_json(saved / "config.json"):
        return
    stored = {t.name: t for file in saved.glob("*.safetensors") for t in tensors_in(file)}
    of_head = [theirs for ours, theirs in config.modules(task).items() if ours.startswith("head.")]
    heads = tuple(f"{module.format(base=prefix)}." for module in of_head)
    tensors = {n: t.read().astype(np.float32) for n, t in stored.items() if n.startswith(heads)}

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
    if not base.revision:
        write_text(path.parent / adapters.BASE, place := str(base.path.resolve()))
        with suppress(OSError):  # The note only serves an adapter that has left its run folder.
            private_cache("bases")
            write_text(adapters.note_of_base(base.weights.fingerprint()), place)
    with atomically(path) as draft:
        # Beside a config.json, Transformers would look here for the base too.
        of_the_whole = {"config.json", *(file.name for file in saved.glob("model*.safetensors*"))}
        shutil.copytree(saved, draft, ignore=lambda at, _: of_the_whole if at == str(saved) else ())
        details |= {"config": read_json(saved / "config.json"), "base": base.weights.fingerprint()}
        write_json(draft / DETAILS, details)
        write_json(draft / adapters.CONFIG, values)
        named = {adapters.WRAPPERS + n: np.ascontiguousarray(t) for n, t in tensors.items()}
        write_tensors(draft / adapters.WEIGHTS, named)


def _factors(sources: Sources, updates: dict[str, LowRank]) -> tuple[np.ndarray, np.ndarray]:
    """Matrices that share a tensor share one update, whose rank is the sum of theirs."""
    each = {part.share: (updates[name], part.at) for name, part in sources}
    (_, first), *_ = sources
    untouched = np.zeros((0, first.shape[-1]), np.float32)
    a = np.hstack([np.asarray(update.a)[index] for update, index in each.values()])
    bs = [
        np.asarray(each[n][0].b)[each[n][1]] if n in each else untouched
        for n in range(first.shares)
    ]
    return a, scipy.linalg.block_diag(*bs)
