"""A model folder: opening one, building its modules, and saving a fine-tuned one."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flax import nnx
from jaxtyping import Array

from nlm_jax.config.architecture import HeadConfig, TransformerConfig
from nlm_jax.config.settings import given
from nlm_jax.errors import NlmError
from nlm_jax.files import atomically, check_format, read_json, write_json
from nlm_jax.hub.fetch import DETAILS, find_model
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.weights import Weights, write_weights
from nlm_jax.models import Encoder, SequenceClassifier
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.parameters import ModuleType, join_parameters, split_parameters
from nlm_jax.tokenizers import pretrained
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.pretrained import PretrainedTokenizer

FORMAT_VERSION = 1


class ModelFolder:
    """Everything about a MODEL but its weights, which are read when a module is built."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = find_model(name)
        self.config = FolderConfig(self.path / "config.json")
        self.weights = Weights(self.path, self.config.architecture)
        self.tokenizer = PretrainedTokenizer(self.path)
        self.details: dict[str, Any] = {}
        if (self.path / DETAILS).exists():
            self.details = read_json(self.path / DETAILS)
            check_format(self.path / DETAILS, self.details, FORMAT_VERSION)

    def fingerprint(self) -> str:
        """A digest of the weights, the config and the tokenizer."""
        digest = hashlib.sha256(self.weights.fingerprint().encode())
        for name in ("config.json", *pretrained.FILES):
            if (self.path / name).exists():
                digest.update((self.path / name).read_bytes())
        return digest.hexdigest()

    def encode(self, examples: Sequence[tuple[str, ...]], max_length: int) -> Encoded:
        """Tokenise texts or pairs, and check that the model has an embedding for all of it."""
        config = self.config.encoder
        if max_length > config.max_positions:
            raise NlmError(
                f"data.max_length is {max_length}, but {self.name} has {config.max_positions} "
                f"positions.\nSet it to at most {config.max_positions}."
            )
        encoded = self.tokenizer.encode_all(examples, max_length)
        if (largest := encoded.ids.max(initial=0)) >= config.vocab_size:
            raise NlmError(
                f"{self.path}: the tokenizer gives the id {largest}, but the model has only "
                f"{config.vocab_size:,} embeddings.\nUse the tokenizer that it was trained with."
            )
        if config.token_types < 2:
            encoded.types[:] = 0
        return encoded

    def encoder(self, config: TransformerConfig) -> Encoder:
        return _build(
            lambda: Encoder(config, rngs=nnx.Rngs(0)),
            lambda name, shape: self.weights.read(f"encoder.{name}", shape),
        )

    def new_head_layers(self, keep_output: bool) -> list[str]:
        """The layers of a sequence head that cannot be taken from this folder."""
        kept = {"hidden": self.weights.holds("head.hidden.kernel"), "output": keep_output}
        return [layer for layer, keep in kept.items() if not keep]

    def classifier(
        self, config: TransformerConfig, head: HeadConfig, new: Sequence[str] = (), seed: int = 0
    ) -> SequenceClassifier:
        """The encoder under a head. Only the head's `new` layers get random weights."""
        random = {}
        if new:
            random = split_parameters(SequenceHead(config.width, head, rngs=nnx.Rngs(seed)))[1]

        def value(name: str, shape: tuple[int, ...]) -> Array:
            if name.startswith(tuple(f"head.{layer}." for layer in new)):
                return random[name.removeprefix("head.")]
            return self.weights.read(name, shape)

        return _build(lambda: SequenceClassifier(config, head, rngs=nnx.Rngs(0)), value)

    def save_fine_tuned(
        self, path: Path, model: nnx.Module, labels: tuple[str, ...], details: dict[str, Any]
    ) -> None:
        """Write a Transformers folder of this architecture, with `details` in a file beside it."""
        with atomically(path) as draft:
            draft.mkdir()
            write_json(draft / "config.json", self.config.for_classifier(labels))
            write_json(draft / DETAILS, {"format_version": FORMAT_VERSION} | details)
            write_weights(draft, self.config.architecture, split_parameters(model)[1])
            self.tokenizer.save(draft, details["max_length"])

    def encoder_config(self, **changes: Any) -> TransformerConfig:
        """The folder's config, with each change that is not None."""
        return dataclasses.replace(self.config.encoder, **given(changes))


def _build(
    make: Callable[[], ModuleType], value: Callable[[str, tuple[int, ...]], Array]
) -> ModuleType:
    """Make a module without allocating random weights, then give each parameter its value."""
    graph, shapes = split_parameters(nnx.eval_shape(make))
    return join_parameters(graph, {name: value(name, s.shape) for name, s in shapes.items()})
