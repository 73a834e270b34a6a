"""A module written as a model folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.files import FORMAT_VERSION, atomically, write_json
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.building import is_random_key, stored_prefix
from nlm_jax.hub.export import write_weights
from nlm_jax.hub.generation import GENERATION
from nlm_jax.hub.model_config import DETAILS, FolderConfig
from nlm_jax.hub.sentence_settings import (
    SentenceSettings,
    copy_sentence_settings,
    write_sentence_settings,
)
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.stored_forms import with_pooling_layer, with_sines_first
from nlm_jax.hub.word_vectors import VECTORS, write_vectors
from nlm_jax.models import SequenceClassifier
from nlm_jax.parameters import Parameters, split_parameters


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
    details = details_for(spec, details)
    task = details.get("task", "")
    config, parameters = stored_form(saved_config(spec, spec, task, labels, multi_label), module)
    with atomically(path) as draft:
        draft.mkdir()
        write_json(draft / "config.json", {**config.values, "dtype": dtype})
        write_weights(draft, config, task, parameters, dtype)
        if isinstance(spec.network, Word2VecConfig) and task not in HEADS:
            write_vectors(draft / VECTORS, *spec.word_vectors(parameters["encoder.words"]))
        write_small_files(draft, spec, details, sentence_settings)


def details_for(spec: ModelSpec, details: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the contents of nlm.json. A folder's own details are replaced, and not added to."""
    kept = spec.details if details is None or spec.path is None else {}
    return {"format_version": FORMAT_VERSION, **kept, **(details or {})}


def saved_config(
    body: ModelSpec,
    spec: ModelSpec,
    task: str,
    labels: tuple[str, ...] | None,
    multi_label: bool | None,
) -> FolderConfig:
    """Describe `body` as trained for a task, by default with the labels that `spec` has for it."""
    is_same_task = task == spec.config.task
    if labels is None:
        labels = spec.config.labels if is_same_task else ()
    if multi_label is None:
        multi_label = is_same_task and spec.config.multi_label
    return body.config.as_saved(task, labels, multi_label)


def stored_form(config: FolderConfig, module: nnx.Module) -> tuple[FolderConfig, Parameters]:
    """Return a module's config and arrays in the form that a folder holds them in."""
    prefix = stored_prefix(config, module)
    parameters = {
        prefix + name: jax.random.key_data(array) if is_random_key(array) else array
        for name, array in split_parameters(module)[1].items()
    }
    if config.is_stored_in_halves:
        return config, with_sines_first(parameters, config.network.width)
    is_classifier = isinstance(module, SequenceClassifier) and not config.module_class
    if is_classifier and module.head.config.pooling == "mean_block":  # type: ignore[attr-defined]
        return with_pooling_layer(config, parameters)
    return config, parameters


def write_small_files(
    folder: Path,
    spec: ModelSpec,
    details: dict[str, Any],
    sentence_settings: SentenceSettings | None,
) -> None:
    """Write all that a model's folder has but its config and its weights."""
    write_json(folder / DETAILS, details)
    if spec.generation:
        write_json(folder / GENERATION, dict(spec.generation))
    # A generator's prompts are never cut, so Transformers is not told to cut them.
    cuts = spec.config.family == "encoder"
    spec.tokenizer.save(folder, details.get("max_length") if cuts else None)
    if source := spec.scratch.path if spec.scratch else spec.path:
        copy_sentence_settings(source, folder, spec.sentence_settings)
    if sentence_settings:
        write_sentence_settings(folder, sentence_settings, spec.network.width)
