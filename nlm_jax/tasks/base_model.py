"""The model that a run starts from: a folder, or a preset with a tokenizer trained for it."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from flax import nnx

from nlm_jax import console, hub
from nlm_jax.config.architecture import Family, NetworkConfig, TransformerConfig, Word2VecConfig
from nlm_jax.config.presets import ALL_PRESETS, BY_FAMILY
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import as_settings, given
from nlm_jax.config.stored import ResumeState
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.opening import find_config, find_tokenizer
from nlm_jax.parameters import checksum, split_parameters
from nlm_jax.tasks.batches import history_of
from nlm_jax.tasks.task import Task
from nlm_jax.tokenizers import Tokenizer, train_tokenizer
from nlm_jax.tokenizers.tokenizer import Framing
from nlm_jax.tokenizers.training import KINDS, common_words, tokenizer_of

DEFAULT_TOKENIZERS = {
    "encoder": "wordpiece",
    "decoder": "byte-bpe",
    "encoder-decoder": "sentencepiece-bpe",
}
WORDS_ONLY = ["tokenizer.min_count", "tokenizer.lowercase"]
NOT_SHAPE = ("name", "dropout", "attention_dropout", "balancing_weight", "z_loss")
MIN_COUNT = 5  # of a word that gets a vector
POSITIONS = re.compile(r"(^|[._])(pos|positions?|positional|wpe)($|[._])")  # in a table's name
USUAL_POSITIONS = 256  # of a user's module that has no such table
MOST_POSITIONS = 1024  # of a preset, unless data.max_length asks for more


def base_model(
    task: Task,
    config: RunConfig,
    texts: Iterable[str],
    framing: Framing,
    resume: ResumeState,
    most_tokens: int | None = None,
    untrained: Callable[[], Tokenizer] | None = None,
) -> ModelSpec:
    """Open the model that a run starts from, or describe a preset and train its tokenizer.

    `texts` are read only to train a tokenizer, by default of `most_tokens` or fewer. Where the data
    has no texts for that, `untrained` gives one.
    """
    if config.code.module is not None:
        return _of_a_module(task, config)
    name, network = chosen_model(task, config)
    if network is None and config.code.tokenizer:
        raise NlmError(f"{name} has a tokenizer of its own.\nLeave out the tokenizer.")
    if network is None:
        return _open_folder(task, config, name, resume.stored)
    if config.code.tokenizer:
        tokenizer = config.code.tokenizer
    elif resume.tokenizer:
        tokenizer = Tokenizer.load(resume.tokenizer)
    elif untrained and not _is_stored(config.tokenizer.name or ""):
        tokenizer = untrained()
    elif isinstance(network, Word2VecConfig):
        asked = config.tokenizer
        most, lowercase = asked.vocab_size or network.vocab_size, asked.lowercase is not False
        with console.spinner("Counting the words"):
            words = common_words(texts, most, asked.min_count or MIN_COUNT, lowercase)
        tokenizer = tokenizer_of(words)
    else:
        size = min(network.vocab_size, most_tokens or network.vocab_size)
        tokenizer = _tokenizer(config, task.family, texts, size).framed(framing)
        tokenizer = tokenizer.with_mask() if task.name == "mlm" else tokenizer
        tokenizer = tokenizer.with_sentinels() if task.name == "denoise" else tokenizer
    # A user's layer has dimensions that we cannot tell apart.
    may_reorder = resume.reorders_dimensions and not config.code.replacements
    without = resume.unwritable_architectures
    if config.train.next_sentence:  # ModernBERT has no head for that.
        without = (*without, "modernbert")
    # With the user's tokenizer the config's start token stays, which a module built from it has.
    if task.family == "encoder-decoder" and not config.code.tokenizer:
        network = dataclasses.replace(network, start_id=tokenizer.start_id or 0)
    start = _preset(name, network, task.family, tokenizer, may_reorder, without)
    start = dataclasses.replace(start, config=start.config.with_classes(config.code.replacements))
    return _with_digest(start, tokenizer.behaviour()) if config.code.tokenizer else start


def _of_a_module(task: Task, config: RunConfig) -> ModelSpec:
    """Describe a user's module. A resumed run must be given the same shapes and tokenizer."""
    code, module = config.code, config.code.module
    if code.tokenizer is None:
        raise NlmError("A module needs its tokenizer.\nGive train a tokenizer too.")
    shape = [f"model.{key}" for key in given(vars(config.model)) if key not in NOT_SHAPE]
    shape += [f"tokenizer.{key}" for key in given(vars(config.tokenizer))]
    if fixed := [*shape, *code.replacements]:
        raise NlmError(f"A module is trained as it is built.\nLeave out {listing(fixed)}.")
    labels = getattr(task, "labels", ())
    spec = module_spec(module, code.tokenizer, task, config.data.max_length, labels)
    arrays = sorted(split_parameters(module)[1].items())
    parts = [(name, array.shape) for name, array in arrays], code.tokenizer.behaviour()
    # Training moves the scales of the norms, which start at 1.
    scales = (array for name, array in arrays if name.endswith("scale"))
    is_trained = any(bool((scale != scale.ravel()[0]).any()) for scale in scales)
    train = config.train
    if train.lora_rank or train.freeze or train.freeze_embeddings:  # No checkpoint has those.
        parts += (checksum(dict(arrays)),)  # type: ignore[assignment]
    return _with_digest(dataclasses.replace(spec, is_trained=is_trained), parts)


