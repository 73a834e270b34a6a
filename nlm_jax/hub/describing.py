"""The spec of a module that is already built, by which it can be saved."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flax import nnx

from nlm_jax import models
from nlm_jax.config.architecture import Family, HeadConfig, NetworkConfig, TransformerConfig
from nlm_jax.errors import NlmError, listing, suggestion
from nlm_jax.files import FORMAT_VERSION
from nlm_jax.hub.architectures import ARCHITECTURES, PUBLISHED
from nlm_jax.hub.architectures.heads import FAMILY_HEADS, HEADS
from nlm_jax.hub.architectures.native import MODULE_CLASS, NOT_STORED, head_values
from nlm_jax.hub.architectures.table import THEIR_ACTIVATIONS
from nlm_jax.hub.model_config import FolderConfig, spelled_out, stated_as
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.models import MaskedLanguageModel, SequenceClassifier, TokenClassifier
from nlm_jax.models.transformer import DecoderBody, EncoderThenDecoder
from nlm_jax.models.word_vectors import BiLM, Word2Vec
from nlm_jax.parameters import split_parameters
from nlm_jax.tokenizers import Tokenizer

TASKS_OF: dict[type, tuple[str, ...]] = {
    models.Decoder: ("lm",),
    models.EncoderDecoder: ("translate", "denoise"),
    models.Seq2Seq: ("translate",),
    SequenceClassifier: ("classify", "regress", "choose"),
    TokenClassifier: ("tag", "answer"),
    MaskedLanguageModel: ("mlm",),
    BiLM: ("bilm",),
    Word2Vec: ("word2vec",),
    models.WordVectors: ("embed", "word2vec"),
    **dict.fromkeys((models.Encoder, DecoderBody, EncoderThenDecoder, models.Elmo), ("embed",)),
}
WRITERS: dict[str, Family] = {task: family for family, task in FAMILY_HEADS.items()}
WRITERS["denoise"] = "encoder-decoder"
OUTPUTS = {"regress": 1, "choose": 1, "answer": 2}  # of the heads that have no classes


def spec_of(
    module: nnx.Module,
    tokenizer: Tokenizer,
    task: str,
    labels: Sequence[str] = (),
    max_positions: int = 1024,
) -> ModelSpec:
    """Describe a module, so that it can be run for a task and saved.

    A module of the library gets the first published architecture that computes the same, or else
    one of ours. Any other, even a subclass, is stored under its own paths, and needs its code to be
    loaded again. Only such a module needs `max_positions`, the most tokens that it is to read.
    """
    name = type(module).__name__
    tasks = dict.fromkeys(each for some in TASKS_OF.values() for each in some)
    if task not in tasks:
        raise NlmError(f"{task} is not a task. {suggestion(task, tasks)}")
    family = WRITERS.get(task, "encoder")
    if _is_as_its_config_says(module):
        if task not in (own := TASKS_OF[type(module)]):
            raise NlmError(f"{name} is for {listing(own)}, and not for {task}.\nGive that task.")
        head = _head_of(module)
        names = _checked_labels(task, labels, head.outputs if head else None)
        config = _config_for(module, tokenizer, family, task)
    else:
        if family == "encoder-decoder" and not isinstance(
            module, models.EncoderDecoder | models.Seq2Seq
        ):
            raise NlmError(f"{name} cannot decode a translation.\nSubclass EncoderDecoder.")
        names = _checked_labels(task, labels, None)
        network = NetworkConfig(
            vocab_size=tokenizer.vocab_size,
            layers=0,
            width=0,
            max_positions=max_positions,
            start_id=getattr(network_of(module), "start_id", 0),
        )
        config = FolderConfig.describing(network, family).with_values(**{MODULE_CLASS: name})
    config = config.with_values(bos_token_id=tokenizer.start_id, eos_token_id=tokenizer.end_id)
    details = {"format_version": FORMAT_VERSION, "task": task}
    return ModelSpec(name, config.with_head(task, names), tokenizer, details=details)


def network_of(module: Any) -> NetworkConfig | None:
    """Return the config that a module of the library, or a subclass of one, was built from."""
    if not isinstance(module, tuple(TASKS_OF)):
        return None
    has_body = isinstance(module, SequenceClassifier | TokenClassifier | MaskedLanguageModel)
    return getattr(module.encoder if has_body else module, "config", None)  # type: ignore[attr-defined]


def _head_of(module: nnx.Module) -> HeadConfig | None:
    return module.head.config if isinstance(module, SequenceClassifier | TokenClassifier) else None


def _is_as_its_config_says(module: Any) -> bool:
    """Say whether a module is one of the library's, in which no layer has been exchanged."""
    kind: Any = type(module)
    if kind not in TASKS_OF or (network := network_of(module)) is None:
        return False
    options: dict[str, Any] = {}
    if head := _head_of(module):
        options["head"] = head
    if isinstance(module, MaskedLanguageModel):
        options["next_sentence"] = module.head is not None
    rebuilt = nnx.eval_shape(lambda: kind(network, **options, rngs=nnx.Rngs(0)))

    def outline(whole: nnx.Module) -> tuple[dict[Any, type], dict[str, tuple[int, ...]]]:
        classes = {path: type(layer) for path, layer in nnx.iter_modules(whole)}
        return classes, {name: np.shape(a) for name, a in split_parameters(whole)[1].items()}

    return outline(module) == outline(rebuilt)


