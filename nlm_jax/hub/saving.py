"""A module written as a model folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.files import FORMAT_VERSION, atomically, write_json
from nlm_jax.hub import pooling_layer
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.building import stored_prefix
from nlm_jax.hub.export import write_weights
from nlm_jax.hub.fetch import DETAILS
from nlm_jax.hub.generation import GENERATION
from nlm_jax.hub.sentence_settings import (
    SentenceSettings,
    copy_sentence_settings,
    write_sentence_settings,
)
from nlm_jax.hub.sines_first import with_sines_first
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.word_vectors import VECTORS, write_vectors
from nlm_jax.models import SequenceClassifier
from nlm_jax.parameters import split_parameters


def save(
    spec: ModelSpec,
    module: nnx.Module,
    path: Path,
    details: Mapping[str, Any],
    labels: tuple[str, ...] = (),
    multi_label: bool = False,
    sentence_settings: SentenceSettings | None = None,
    dtype: str = "float32",
) -> None:
    """Write a folder of the spec's architecture, with `details` in a file of ours."""
    task, prefix = details.get("task", ""), stored_prefix(module)
    parameters = {prefix + name: array for name, array in split_parameters(module)[1].items()}
    pooling = module.head.config.pooling if isinstance(module, SequenceClassifier) else "first"
    stated = spec.config.as_saved(task, labels, multi_label, pooling)
    if spec.config.is_stored_in_halves:
        parameters = with_sines_first(parameters)
    if pooling_layer.KEY in stated:
        parameters = pooling_layer.with_pooling_layer(parameters)
    with atomically(path) as draft:
        draft.mkdir()
        write_json(draft / "config.json", stated | {"dtype": dtype})
        write_json(draft / DETAILS, {"format_version": FORMAT_VERSION, **details})
        if spec.generation:
            write_json(draft / GENERATION, dict(spec.generation))
        write_weights(draft, spec.config, task, parameters, dtype)
        if isinstance(spec.network, Word2VecConfig) and task not in HEADS:
            write_vectors(draft / VECTORS, *spec.word_vectors(parameters["encoder.words"]))
        # A generator's prompts are never cut, so Transformers is not told to cut them.
        cuts = spec.config.family == "encoder"
        spec.tokenizer.save(draft, details.get("max_length") if cuts else None)
        if source := spec.scratch.path if spec.scratch else spec.path:
            copy_sentence_settings(source, draft, spec.sentence_settings)
        if sentence_settings:
            write_sentence_settings(draft, sentence_settings, spec.network.width)
