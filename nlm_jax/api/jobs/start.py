"""The model that a run starts from: a folder, or a preset with a tokenizer trained for it."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from nlm_jax import console
from nlm_jax.config.architecture import Family, TransformerConfig
from nlm_jax.config.presets import BY_FAMILY, PRESETS
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import given
from nlm_jax.data.reading import TASK_NAMES
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.hub.fetch import find_config, find_tokenizer
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.tokenizers import Tokenizer, train_tokenizer
from nlm_jax.tokenizers.tokenizer import Framing
from nlm_jax.tokenizers.training import KINDS

FAMILIES: dict[str, Family] = dict.fromkeys(TASK_NAMES, "encoder")
FAMILIES |= {"lm": "decoder", "translate": "encoder-decoder"}
DEFAULT_MODELS = {  # by task, or else by family
    "mlm": "bert-tiny",
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "decoder": "llama-tiny",
    "encoder-decoder": "transformer-tiny",
}
DEFAULT_TOKENIZERS = {
    "encoder": "wordpiece",
    "decoder": "byte-bpe",
    "encoder-decoder": "sentencepiece-bpe",
}
NOT_SHAPE = ("name", "dropout", "attention_dropout")
MOST_POSITIONS = 1024  # of a preset, unless data.max_length asks for more


def open_start(
    config: RunConfig,
    family: Family,
    texts: Iterable[str],
    framing: Framing,
    kept_tokenizer: Path,
    most_tokens: int | None = None,
) -> Blueprint:
    """`texts` are read only to train a tokenizer, by default of `most_tokens` or fewer."""
    name, transformer = chosen_model(config, family)
    if transformer is None:
        folder = ModelFolder(name, config.code.attention)
        _check_family(config, name, family, folder.config.family)
        return folder
    if kept_tokenizer.exists():
        tokenizer = Tokenizer.load(kept_tokenizer)
    else:
        size = min(transformer.vocab_size, most_tokens or transformer.vocab_size)
        tokenizer = _tokenizer(config, family, texts, size).framed(framing)
        tokenizer = tokenizer.with_mask() if config.task == "mlm" else tokenizer
    start = _blueprint(name, transformer, family, tokenizer)
    start.config.use_attention(config.code.attention)
    return start


def open_outline(config: RunConfig) -> Blueprint:
    """The same with no tokenizer or weights, which is enough to plan with."""
    family = FAMILIES[config.task]
    name, transformer = chosen_model(config, family)
    if transformer is None:
        stated = find_config(name)
        _check_family(config, name, family, stated.family)
    else:
        size = config.tokenizer.vocab_size or transformer.vocab_size
        stated = FolderConfig.describing(dataclasses.replace(transformer, vocab_size=size), family)
    outline = Blueprint(name, stated, cast(Tokenizer, None))
    outline.is_trained = transformer is None
    return outline


def chosen_model(config: RunConfig, family: Family) -> tuple[str, TransformerConfig | None]:
    """The model's name and, for a preset, its shape."""
    name = config.model.name or DEFAULT_MODELS.get(config.task) or DEFAULT_MODELS[family]
    shape = {key: v for key, v in given(vars(config.model)).items() if key not in NOT_SHAPE}
    if name in PRESETS:
        if config.train.lora_rank:
            raise NlmError(
                f"{name} has random weights, which LoRA would keep.\nGive a trained --model."
            )
        _check_family(config, name, family, next(f for f in BY_FAMILY if name in BY_FAMILY[f]))
        return name, _reshaped(PRESETS[name], shape, config)
    fixed = [f"model.{key}" for key in shape]
    fixed += [f"tokenizer.{key}" for key in given(vars(config.tokenizer))]
    if fixed:
        raise NlmError(
            f"{name} is not a preset, so {listing(fixed)} cannot change.\n"
            f"Leave that out, or start from one of {listing(BY_FAMILY[family])}."
        )
    return name, None


def _check_family(config: RunConfig, name: str, wanted: str, found: str) -> None:
    if found != wanted:
        task = config.code.names()["task"] or config.task
        raise NlmError(
            f"{name} is of the {found} family, but {task} trains the {wanted} family.\n"
            f"Give such a model, or one of the presets {listing(BY_FAMILY[wanted])}."
        )


def _reshaped(preset: TransformerConfig, shape: dict, config: RunConfig) -> TransformerConfig:
    in_proportion = preset.feed_forward_width * (config.model.width or preset.width) // preset.width
    changes = {
        "feed_forward_width": in_proportion,
        "max_positions": config.data.max_length or min(preset.max_positions, MOST_POSITIONS),
        "dropout": config.model.dropout,
        "attention_dropout": config.model.attention_dropout,
    }
    try:
        return dataclasses.replace(preset, **given(changes) | shape)
    except NlmError as error:
        raise NlmError(f"{error}\nChange the model keys so that they fit.") from None


def _tokenizer(config: RunConfig, family: Family, texts: Iterable[str], size: int) -> Tokenizer:
    name, asked = config.tokenizer.name or DEFAULT_TOKENIZERS[family], config.tokenizer.vocab_size
    if name in KINDS and Path(name, "tokenizer.json").exists():
        raise NlmError(
            f"{name} is both a kind of tokenizer and a folder here.\n"
            f"Write ./{name} for the folder, or rename it to train a new one."
        )
    if name in KINDS or not ("/" in name or Path(name).is_dir()):
        # A preset's size suits subwords. An alphabet is taken whole, however large.
        size = asked or (2**16 if name == "character" else size)
        with console.stderr.status("Training the tokenizer"):
            return train_tokenizer(name, texts, size)
    if asked:
        raise NlmError(f"{name} has its vocabulary already.\nLeave out tokenizer.vocab_size.")
    return Tokenizer.load(find_tokenizer(name))


def _blueprint(
    name: str, transformer: TransformerConfig, family: Family, tokenizer: Tokenizer
) -> Blueprint:
    start_id = (tokenizer.start_id or 0) if family == "encoder-decoder" else 0
    sized = dataclasses.replace(transformer, vocab_size=tokenizer.vocab_size, start_id=start_id)
    config = FolderConfig.describing(sized, family)
    config.values |= {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    return Blueprint(name, config, tokenizer)