def check_ordered(labels: object) -> None:
    if isinstance(labels, Set | Mapping):
        kind = type(labels).__name__
        raise NlmError(f"The labels are a {kind}.\nList them in the logits' order.")


def _checked_labels(task: str, labels: Sequence[str], outputs: int | None) -> tuple[str, ...]:
    """Name a head's outputs. `outputs` is their number, where the module shows it."""
    check_ordered(labels)
    names = tuple(map(str, labels))
    if outputs is not None and outputs != OUTPUTS.get(task, max(outputs, 2)):
        wanted = OUTPUTS.get(task, "two or more")
        raise NlmError(
            f"The head has {outputs} output(s), but {task} needs {wanted}.\nGive another task."
        )
    if not (task in HEADS and HEADS[task].has_labels):
        if names:
            raise NlmError(f"A model for {task} has no classes.\nLeave out labels.")
        return ()
    count = outputs or OUTPUTS.get(task) or max(len(names), 2)
    if not names and (outputs or task in OUTPUTS):
        return tuple(f"LABEL_{index}" for index in range(count))
    if outputs and len(names) != outputs and not isinstance(labels, str):
        raise NlmError(
            f"The head has {outputs} output(s), but there are {len(names)} labels: "
            f"{listing(names)}.\nBuild it with {len(names)} output(s)."
        )
    if isinstance(labels, str) or not len(names) == len({*names}) == count:
        wanted = outputs or OUTPUTS.get(task, "two or more")
        raise NlmError(
            f"The labels are {labels!r}, but this model for {task} needs {wanted}, each once.\n"
            'Give them in the order of the logits, as in labels=["no", "yes"].'
        )
    return names


def _config_for(
    module: nnx.Module, tokenizer: Tokenizer, family: Family, task: str
) -> FolderConfig:
    """Return the first config that describes a module of the library: at worst, our own."""
    built = network_of(module)
    assert built
    network = _with_defaults(built, *NOT_STORED)
    head = _head_of(module)
    tells_next_sentences = isinstance(module, MaskedLanguageModel) and module.head is not None
    complete = partial(_completed, network=network, head=head, tokenizer=tokenizer, task=task)
    for model_type in ARCHITECTURES:
        found = stated_as(model_type, network, family, not built.replacements, complete, bool(head))
        if not (found and _may_describe(found, network, tokenizer)):
            continue
        if "logits.bias" in found.architecture.rows:  # Its weights show whether it has one.
            bias: Any = {"output_bias": getattr(network, "output_bias", False)}
            found = replace(found, network=replace(found.network, **bias))
        if _in_effect(found.network, task) != _in_effect(network, task):
            continue
        if head and not _has_head(found, task, head):
            continue
        if found.can_tell_next_sentences or not tells_next_sentences:
            has_pooling_layer = head is not None and head.pooling == "mean_block"
            found = replace(found, has_pooling_layer=has_pooling_layer)
            return found.with_classes(built.replacements)
    raise AssertionError(f"our own architectures should describe {network}")