def _with_digest(spec: ModelSpec, parts: object) -> ModelSpec:
    digest = hashlib.sha256(json.dumps([spec.name, parts], sort_keys=True).encode()).hexdigest()
    return dataclasses.replace(spec, fixed_fingerprint=digest)


def module_spec(
    module: nnx.Module,
    tokenizer: Tokenizer,
    task: Task,
    max_length: int | None,
    labels: Sequence[str] = (),
) -> ModelSpec:
    """Describe any module. One of the user's own class reads as many tokens as it has positions."""
    arrays = split_parameters(module)[1]
    tables = [a.shape[-2] for n, a in arrays.items() if a.ndim > 1 and POSITIONS.search(n)]
    positions = max_length or min(tables, default=USUAL_POSITIONS)
    return hub.spec_of(module, tokenizer, task.name, labels, max_positions=positions)


def _open_folder(
    task: Task, config: RunConfig, name: str, stored: dict[str, Any] | None
) -> ModelSpec:
    """Open the model. A run that resumes gets the one it began with, whatever the hub has."""
    opened = partial(
        hub.open_model, name, config.code.replacements, under_a_head=task.name in HEADS
    )
    if stored is None:
        folder = opened()
        history = history_of(folder, config.task)
    else:
        revision = stored.get("revision") if stored["model"]["name"] == name else None
        folder = opened(revision, stored["format_version"])
        history = stored.get("history", [])
    _check_folder(task, config, name, folder.config)
    return dataclasses.replace(folder, history=history)


def _check_folder(task: Task, config: RunConfig, name: str, stated: FolderConfig) -> None:
    _check_kind(task, config, name, stated.family, stated.network)
    heads = stated.architecture.heads
    if stated.family == "encoder" and not heads:
        raise NlmError(f"{name} only gives vectors, and takes no head.\nChoose another model.")
    if heads and stated.architecture.classifier and task.name not in heads:
        raise NlmError(
            f"{name} takes a head for {listing(heads)}, but not for {task.name}.\n"
            "Choose an encoder, such as BERT."
        )


def open_without_weights(task: Task, config: RunConfig) -> ModelSpec:
    """Describe the base model with no tokenizer or weights, which is enough to plan with."""
    name, network = chosen_model(task, config)
    if network is None:
        stated = find_config(name, under_a_head=task.name in HEADS)
        _check_folder(task, config, name, stated)
    else:
        size = config.tokenizer.vocab_size or network.vocab_size
        stated = FolderConfig.describing(dataclasses.replace(network, vocab_size=size), task.family)
    return ModelSpec(name, stated, cast(Tokenizer, None), is_trained=network is None)


def chosen_model(task: Task, config: RunConfig) -> tuple[str, NetworkConfig | None]:
    """Return the model's name and, for a preset, its shape."""
    name, family = config.model.name or task.default_model, task.family
    shape = {key: v for key, v in given(vars(config.model)).items() if key not in NOT_SHAPE}
    if custom := config.code.network:  # Its name has a digest, by which resuming notices a change.
        changed = [
            (f.name, v)
            for f in dataclasses.fields(custom)
            if (v := getattr(custom, f.name)) != f.default
        ]
        name = f"{type(custom).__name__}-{hashlib.sha256(repr(changed).encode()).hexdigest()[:8]}"
    if custom or name in ALL_PRESETS:
        if config.train.lora_rank:
            raise NlmError(
                f"{name} has random weights, which LoRA would keep.\nGive a trained --model."
            )
        preset = custom or ALL_PRESETS[name]
        if isinstance(custom, TransformerConfig):  # which can be of any family
            preset = dataclasses.replace(custom, causal=family == "decoder")
        elif custom:
            family = next(f for f in BY_FAMILY if type(custom) in map(type, BY_FAMILY[f].values()))
        else:
            family = next(f for f in BY_FAMILY if name in BY_FAMILY[f])
        _check_kind(task, config, name, family, preset)
        return name, _reshaped(preset, shape, config)
    fixed = [f"model.{key}" for key in shape]
    fixed += [f"tokenizer.{key}" for key in given(vars(config.tokenizer))]
    if fixed:
        raise NlmError(
            f"{name} is not a preset, so {listing(fixed)} cannot change.\n"
            f"Leave that out, or start from one of {listing(_presets_for(task))}."
        )
    return name, None


