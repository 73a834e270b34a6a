"""Everything about a model but its arrays: enough to tokenise for it, build it and save it."""

import dataclasses
import hashlib
import json
import shutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.settings import given
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.data.reading import Columns
from nlm_jax.decoding.constraints import Constraints
from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.generation import constraints_in
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.sentence_settings import SentenceFiles, SentenceSettings
from nlm_jax.hub.weights import Weights
from nlm_jax.models.novelty import Novelty
from nlm_jax.runtime.hosts import on_host
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import OVERLAP, Encoded, Windowed, in_windows
from nlm_jax.tokenizers.training import FIRST_WORD


class Scratch:
    """A temporary folder, which is deleted with the last spec that holds it."""

    def __init__(self) -> None:
        self.path = Path(mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A model's config and tokenizer and, unless it is a preset, where its weights are."""

    name: str
    config: FolderConfig
    tokenizer: Tokenizer
    is_trained: bool = False  # which a plan knows without fetching the weights
    path: Path | None = None
    weights: Weights | None = None
    details: Mapping[str, Any] = field(default_factory=dict)  # of nlm.json
    generation: Mapping[str, Any] = field(default_factory=dict)  # of generation_config.json
    sentence_files: SentenceFiles | None = None
    novelty: Novelty | None = None  # of a classifier, for as long as it has these weights
    revision: str | None = None  # the commit of a model on the hub
    new_layers: tuple[str, ...] = ()  # of a head from `with_new_head`, which are built at random
    head_options: Mapping[str, Any] = field(default_factory=dict)  # a run's, for `config.head`
    history: list[dict[str, Any]] = field(default_factory=list)  # of its runs on this task
    fixed_fingerprint: str | None = None  # where an older format took it in another way
    scratch: Scratch | None = None  # with copies of its files, once it is pinned or detached
    # Copies of a spec share this, so that generation_config.json is reported on just once.
    report_unused: Callable[[str], None] | None = None

    @property
    def network(self) -> NetworkConfig:
        """The shape of the model."""
        return self.config.network

    @property
    def shared_name(self) -> str:
        """The model's name with no local path, for a file that others may see."""
        if self.revision or self.path is None:
            return self.name
        *_, folder, name = ("", *Path(self.name).resolve().parts)
        return folder if name in ("model", "adapter") else name

    @property
    def own_task(self) -> str | None:
        """The name of the user's class that the head was trained for."""
        return self.details.get("own_task")

    @property
    def module_class(self) -> str | None:
        """The name of the user's class, for a module that the library cannot build."""
        return self.config.module_class

    @property
    def columns(self) -> Columns:
        """The columns of the file that the model was trained on here."""
        return Columns(tuple(self.details.get("text", ())), self.details.get("label"))

    @property
    def is_in_bfloat16(self) -> bool:
        """Whether the matrices are stored in bfloat16."""
        if self.weights:
            return self.weights.are_bfloat16
        values = self.config.values
        return "bfloat16" in (values.get("dtype"), values.get("torch_dtype"))

    @property
    def has_token_types(self) -> bool:
        """Whether the model reads which text of a pair each token is in."""
        return getattr(self.network, "token_types", 0) > 1 and self.tokenizer.gives_token_types

    @property
    def tells_next_sentences(self) -> bool:
        """Whether the model has a trained head that says if one sentence follows another."""
        could = self.config.task == "mlm" and self.config.can_tell_next_sentences
        return could and not self.lacks("mlm", ["head.hidden", "head.output"])

    @property
    def end_ids(self) -> list[int]:
        """Every token that is said to end a text. The first is the one that training teaches."""
        stated = [values.get("eos_token_id") for values in (self.config.values, self.generation)]
        ids = [i for some in stated for i in (some if isinstance(some, list) else [some])]
        return list(dict.fromkeys(i for i in (self.tokenizer.end_id, *ids) if i is not None))

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        stated = self.generation.get("eos_token_id")
        if stated is None:
            return self.end_ids
        return stated if isinstance(stated, list) else [stated]

    @cached_property
    def constraints(self) -> Constraints:
        """What generation_config.json forbids. The first reading reports its unused fields."""
        if self.report_unused:
            self.report_unused(self.name)
        return constraints_in(self.name, self.generation)

    @property
    def sentence_settings(self) -> SentenceSettings:
        """How the token vectors become one vector for a text."""
        return self.sentence_files.settings if self.sentence_files else SentenceSettings()

    def with_stop_ids(self, ids: Sequence[int | None]) -> Self:
        """Return a spec whose generation stops at these tokens."""
        return replace(self, generation={**self.generation, "eos_token_id": list(ids)})

    def with_new_head(self, task: str, labels: tuple[str, ...]) -> Self:
        """Return the same body under a task's head, whose output layer is random."""
        new_layers = (*self.missing_hidden_layer(task), "head.output")
        config = self.config.with_head(task, labels)
        return replace(self, config=config, details={}, novelty=None, new_layers=new_layers)

    def network_config(self, **changes: Any) -> NetworkConfig:
        """Return the network with each change that is not None and is of a field that it has."""
        known = {name: v for name, v in given(changes).items() if hasattr(self.network, name)}
        return replace(self.network, **known)

    def prefix(self, stated: str | None, usual: str = "") -> str:
        """Return what goes before each text: as stated, or else as the model was trained here."""
        return self.details.get("prefix", usual) if stated is None else stated

    def fingerprint(self) -> str:
        """Return a digest of what the model computes, which harmless edits of files leave alone."""
        if self.fixed_fingerprint:
            return self.fixed_fingerprint
        if self.weights is None:
            return hashlib.sha256(self.name.encode()).hexdigest()
        # A field that a later release adds has its default here, and so does not count.
        usual = {each.name: each.default for each in dataclasses.fields(self.network)}
        shape = {
            key: value
            for key, value in dataclasses.asdict(self.network).items()
            if value != usual[key] and not key.endswith("_class")
        }
        task, labels = self.config.task, self.config.labels
        parts = [self.weights.fingerprint(), shape, task, labels, self.tokenizer.behaviour()]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def holds(self, parameter: str) -> bool:
        """Say whether there are trained weights for a parameter that is outside the blocks."""
        return self.weights is not None and self.weights.holds(parameter)

    def lacks(self, task: str, layers: Sequence[str]) -> list[str]:
        """Name the layers of a task's head that would be random while the rest is trained."""
        if self.weights is None:
            return []
        leaves = {"word_head": "bias", "head.norm": "scale"}
        named = {layer: f"{layer}.{leaves.get(layer, 'kernel')}" for layer in layers}
        return [layer for layer in layers if not self.weights.holds(named[layer], task)]

    def missing_hidden_layer(self, task: str) -> list[str]:
        """Name the first layer of a task's head, if it has two and that one is not trained."""
        head = self.config.head(task, outputs=1)
        if not head.hidden or (HEADS[task].reads_tokens and not head.norm_like):
            return []
        return self.lacks(task, ["head.hidden", "head.norm"] if head.norm_like else ["head.hidden"])

    def check_length(self, max_length: int) -> None:
        """Refuse a length that is past the model's last position."""
        network = self.network
        # Beyond its first positions, LongRoPE changes to factors that we do not follow.
        is_longrope = getattr(getattr(network, "rotary_scaling", None), "kind", "") == "longrope"
        if (network.has_last_position or is_longrope) and max_length > network.max_positions:
            raise NlmError(
                f"data.max_length is {max_length}, but {self.name} has {network.max_positions} "
                f"positions.\nSet it to at most {network.max_positions}."
            )

    def check_id(self, largest: int) -> None:
        """Refuse a token that has no embedding."""
        if largest >= (size := self.network.vocab_size):
            raise NlmError(
                f"{self.name}: the tokenizer gives the id {largest}, but the model has only "
                f"{size:,} embeddings.\nUse the tokenizer that it was trained with."
            )

    def check_masking(self, max_length: int) -> None:
        """Refuse a model that cannot be a masked language model."""
        self.check_length(max_length)
        self.check_id(self.tokenizer.vocab_size - 1)
        if self.tokenizer.mask_id is None:
            raise NlmError(f"{self.name}'s tokenizer has no mask token.\nChoose another model.")
        if not self.config.says_tied:
            raise NlmError(
                f"{self.name}'s output layer is not tied to its embeddings (tie_word_embeddings), "
                "which mlm does not support.\nChoose another model."
            )

    def checked(self, encoded: Encoded) -> Encoded:
        """Check the ids, and clear the token types for a model that does not read them."""
        self.check_id(encoded.ids.max(initial=0))
        if not self.has_token_types:
            encoded.types[:] = 0
        return encoded

    def checked_file(self, tokens: TokenFile) -> TokenFile:
        """Check the ids that occur: Gemma's tokenizer has one for images, with no embedding."""
        if self.tokenizer.vocab_size > self.network.vocab_size:
            self.check_id(int(tokens.counts(self.tokenizer.vocab_size).nonzero()[0].max(initial=0)))
        return tokens

    def encode(self, examples: Sequence[tuple[str, ...]], max_length: int) -> Encoded:
        """Tokenise texts or pairs, and check that the model has an embedding for all of it."""
        self.check_length(max_length)
        return self.checked(self.tokenizer.encode_all(examples, max_length))

    def windows(
        self, examples: Sequence[tuple[str, ...]], max_length: int, overlap: int = OVERLAP
    ) -> Windowed:
        """Tokenise as `encode` does, but cover a long last text with overlapping windows."""
        self.check_length(max_length)
        located = list(self.tokenizer.locate_all(examples))
        windowed = in_windows(located, max_length, len(self.tokenizer.separators), overlap)
        self.checked(windowed.encoded)
        return windowed

    def word_vectors(
        self, table: Float[Array | np.ndarray, "vocab width"]
    ) -> tuple[list[str], Float[np.ndarray, "words width"]]:
        """Return the words of a word2vec model, and their rows of its table."""
        words = self.tokenizer.tokens(range(FIRST_WORD, self.tokenizer.vocab_size))
        return words, (table if isinstance(table, np.ndarray) else on_host(table))[FIRST_WORD:]
