"""A model folder: a blueprint with its weights, which are read when a module is built."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.data.columns import Columns
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import check_format, read_json
from nlm_jax.hub import pooling_layer
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.hub.fetch import DETAILS, GENERATION, find_model
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.sentence_settings import SentenceSettings, read_sentence_settings
from nlm_jax.hub.weights import Weights
from nlm_jax.parameters import Parameters
from nlm_jax.sharding import put
from nlm_jax.tokenizers import Tokenizer, loading

ADDED_TO_ATTENTION = r"attention\.(?!(query|key|value|output)\.)"


class ModelFolder(Blueprint):
    is_trained = True

    def __init__(self, name: str, attention: type | None = None) -> None:
        self.path = find_model(name)
        details = read_json(own) if (own := self.path / DETAILS).exists() else {}
        if details:  # first, since a later release may also have changed the other files
            check_format(own, details)
        config = FolderConfig(self.path / "config.json")
        if config.attention_name not in (None, attention and attention.__name__):
            raise NlmError(
                f"{name} was trained with the attention {config.attention_name}, whose code is "
                f"not stored.\nIn Python, pass that class as attention={config.attention_name}."
            )
        config.use_attention(attention)
        self.weights = Weights(self.path, config)
        is_marked = config.values.get(pooling_layer.KEY) and config.can_pool_by_mean
        if is_marked and self.weights.ends_in_pooling_layer():
            config.take_last_block_as_pooling()
        super().__init__(name, config, Tokenizer.load(self.path))
        self.details = details
        if (self.path / GENERATION).exists():
            self.generation = read_json(self.path / GENERATION)
        # Transformers 5 says that every T5 is tied. Then only the weights tell whether it is.
        is_untied = isinstance(config.network, TransformerConfig) and not config.network.tied_output
        if is_untied and config.values.get("tie_word_embeddings"):
            config.network = self.network_config(tied_output=not self.holds("logits.tokens"))
        tied = config.values.get("tie_word_embeddings", True)
        if config.task is None and tied and not self.lacks("mlm", ["word_head"]):
            config.task = "mlm"
        if self.own_task:  # whose outputs are not classes, and mean nothing without its code
            config.task = None

    @property
    def own_task(self) -> str | None:
        """The name of the user's class that the head was trained for."""
        return self.details.get("own_task")

    @property
    def columns(self) -> Columns:
        """Those of the file that the model was trained on here."""
        return Columns(tuple(self.details.get("text", ())), self.details.get("label"))

    @cached_property
    def sentence_settings(self) -> SentenceSettings:
        return read_sentence_settings(self.path)

    def fingerprint(self) -> str:
        """A digest of the weights, the config and the tokenizer."""
        digest = hashlib.sha256(self.weights.fingerprint().encode())
        for name in ("config.json", *loading.FILES):
            if (self.path / name).exists():
                digest.update((self.path / name).read_bytes())
        return digest.hexdigest()

    def holds(self, parameter: str) -> bool:
        return self.weights.holds(parameter)

    def lacks(self, task: str, layers: Sequence[str]) -> list[str]:
        return [layer for layer in layers if not self.weights.holds(f"{layer}.bias", task)]

    @property
    def tells_next_sentences(self) -> bool:
        could = self.config.task == "mlm" and self.config.can_tell_next_sentences
        return could and not self.lacks("mlm", ["head.hidden", "head.output"])

    def _trained_values(
        self, like: Parameters, within: str, task: str | None, new: Parameters
    ) -> Parameters:
        added = (
            n for n in self.weights.names if ".blocks." in n and re.search(ADDED_TO_ATTENTION, n)
        )
        if unused := [name for name in added if name.removeprefix(within) not in like]:
            raise NlmError(
                f"{self.name} has weights for {listing(unused)}, which its attention class now "
                "lacks.\nPass the code that it was trained with."
            )
        is_new_variant = self.config.attention_class and not self.config.attention_name
        return {
            name: put(np.asarray(new[name]), array.sharding)
            if name in new
            else self.weights.read(within + name, array.shape, array.sharding, task)
            # The largest first, since reading one takes its size again for a moment.
            for name, array in sorted(like.items(), key=lambda item: -item[1].size)
            if not (is_new_variant and re.search(ADDED_TO_ATTENTION, name))
        }
