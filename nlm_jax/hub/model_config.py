"""A Transformers config.json, read as our configs and written back for a fine-tuned model."""

from pathlib import Path
from typing import Any

from nlm_jax.config.architecture import HeadConfig, TransformerConfig
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json
from nlm_jax.hub.architectures import ACTIVATIONS, ARCHITECTURES, Architecture

# Options of these architectures that change what they compute, and the values that we implement.
SUPPORTED = {"position_embedding_type": "absolute", "is_decoder": False, "pruned_heads": {}}
# What described the original model's head or storage, and not the fine-tuned one's.
OUTDATED = {"_name_or_path", "_num_labels", "num_labels", "finetuning_task", "torch_dtype"}


class FolderConfig:
    """The contents of config.json. Making one checks that we can run the model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = read_json(path)
        self.architecture = self._find_architecture()
        self.encoder = self._encoder_config()

    def _find_architecture(self) -> Architecture:
        model_type = self.values.get("model_type")
        if model_type is None and "num_hidden_layers" in self.values:
            model_type = self.values["model_type"] = "bert"  # configs older than the key
        if str(model_type) not in ARCHITECTURES:
            raise NlmError(
                f"{self.path}: the architecture {model_type!r} is not supported.\n"
                f"Choose a model whose model_type is one of {listing(ARCHITECTURES)}."
            )
        for key, supported in SUPPORTED.items():
            if self.values.get(key) not in (None, supported):
                self._refuse(key, repr(supported))
        return ARCHITECTURES[str(model_type)]

    def _encoder_config(self) -> TransformerConfig:
        fields = dict(self.architecture.defaults)
        for field, key in self.architecture.keys.items():
            if self.values.get(key) is not None:
                fields[field] = self._checked(field, key)
        if self.architecture.positions_follow_padding_id:
            fields["position_offset"] = offset = (self.values.get("pad_token_id", 1) or 0) + 1
            fields["max_positions"] = fields.get("max_positions", 512) - offset
        try:
            return TransformerConfig(**fields)
        except NlmError as error:
            raise NlmError(f"{self.path}: {error}\nRestore the model's own config.") from error

    def _checked(self, field: str, key: str) -> Any:
        value, default = self.values[key], getattr(TransformerConfig, field)
        if field == "activation":
            if str(value) not in ACTIVATIONS:
                self._refuse(key, f"one of {listing(ACTIVATIONS)}")
            return ACTIVATIONS[value]
        if isinstance(default, int) and not (isinstance(value, int) and value > 0):
            self._refuse(key, "a whole number above 0")
        if isinstance(default, float) and not (isinstance(value, int | float) and 0 <= value < 1):
            self._refuse(key, "a number from 0 to under 1")
        return value

    def _refuse(self, key: str, wanted: str) -> None:
        raise NlmError(
            f"{self.path}: {key} is {self.values[key]!r}, which is not supported.\n"
            f"Choose a model where it is {wanted}."
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the sequence head's outputs. Empty if the model has no such head."""
        classes = self.values.get("architectures") or []
        if not any(name.endswith("ForSequenceClassification") for name in classes):
            return ()
        names = self.values.get("id2label") or {}
        count = len(names) or self.values.get("num_labels", 2)
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))

    @property
    def task(self) -> str | None:
        """What the model's head does, if it is one that we run."""
        problem = self.values.get("problem_type")
        if len(self.labels) == 1:
            return "regress"
        return (
            "classify" if self.labels and problem in (None, "single_label_classification") else None
        )

    def head(self, outputs: int, dropout: float | None = None) -> HeadConfig:
        """The architecture's sequence head, with its own dropout unless one is given."""
        rates = dropout, self.values.get(self.architecture.head_dropout_key), self.encoder.dropout
        rate = next(rate for rate in rates if rate is not None)
        return HeadConfig(
            outputs=outputs,
            activation=self.architecture.head_activation,
            dropout=rate,
            input_dropout=rate if self.architecture.head_drops_input else 0.0,
        )

    def for_classifier(self, labels: tuple[str, ...]) -> dict[str, Any]:
        """The config of this model with a sequence head on it. One label means regression."""
        return {key: value for key, value in self.values.items() if key not in OUTDATED} | {
            "architectures": [f"{self.architecture.class_stem}ForSequenceClassification"],
            "id2label": {str(index): label for index, label in enumerate(labels)},
            "label2id": {label: index for index, label in enumerate(labels)},
            "problem_type": "regression" if len(labels) == 1 else "single_label_classification",
            "dtype": "float32",
        }