def _presets_for(task: Task) -> list[str]:
    presets = BY_FAMILY[task.family]
    return [name for name in presets if isinstance(presets[name], task.network)]


def _check_kind(
    task: Task, config: RunConfig, name: str, family: str, network: NetworkConfig
) -> None:
    """Refuse a model that does not suit the task, or lacks what the settings are about."""
    wanted, trainer = task.family, config.code.names()["task"] or task.name
    remedy = f"Give such a model, or one of the presets {listing(_presets_for(task))}."
    if family != wanted:
        raise NlmError(
            f"{name} is of the {family} family, but {trainer} trains the {wanted} family.\n{remedy}"
        )
    if not isinstance(network, task.network):
        raise NlmError(f"{name} is not the kind of encoder that {trainer} trains.\n{remedy}")
    is_words, asked = isinstance(network, Word2VecConfig), as_settings(config)
    foreign = [f"model.{key}" for key in vars(config.model) if not hasattr(network, key)]
    foreign += ["tokenizer.name", "model.layers"] if is_words else WORDS_ONLY
    foreign += (
        [] if isinstance(network, TransformerConfig) else ["train.lora_rank", "train.rematerialize"]
    )
    if (config.model.attention or getattr(network, "attention", None)) == "none":
        foreign.append("model.score")
    if stated := [key for key in foreign if asked.get(key) is not None and key != "model.name"]:
        raise NlmError(f"{name} has no use for {listing(stated)}.\nLeave that out.")


def _reshaped(preset: NetworkConfig, shape: dict, config: RunConfig) -> NetworkConfig:
    if isinstance(preset, TransformerConfig):
        wide = preset.feed_forward_width * (config.model.width or preset.width) // preset.width
        shape = {"feed_forward_width": wide} | shape
    positions = config.data.max_length or min(preset.max_positions, MOST_POSITIONS)
    changes = {
        "max_positions": None if config.code.network else positions,
        "dropout": config.model.dropout,
        "attention_dropout": config.model.attention_dropout,
    }
    try:
        return dataclasses.replace(preset, **given(changes) | shape)
    except NlmError as error:
        raise NlmError(f"{error}\nChange the model settings so that they fit.") from None


def _tokenizer(config: RunConfig, family: Family, texts: Iterable[str], size: int) -> Tokenizer:
    name, asked = config.tokenizer.name or DEFAULT_TOKENIZERS[family], config.tokenizer.vocab_size
    if name in KINDS and Path(name, "tokenizer.json").exists():
        raise NlmError(
            f"{name} is both a kind of tokenizer and a folder here.\n"
            f"Write ./{name} for the folder, or rename it to train a new one."
        )
    if not _is_stored(name):
        # A preset's size suits subwords. An alphabet is taken whole, however large.
        size = asked or (2**16 if name == "character" else size)
        with console.spinner("Training the tokenizer"):
            return train_tokenizer(name, texts, size)
    if asked:
        raise NlmError(f"{name} has its vocabulary already.\nLeave out tokenizer.vocab_size.")
    return Tokenizer.load(find_tokenizer(name))


def _is_stored(name: str) -> bool:
    """Say whether a name is of a tokenizer that exists, and not of a kind to train."""
    return bool(name) and name not in KINDS and ("/" in name or Path(name).is_dir())


def _preset(
    name: str,
    network: NetworkConfig,
    family: Family,
    tokenizer: Tokenizer,
    may_reorder: bool,
    without: Sequence[str],
) -> ModelSpec:
    start_id = network.start_id if family == "encoder-decoder" else 0
    sized = dataclasses.replace(network, vocab_size=tokenizer.vocab_size, start_id=start_id)
    config = FolderConfig.describing(sized, family, may_reorder, without)
    config = config.with_values(bos_token_id=tokenizer.start_id, eos_token_id=tokenizer.end_id)
    if "pad_token_id" in config.values:  # Transformers needs one to train a Marian model on.
        config = config.with_values(pad_token_id=tokenizer.padding_id)
    return ModelSpec(name, config, tokenizer)
