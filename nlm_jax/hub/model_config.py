"""A Transformers config.json, read as our configs and written back for a fine-tuned model."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from nlm_jax.config.architecture import (
    REPLACEABLE,
    Family,
    HeadConfig,
    NetworkConfig,
    Pooling,
    TransformerConfig,
)
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json
from nlm_jax.hub import pooling_layer
from nlm_jax.hub.architectures import ARCHITECTURES, PUBLISHED, known_keys
from nlm_jax.hub.architectures.heads import ENCODER_HEADS, FAMILY_HEADS, HEADS, HeadKind
from nlm_jax.hub.architectures.table import ACTIVATIONS, THEIR_ACTIVATIONS, Architecture
from nlm_jax.hub.generation import FIELDS as OF_GENERATION

# What described the original model's head or storage, and not the fine-tuned one's.
OUTDATED = {"_name_or_path", "finetuning_task", "torch_dtype", "problem_type"}
OUTDATED |= {"_num_labels", "num_labels", "id2label", "label2id", "nlm_pooling", pooling_layer.KEY}
KINDS = {"architectures": list, "id2label": dict, "label2id": dict, "pad_token_id": int}
TIED = "tie_word_embeddings"
MULTI_LABEL = "multi_label_classification"
VARIANT = "nlm-variant"  # a model_type that Transformers refuses, rather than misreads
MOST_LABELS = 2**20
MAY_BE_ZERO = {"start_id", "token_types", "position_offset", "padding_id"}


def _spelled_out(config: NetworkConfig) -> Any:
    """Return what is equal for two configs of one model, however their layers are listed."""
    if not isinstance(config, TransformerConfig):
        return config
    activation = config.word_head_activation or config.activation
    config = dataclasses.replace(config, word_head_activation=activation)
    return [config.of_layer(n) for n in range(max(config.layers, config.decoder_layers or 0))]


class FolderConfig:
    """The contents of config.json. Making one checks that we can run the model."""

    def __init__(
        self, path: Path, values: dict[str, Any] | None = None, under_a_head: bool = False
    ) -> None:
        """With `under_a_head`, a model that writes is described as the body of its classifier."""
        self.path = path
        self.values = read_json(path) if values is None else values
        self.replaced: dict[str, str] = {}  # the name of the user's class for each such part
        if self.values.get("model_type") == VARIANT:
            self.values["model_type"] = self.values.pop("variant_of", None)
            names = {part: self.values.pop(f"{part}_class", None) for part in REPLACEABLE}
            self.replaced = {part: str(name) for part, name in names.items() if name}
        self._check_kinds()
        self.architecture = self._find_architecture(under_a_head)
        self.family = self.architecture.family
        self.network = self._network_config()
        self.task = self._find_task()
        self.has_pooling_layer = self.values.get("nlm_pooling") == "mean"

    @staticmethod
    def describing(
        config: NetworkConfig, family: Family, may_reorder: bool = True, without: Sequence[str] = ()
    ) -> "FolderConfig":
        """A preset as the first architecture that can say all of it: at worst, our own.

        With `may_reorder`, that can be one which stores its dimensions in another order.
        """
        for model_type, architecture in ARCHITECTURES.items():
            # Transformers would open a qwen2 folder's tokenizer as Qwen's, whatever it is.
            if type(config) is not architecture.network or model_type in ("qwen2", *without):
                continue
            values = {key: getattr(config, field) for field, key in architecture.keys.items()}
            if key := architecture.keys.get("activation"):
                values[key] = THEIR_ACTIVATIONS[values[key]]
            values |= architecture.write(config) | {"model_type": model_type}
            with suppress(NlmError):
                found = FolderConfig(Path("config.json"), values)
                # Dropout is no part of what a model computes, and Llama has no key for it.
                found.network = dataclasses.replace(found.network, dropout=config.dropout)
                can_reorder = model_type == "marian" and may_reorder
                if can_reorder and getattr(config, "positions", None) == "sinusoidal":
                    assert isinstance(found.network, TransformerConfig)
                    found.network = dataclasses.replace(found.network, positions="sinusoidal")
                if (found.family, _spelled_out(found.network)) == (family, _spelled_out(config)):
                    return found
        raise AssertionError(f"our own architectures should describe {config}")

    def use_classes(self, replacements: Mapping[str, type]) -> None:
        if isinstance(self.network, TransformerConfig):
            fields: Any = {f"{part}_class": kind for part, kind in replacements.items()}
            self.network = dataclasses.replace(self.network, **fields)
        elif replacements:
            names = listing(kind.__name__ for kind in replacements.values())
            raise NlmError(f"{names} is for a Transformer.\nChoose such a model.")

    @property
    def unknown_keys(self) -> list[str]:
        table = self.architecture
        known = {*table.keys.values(), *table.supported, *table.also_read, *known_keys.UNSUPPORTED}
        known |= {*known_keys.COMMON.split(), *known_keys.NO_EFFECT.split(), *OF_GENERATION}
        others = (
            key for key, value in self.values.items() if key not in known and value is not None
        )
        return [key for key in others if not key.startswith(known_keys.NO_EFFECT_PREFIXES)]

    @property
    def says_tied(self) -> bool:
        """Whether the output layer is the table of token embeddings."""
        usual = getattr(self.network, "tied_output", True)
        return bool(usual if self.family != "encoder" else self.values.get(TIED, True))

    @property
    def is_stored_in_halves(self) -> bool:
        """Whether saving must reorder its dimensions: see sines_first.py."""
        is_marian = self.values["model_type"] == "marian"
        return is_marian and getattr(self.network, "positions", None) == "sinusoidal"

    @property
    def can_pool_by_mean(self) -> bool:
        return self.architecture.can_store_pooling

    def use_head(self, task: str, labels: tuple[str, ...]) -> None:
        """Describe the same body under a task's head."""
        saved = self.as_saved(task, labels, multi_label=False)
        of_head = ("architectures", "id2label", "label2id", "problem_type")
        self.values = {key: v for key, v in self.values.items() if key not in of_head}
        self.values |= {key: saved[key] for key in of_head if key in saved}
        self.task = task

    def take_last_block_as_pooling(self) -> None:
        self.has_pooling_layer, layers = True, self.network.layers - 1
        self.values[self.architecture.keys["layers"]] = layers
        self.network = dataclasses.replace(self.network, layers=layers)

    def _check_kinds(self) -> None:
        """Of the keys that are no field of a network."""
        for key, kind in KINDS.items():
            if not isinstance(self.values.get(key) or kind(), kind):
                self._refuse(key, f"of the type {kind.__name__}")
        labels = self.values.get("num_labels", 2)
        if not (isinstance(labels, int) and 0 < labels <= MOST_LABELS):
            self._refuse("num_labels", f"a whole number from 1 to {MOST_LABELS:,}")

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
        if architecture.classifier and (under_a_head or self._has_class_of(HEADS["classify"])):
            architecture = architecture.under_a_head()
        for alias in architecture.aliases.keys() & self.values.keys():
            self.values[architecture.aliases[alias]] = self.values.pop(alias)
        for key, supported in {**known_keys.UNSUPPORTED, **architecture.supported}.items():
            if self.values.get(key) not in (None, {}, supported):
                self._refuse(key, "absent" if supported is None else repr(supported))
        if any(
            self._has_class_of(h) for task, h in HEADS.items() if task not in architecture.heads
        ):
            self._refuse("architectures", ARCHITECTURES[str(model_type)].class_name)
        return architecture

    def _network_config(self) -> NetworkConfig:
        fields, kinds = dict(self.architecture.defaults), get_type_hints(self.architecture.network)
        if "attention_dropout" in kinds:  # In Transformers it does not follow the other rate.
            fields["attention_dropout"] = float(fields.get("attention_dropout", 0.1))
        for field, key in self.architecture.keys.items():
            if self.values.get(key) is not None:
                fields[field] = self._checked(field, key, kinds[field])
            elif key in self.values and kinds[field] == int | None:
                fields[field] = None
        if self.architecture.positions_follow_padding_id:
            fields["position_offset"] = offset = (self.values.get("pad_token_id", 1) or 0) + 1
            fields["padding_id"] = offset - 1
            fields["max_positions"] = fields.get("max_positions", 512) - offset
        try:
            return self.architecture.network(**fields | self.architecture.read(self.values))
        except (NlmError, KeyError, TypeError, AttributeError, ValueError) as error:
            raise NlmError(
                f"{self.path}: {error}\nRestore the model's own config, or choose another model."
            ) from error

    def _checked(self, field: str, key: str, kind: Any) -> Any:
        has_no_layers = field == "layers" and self.architecture.network is Word2VecConfig
        value, least = self.values[key], int(field not in MAY_BE_ZERO and not has_no_layers)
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
        if field == "balancing_weight" and not (isinstance(value, int | float) and value >= 0):
            self._refuse(key, "a number from 0 up")
        if field.endswith(("dropout", "epsilon")) and not (
            isinstance(value, int | float) and 0 <= value < 1
        ):
            self._refuse(key, "a number from 0 to under 1")
        return value

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        raise NlmError(
            f"{self.path}: {key} is {reprlib.repr(self.values[key])}, which is not supported.\n"
            f"Choose a model where it is {wanted}."
        )

    def _has_class_of(self, head: HeadKind) -> bool:
        classes = self.values.get("architectures") or []
        return any(str(name).endswith(head.class_suffix) for name in classes)

    def _find_task(self) -> str | None:
        """What the model's head does. Only its weights show that it has the head for mlm."""
        stated = len(self.labels), self.values.get("problem_type")
        found = (n for n, h in ENCODER_HEADS.items() if self._has_class_of(h) and h.fits(*stated))
        return FAMILY_HEADS.get(self.family) or next(found, self.architecture.task)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a classifier's or a tagger's outputs. Empty for any other model."""
        if not any(head.has_labels and self._has_class_of(head) for head in HEADS.values()):
            return ()
        names = self.values.get("id2label") or {}
        inverse = {str(index): name for name, index in (self.values.get("label2id") or {}).items()}
        is_unnamed = all(name == f"LABEL_{index}" for index, name in names.items())
        if is_unnamed and inverse.keys() == set(map(str, range(len(names) or len(inverse)))):
            names = inverse
        count = len(names) or self.values.get("num_labels", 2)
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))

    @property
    def multi_label(self) -> bool:
        return self.values.get("problem_type") == MULTI_LABEL

    @property
    def can_tell_next_sentences(self) -> bool:
        """Whether the architecture has names for that head, or keeps ours."""
        modules = self.modules("mlm")
        return not modules or "head.output" in modules

    def modules(self, task: str | None) -> dict[str, str]:
        """The architecture's table of names, with those of a task's head."""
        head = self.architecture.heads.get(task or "")
        return {**self.architecture.modules, **(head.modules if head else {})}

    def head(
        self, task: str, outputs: int, dropout: float | None = None, by_block: bool | None = None
    ) -> HeadConfig:
        """The architecture's head for a task, with its own dropout and pooling unless given."""
        head, by_block = (
            self.architecture.heads[task],
            self.has_pooling_layer if by_block is None else by_block,
        )
        stated = self.values.get(head.dropout_key) if head.dropout_key else 0.0
        rate = next(rate for rate in (dropout, stated, self.network.dropout) if rate is not None)
        fields: dict[str, Any] = {"activation": head.activation, "dropout": rate}
        fields |= {"input_dropout": rate * head.drops_input} | head.read(self.values, self.network)
        if by_block:  # Means differ so little from text to text that this noise would drown them.
            fields |= {"pooling": "mean_block", "input_dropout": 0.0}
        return HeadConfig(outputs=outputs, **fields)

    def as_saved(
        self, task: str, labels: tuple[str, ...], multi_label: bool, pooling: Pooling = "first"
    ) -> dict[str, Any]:
        """The config of the model once it is trained for a task."""
        values = {key: value for key, value in self.values.items() if key not in OUTDATED}
        bare = "Model" if self.architecture.heads and self.architecture.prefix else ""
        head = HEADS.get(task, HeadKind(bare))
        class_name = self.architecture.class_name + head.class_suffix
        values |= {"architectures": [class_name], "dtype": "float32"}
        if replacements := self.network.replacements:
            values |= {f"{part}_class": kind.__name__ for part, kind in replacements.items()}
            values |= {"variant_of": values["model_type"], "model_type": VARIANT}
        if pooling == "mean_block" and replacements:  # Transformers never opens a variant
            values["nlm_pooling"] = "mean"
        elif pooling == "mean_block":
            values[self.architecture.keys["layers"]] = self.network.layers + 1
            values[pooling_layer.KEY] = True
        if labels:
            values["id2label"] = {str(index): label for index, label in enumerate(labels)}
            values["label2id"] = {label: index for index, label in enumerate(labels)}
        if head.problem_type:
            values["problem_type"] = MULTI_LABEL if multi_label else head.problem_type
        return values
