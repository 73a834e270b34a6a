"""A Transformers config.json, read as our configs and written back for a fine-tuned model."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, get_args, get_origin, get_type_hints

from nlm_jax.config.architecture import (
    OF_LEARNING,
    REPLACEABLE,
    Family,
    HeadConfig,
    NetworkConfig,
    TransformerConfig,
    Word2VecConfig,
)
from nlm_jax.errors import NlmError, listing
from nlm_jax.hub.architectures import ARCHITECTURES, PUBLISHED
from nlm_jax.hub.architectures.heads import ENCODER_HEADS, FAMILY_HEADS, HEADS, HeadKind
from nlm_jax.hub.architectures.native import MODULE_CLASS
from nlm_jax.hub.architectures.table import ACTIVATIONS, THEIR_ACTIVATIONS, Architecture, Values
from nlm_jax.hub.generation import FIELDS as OF_GENERATION

DETAILS = "nlm.json"  # our one file in a Transformers folder
POOLING_LAYER = "nlm_pooling_layer"  # the key that says that the last block only pools
# These keys are read for every architecture.
COMMON = """
    architectures id2label label2id model_type nlm_pooling nlm_pooling_layer num_labels problem_type
    tie_word_embeddings tokenizer_class
"""
# These change nothing that a trained model computes, in the Transformers classes that we load.
NO_EFFECT = """
    add_cross_attention attn_implementation chunk_size_feed_forward classifier_dropout
    cross_attention_hidden_size directionality dtype embd_pdrop finetuning_task
    gradient_checkpointing initializer_factor initializer_range is_decoder is_encoder_decoder
    is_llama_config n_ctx prefix pretraining_tp remove_invalid_values reorder_and_upcast_attn
    return_dict return_dict_in_generate rope_interleaved sep_token_id sinusoidal_pos_embds
    task_specific_params tf_legacy_loss tie_weights_ torch_dtype torchscript transformers.js_config
    transformers_version use_bfloat16 use_cache