def _may_describe(config: FolderConfig, network: NetworkConfig, tokenizer: Tokenizer) -> bool:
    """Rule out the architectures whose folder we could read, but Transformers would not run."""
    model_type = config.values["model_type"]
    if model_type == "qwen2":  # Transformers opens its tokenizer as Qwen's, whatever it is.
        return str(tokenizer._config.get("tokenizer_class")).startswith("Qwen2")
    # Of those that state a number of token types, only DeBERTa may have none.
    needs_types = "token_types" in config.architecture.keys and model_type != "deberta-v2"
    return not (config.is_published and needs_types and not getattr(network, "token_types", 0))


def _completed(
    values: dict, network: NetworkConfig, head: HeadConfig | None, tokenizer: Tokenizer, task: str
) -> dict[str, Any]:
    """Add the padding token and the head to a network's values, in their architecture's keys."""
    model_type = values["model_type"]
    architecture = ARCHITECTURES[model_type]
    padding = tokenizer.padding_id
    if values.get("pad_token_id") is None and padding is not None and padding < network.vocab_size:
        values["pad_token_id"] = padding
    if head is None:
        return values
    if model_type not in PUBLISHED:
        values |= head_values(head)
    elif architecture.family == "decoder":
        values["pad_token_id"] = head.padding_id
    elif model_type == "modernbert":
        values["classifier_pooling"] = "mean" if head.pooling == "mean" else "cls"
    elif model_type == "deberta-v2":
        values["pooler_hidden_act"] = THEIR_ACTIVATIONS[head.activation]
    theirs = architecture.heads.get(task)
    if theirs and theirs.dropout_key:
        values.setdefault(theirs.dropout_key, head.dropout)
    return values


def _has_head(config: FolderConfig, task: str, head: HeadConfig) -> bool:
    """Say whether an architecture's head for a task computes the same as this one."""
    by_block = head.pooling == "mean_block"
    if task not in config.architecture.heads:
        return False
    if by_block and config.is_published and not config.can_pool_by_mean:
        return False
    theirs = config.head(task, head.outputs, by_block=by_block)
    if HEADS[task].reads_tokens:
        if not (head.norm_like or theirs.norm_like):
            return True  # Each is then one plain layer.
        theirs = replace(theirs, pooling=head.pooling)
    return head_values(theirs) == head_values(head)


def _in_effect(network: NetworkConfig, task: str) -> Any:
    """Return what is equal for two networks that differ only in fields with no effect on a task."""
    if not isinstance(network, TransformerConfig):
        return network
    idle = ["dropout", "attention_dropout", "balancing_weight"]
    if task != "mlm":
        idle += ["word_head_activation", "word_head_bias"]
    if task not in WRITERS:
        idle += ["tied_output", "scale_output", "output_bias", "logit_cap"]
    if WRITERS.get(task) != "encoder-decoder" and not network.through_decoder:
        idle.append("start_id")
    if network.positions != "rotary":
        idle += ["rotary_base", "rotary_scaling", "rotary_share"]
    if not network.has_relative_positions:
        idle += ["relative_buckets", "relative_distance"]
    if network.norm == "rms":
        idle.append("norm_bias")
    if not network.biases:
        idle.append("attention_output_bias")
    head_width = network.query_width // network.heads
    stated = replace(network, key_value_heads=network.key_heads, head_width=head_width)
    return spelled_out(_with_defaults(stated, *idle))


def _with_defaults(network: NetworkConfig, *names: str) -> NetworkConfig:
    """Reset those of these fields that a network has."""
    usual: Any = {f.name: f.default for f in dataclasses.fields(network) if f.name in names}
    return replace(network, **usual)