"""
NO_EFFECT_PREFIXES = ("_", "output_", "pooler_", "summary_")
# No architecture supports these at any other value.
UNSUPPORTED: dict[str, object] = {"pruned_heads": {}, "tie_encoder_decoder": False}
UNSUPPORTED |= dict.fromkeys(("quantization_config", "per_layer_config", "kv_sharing_modes"))
OF_THE_HEAD = ("id2label", "label2id", "problem_type")
# What described the original model's head or storage, and not the fine-tuned one's.
OUTDATED = {"_name_or_path", "finetuning_task", "torch_dtype", "_num_labels", "num_labels"}
OUTDATED |= {"nlm_pooling", POOLING_LAYER}
KINDS = {"architectures": list, "id2label": dict, "label2id": dict, "pad_token_id": int}
TIED = "tie_word_embeddings"
MULTI_LABEL = "multi_label_classification"
VARIANT = "nlm-variant"  # a model_type that Transformers refuses, rather than misreads
MOST_LABELS = 2**20
# A preset has its own tokenizer, but Transformers would open a qwen2 folder's as Qwen's, and the
# others count positions from a published vocabulary's padding token or have other heads.
NOT_FOR_PRESETS = ("qwen2", "roberta", "xlm-roberta", "camembert", "mpnet", "deberta-v2")
MAY_BE_ZERO = {"start_id", "token_types", "position_offset", "padding_id"}


def spelled_out(config: NetworkConfig) -> Any:
    """Return what is equal for two configs of one model, however their layers are listed."""
    if not isinstance(config, TransformerConfig):
        return config
    activation = config.word_head_activation or config.activation
    config = replace(config, word_head_activation=activation)
    return [config.of_layer(n) for n in range(max(config.layers, config.decoder_layers or 0))]


@dataclass(frozen=True, eq=False)
class FolderConfig:
    """The contents of config.json, and what they mean here."""

    values: Mapping[str, Any]
    architecture: Architecture
    network: NetworkConfig
    task: str | None
    replaced: Mapping[str, str]  # the name of the user's class for each such part
    has_pooling_layer: bool

    @staticmethod
    def read(path: Path, values: Values, under_a_head: bool = False) -> "FolderConfig":
        """Read the values of the config.json at `path`, and check that we can run the model.

        With `under_a_head`, a model that writes is described as the body of its classifier.
        """
        return _Reader(path, dict(values)).read(under_a_head)

    @staticmethod
    def describing(
        config: NetworkConfig, family: Family, may_reorder: bool = True, without: Sequence[str] = ()
    ) -> "FolderConfig":
        """Describe a preset by the first architecture that can say all of it: at worst, our own."""
        for model_type in ARCHITECTURES:
            if model_type not in (*NOT_FOR_PRESETS, *without):
                found = stated_as(model_type, config, family, may_reorder)
                if found and spelled_out(found.network) == spelled_out(config):
                    return found
        raise AssertionError(f"our own architectures should describe {config}")

    def with_values(self, **values: Any) -> Self:
        """Set keys of config.json that are no field of the network."""
        return replace(self, values={**self.values, **values})

    def with_classes(self, replacements: Mapping[str, type]) -> Self:
        """Put the user's classes in the place of these parts of each block."""
        if not replacements:
            return self
        if not isinstance(self.network, TransformerConfig):
            names = listing(kind.__name__ for kind in replacements.values())
            raise NlmError(f"{names} is for a Transformer.\nChoose such a model.")
        fields: Any = {f"{part}_class": kind for part, kind in replacements.items()}
        return replace(self, network=replace(self.network, **fields))

    @property
    def family(self) -> Family:
        """Whether the model reads, writes or does both."""
        return self.architecture.family

    @property
    def is_published(self) -> bool:
        """Whether Transformers has the architecture."""
        return self.values["model_type"] in PUBLISHED

    @property
    def module_class(self) -> str | None:
        """The name of the user's class, for a module that the library cannot build."""
        return self.values.get(MODULE_CLASS) if self.architecture.network is NetworkConfig else None

    @property
    def unknown_keys(self) -> list[str]:
        """The keys of config.json that we neither follow nor know to be harmless."""
        table = self.architecture
        known = {*table.keys.values(), *table.supported, *table.also_read, *UNSUPPORTED}
        known |= {*COMMON.split(), *NO_EFFECT.split(), *OF_GENERATION}
        stated = (key for key, value in self.values.items() if value is not None)
        return [key for key in stated if not (key in known or key.startswith(NO_EFFECT_PREFIXES))]

    @property
    def says_tied(self) -> bool:
        """Whether the output layer is the table of token embeddings."""
        usual = getattr(self.network, "tied_output", True)
        return bool(usual if self.family != "encoder" else self.values.get(TIED, True))

    @property
    def can_pool_by_mean(self) -> bool:
        """Whether mean pooling can be stored as one more block."""
        return self.architecture.can_store_pooling

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a classifier's or a tagger's outputs. Empty for any other model."""
        return _labels_in(self.values)

    @property
    def multi_label(self) -> bool:
        return self.values.get("problem_type") == MULTI_LABEL

    @property
    def can_tell_next_sentences(self) -> bool:
        """Whether the architecture has names for that head, or keeps ours."""
        modules = self.modules("mlm")
        return not modules or "head.output" in modules

    def modules(self, task: str | None) -> dict[str, str]:
        """Return the architecture's table of names, with those of a task's head."""
        head = self.architecture.heads.get(task or "")
        return {**self.architecture.modules, **(head.modules if head else {})}

    def head(
        self, task: str, outputs: int, dropout: float | None = None, by_block: bool | None = None
    ) -> HeadConfig:
        """Return a task's head, with the architecture's dropout and pooling unless given."""
        head = self.architecture.heads[task]
        if by_block is None:
            by_block = self.has_pooling_layer
        stated = self.values.get(head.dropout_key) if head.dropout_key else 0.0
        rate = next(rate for rate in (dropout, stated, self.network.dropout) if rate is not None)
        fields: dict[str, Any] = {"activation": head.activation, "dropout": rate}
        fields["input_dropout"] = rate if head.drops_input else 0.0
        fields |= head.read(self.values, self.network)
        if by_block:  # Means differ so little from text to text that this noise would drown them.
            fields |= {"pooling": "mean_block", "input_dropout": 0.0}
        return HeadConfig(outputs=outputs, **fields)

    def with_head(self, task: str, labels: tuple[str, ...], multi_label: bool = False) -> Self:
        """Describe the same body under a task's head."""
        values = {key: value for key, value in self.values.items() if key not in OF_THE_HEAD}
        bare = "Model" if self.architecture.heads and self.architecture.prefix else ""
        head = HEADS.get(task, HeadKind(bare))
        values["architectures"] = [self.architecture.class_name + head.class_suffix]
        if labels:
            values["id2label"] = {str(index): label for index, label in enumerate(labels)}
            values["label2id"] = {label: index for index, label in enumerate(labels)}
        if head.problem_type:
            values["problem_type"] = MULTI_LABEL if multi_label else head.problem_type
        return replace(self, values=values, task=task)

    def as_saved(self) -> Self:
        """Return the config whose values are written once the model is trained."""
        values = {key: value for key, value in self.values.items() if key not in OUTDATED}
        values |= {"dtype": "float32"} | self._implied_sizes()
        if replacements := self.network.replacements:
            values |= {f"{part}_class": kind.__name__ for part, kind in replacements.items()}
            values |= {"variant_of": values["model_type"], "model_type": VARIANT}
        return replace(self, values=values)

    def _implied_sizes(self) -> dict[str, int]:
        """State the sizes that are null, which of Transformers' classes only Llama's works out."""
        network = self.network
        if self.values["model_type"] == "llama" or not self.is_published:
            return {}
        assert isinstance(network, TransformerConfig)
        sizes = {"key_value_heads": network.key_heads, "embedding_width": network.width}
        sizes |= dict.fromkeys(("head_width", "score_width"), network.query_width // network.heads)
        null = {key for key, value in self.values.items() if value is None}
        keys = self.architecture.keys
        return {keys[name]: size for name, size in sizes.items() if keys.get(name) in null}


def stated_as(
    model_type: str,
    network: NetworkConfig,
    family: Family,
    may_reorder: bool,
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    under_a_head: bool = False,
) -> FolderConfig | None:
    """State as much of a network as one architecture can, and read that back, if it can be read.

    With `may_reorder`, its dimensions may be stored in another order. `complete` adds other keys.
    """
    table = ARCHITECTURES[model_type]
    if type(network) is not table.network:
        return None
    values = {key: getattr(network, field) for field, key in table.keys.items()}
    if key := table.keys.get("activation"):
        values[key] = THEIR_ACTIVATIONS[values[key]]
    try:
        values = complete(values | table.write(network) | {"model_type": model_type})
        found = FolderConfig.read(Path("config.json"), values, under_a_head)
        # Dropout is no part of what a model computes, and Llama has no key for it.
        carried = ("dropout", *OF_LEARNING)
        changes = {name: value for name, value in vars(network).items() if name in carried}
        if model_type == "marian" and may_reorder and has_alternating_sines(network):
            changes["positions"] = "sinusoidal"
        found = replace(found, network=replace(found.network, **changes))
    except NlmError:
        return None
    return found if found.family == family else None


def has_alternating_sines(network: NetworkConfig | None) -> bool:
    """Say whether positions are as in the paper, which Marian stores in another order."""
    return getattr(network, "positions", None) == "sinusoidal"


@dataclass
class _Reader:
    """The checks of one config.json. It rewrites its own copy of the values in today's keys."""

    path: Path
    values: dict[str, Any]

    def read(self, under_a_head: bool) -> FolderConfig:
        values = self.values
        replaced = {}
        if values.get("model_type") == VARIANT:
            values["model_type"] = values.pop("variant_of", None)
            names = {part: values.pop(f"{part}_class", None) for part in REPLACEABLE}
            replaced = {part: str(name) for part, name in names.items() if name}
        for key, kind in KINDS.items():
            if not isinstance(values.get(key) or kind(), kind):
                self._refuse(key, f"of the type {kind.__name__}")
        labels = values.get("num_labels", 2)
        if not (isinstance(labels, int) and 0 < labels <= MOST_LABELS):
            self._refuse("num_labels", f"a whole number from 1 to {MOST_LABELS:,}")
        architecture = self._find_architecture(under_a_head)
        network = self._network_config(architecture)
        task = _task_in(values, architecture)
        has_pooling_layer = values.get("nlm_pooling") == "mean"
        return FolderConfig(values, architecture, network, task, replaced, has_pooling_layer)

    def _find_architecture(self, under_a_head: bool) -> Architecture:
        model_type = self.values.get("model_type")
        if model_type is None and "num_hidden_layers" in self.values:
            model_type = self.values["model_type"] = "bert"  # configs older than the key
        if str(model_type) not in ARCHITECTURES:
            raise NlmError(
                f"{self.path}: the architecture {model_type!r} is not supported.\n"
                f"Choose a model whose model_type is one of {listing(PUBLISHED)}."
            )
        architecture = ARCHITECTURES[str(model_type)]
        architecture = architecture.variant(self.values) or architecture
        has_head = under_a_head or _has_class_of(self.values, HEADS["classify"])
        if architecture.classifier and has_head:
            architecture = architecture.under_a_head()
        for alias in architecture.aliases.keys() & self.values.keys():
            self.values[architecture.aliases[alias]] = self.values.pop(alias)
        for key, supported in {**UNSUPPORTED, **architecture.supported}.items():
            if self.values.get(key) not in (None, {}, supported):
                self._refuse(key, "absent" if supported is None else repr(supported))
        lacking = (head for task, head in HEADS.items() if task not in architecture.heads)
        if any(_has_class_of(self.values, head) for head in lacking):
            self._refuse("architectures", ARCHITECTURES[str(model_type)].class_name)
        return architecture

    def _network_config(self, architecture: Architecture) -> NetworkConfig:
        fields = dict(architecture.defaults)
        kinds = get_type_hints(architecture.network)
        if "attention_dropout" in kinds:  # In Transformers it does not follow the other rate.
            fields["attention_dropout"] = float(fields.get("attention_dropout", 0.1))
        for field, key in architecture.keys.items():
            if self.values.get(key) is not None:
                fields[field] = self._checked(architecture, field, kinds[field])
            elif key in self.values and kinds[field] in (int | None, float | None):
                fields[field] = None
        try:
            return architecture.network(**fields | architecture.read(self.values))
        except (NlmError, KeyError, TypeError, AttributeError, ValueError) as error:
            raise NlmError(
                f"{self.path}: {error}\nRestore the model's own config, or choose another model."
            ) from error

    def _checked(self, architecture: Architecture, field: str, kind: Any) -> Any:
        """Return the stated value of a network's field, if it is of this kind and in range."""
        key = architecture.keys[field]
        has_no_layers = field == "layers" and architecture.network is Word2VecConfig
        value = self.values[key]
        least = 0 if field in MAY_BE_ZERO or has_no_layers else 1
        if field == "activation":
            if str(value) not in ACTIVATIONS:
                self._refuse(key, f"one of {listing(ACTIVATIONS)}")
            return ACTIVATIONS[value]
        if get_origin(kind) is Literal and value not in get_args(kind):
            self._refuse(key, f"one of {listing(get_args(kind))}")
        if kind is bool and not isinstance(value, bool):
            self._refuse(key, "true or false")
        if kind in (int, int | None) and not (isinstance(value, int) and value >= least):
            self._refuse(key, "a whole number above 0" if least else "a whole number")
        is_number = isinstance(value, int | float) and value >= 0
        if field == "balancing_weight" and not is_number:
            self._refuse(key, "a number from 0 up")
        if field.endswith(("dropout", "epsilon")) and not (is_number and value < 1):
            self._refuse(key, "a number from 0 to under 1")
        return value

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        raise NlmError(
            f"{self.path}: {key} is {reprlib.repr(self.values[key])}, which is not supported.\n"
            f"Choose a model where it is {wanted}."
        )


def _has_class_of(values: Values, head: HeadKind) -> bool:
    """Say whether config.json names a Transformers class that has this head."""
    return any(str(name).endswith(head.class_suffix) for name in values.get("architectures") or [])


def _task_in(values: Values, architecture: Architecture) -> str | None:
    """Name the task of the model's head. Only its weights show that it has the head for mlm."""
    tasks = dict(ENCODER_HEADS)
    # These two share a class, so the number of labels and the problem_type tell them apart.
    has_one_output = len(_labels_in(values)) == 1
    if has_one_output or values.get("problem_type") == "regression":
        del tasks["classify"]
    if not has_one_output:
        del tasks["regress"]
    found = (task for task, head in tasks.items() if _has_class_of(values, head))
    return FAMILY_HEADS.get(architecture.family) or next(found, architecture.task)


def _labels_in(values: Values) -> tuple[str, ...]:
    """Name the outputs of a classifier or a tagger."""
    if not any(head.has_labels and _has_class_of(values, head) for head in HEADS.values()):
        return ()
    names = values.get("id2label") or {}
    inverse = {str(index): name for name, index in (values.get("label2id") or {}).items()}
    is_unnamed = all(name == f"LABEL_{index}" for index, name in names.items())
    if is_unnamed and inverse.keys() == set(map(str, range(len(names) or len(inverse)))):
        names = inverse
    count = len(names) or values.get("num_labels", 2)
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
