"""A model's config and tokenizer: enough to build it with random weights, and to save it."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh

from nlm_jax import heap
from nlm_jax.config.architecture import HeadConfig, NetworkConfig, TransformerConfig
from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.config.settings import given
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.decoding.constraints import Constraints
from nlm_jax.errors import NlmError
from nlm_jax.files import FORMAT_VERSION, atomically, write_json
from nlm_jax.hub import pooling_layer
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.export import write_weights
from nlm_jax.hub.fetch import DETAILS
from nlm_jax.hub.generation import GENERATION, constraints_in, report_unused
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.sentence_settings import SentenceSettings, write_sentence_settings
from nlm_jax.hub.sines_first import with_sines_first
from nlm_jax.hub.word_vectors import VECTORS, write_vectors
from nlm_jax.models import (
    Decoder,
    EncoderDecoder,
    MaskedLanguageModel,
    Seq2Seq,
    SequenceClassifier,
    TokenClassifier,
)
from nlm_jax.models.bilm import BiLM
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.models.encoder import AnyEncoder, encoder_for
from nlm_jax.models.masked import NEXT_SENTENCE, WordHead
from nlm_jax.models.tagger import token_head
from nlm_jax.parameters import (
    ModuleType,
    Parameters,
    check_all_are_parameters,
    is_matrix,
    join_parameters,
    split_parameters,
)
from nlm_jax.runtime.hosts import on_host
from nlm_jax.runtime.sharding import AnyMesh, shardings_of
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.windows import OVERLAP, Windowed, in_windows
from nlm_jax.tokenizers.words import FIRST_WORD


class Blueprint:
    is_trained = False

    def __init__(self, name: str, config: FolderConfig, tokenizer: Tokenizer) -> None:
        self.name, self.config, self.tokenizer = name, config, tokenizer
        self.details: dict[str, Any] = {}  # of nlm.json
        self.generation: dict[str, Any] = {}  # of generation_config.json
        self.revision: str | None = None  # the commit of a model on the hub
        self.history: list[dict[str, Any]] = []  # of the runs that have trained it for this task
        self.new_parameters = frozenset[str]()  # that a user's class has added to a trained model

    def fingerprint(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()

    @property
    def is_in_bfloat16(self) -> bool:
        values = self.config.values
        return "bfloat16" in (values.get("dtype"), values.get("torch_dtype"))

    @property
    def has_token_types(self) -> bool:
        """Whether the model reads which text of a pair each token is in."""
        types = getattr(self.config.network, "token_types", 0)
        return types > 1 and self.tokenizer.gives_token_types

    @property
    def end_ids(self) -> list[int]:
        """Every token that is said to end a text. The first is the one that training teaches."""
        stated = [values.get("eos_token_id") for values in (self.config.values, self.generation)]
        ids = [i for some in stated for i in (some if isinstance(some, list) else [some])]
        return list(dict.fromkeys(i for i in (self.tokenizer.end_id, *ids) if i is not None))

    @property
    def stop_ids(self) -> list[int]:
        """Those at which generation stops."""
        stated = self.generation.get("eos_token_id")
        return self.end_ids if stated is None else stated if isinstance(stated, list) else [stated]

    @cached_property
    def constraints(self) -> Constraints:
        report_unused(self.name, self.generation)
        return constraints_in(self.name, self.generation)

    @cached_property
    def sentence_settings(self) -> SentenceSettings:
        return SentenceSettings()

    def prefix(self, stated: str | None, usual: str = "") -> str:
        """What goes before each text: as stated, else as the model was trained here."""
        return self.details.get("prefix", usual) if stated is None else stated

    def network_config(self, **changes: Any) -> NetworkConfig:
        """The model's config, with each change that is not None and is of a field that it has."""
        network = self.config.network
        known = {name: value for name, value in given(changes).items() if hasattr(network, name)}
        return dataclasses.replace(network, **known)

    def check_length(self, max_length: int) -> None:
        config = self.config.network
        if config.has_last_position and max_length > config.max_positions:
            raise NlmError(
                f"data.max_length is {max_length}, but {self.name} has {config.max_positions} "
                f"positions.\nSet it to at most {config.max_positions}."
            )

    def check_id(self, largest: int) -> None:
        if largest >= (size := self.config.network.vocab_size):
            raise NlmError(
                f"{self.name}: the tokenizer gives the id {largest}, but the model has only "
                f"{size:,} embeddings.\nUse the tokenizer that it was trained with."
            )

    def checked_file(self, tokens: TokenFile) -> TokenFile:
        """Only the ids that occur count: Gemma's tokenizer has one for images, and no embedding."""
        if self.tokenizer.vocab_size > self.config.network.vocab_size:
            self.check_id(int(tokens.counts(self.tokenizer.vocab_size).nonzero()[0].max(initial=0)))
        return tokens

    def check_masking(self, max_length: int) -> None:
        """Whether it can be a masked language model."""
        self.check_length(max_length)
        self.check_id(self.tokenizer.vocab_size - 1)
        if self.tokenizer.mask_id is None:
            raise NlmError(f"{self.name}'s tokenizer has no mask token.\nChoose another model.")
        if not self.config.says_tied:
            raise NlmError(
                f"{self.name}'s output layer is not tied to its embeddings (tie_word_embeddings), "
                "which mlm does not support.\nChoose another model."
            )

    def encode(self, examples: Sequence[tuple[str, ...]], max_length: int) -> Encoded:
        """Tokenise texts or pairs, and check that the model has an embedding for all of it."""
        self.check_length(max_length)
        return self.checked(self.tokenizer.encode_all(examples, max_length))

    def windows(
        self, examples: Sequence[tuple[str, ...]], max_length: int, overlap: int = OVERLAP
    ) -> Windowed:
        """The same, but a last text that is too long is covered by overlapping windows."""
        self.check_length(max_length)
        located = list(self.tokenizer.locate_all(examples))
        windowed = in_windows(located, max_length, len(self.tokenizer.separators), overlap)
        self.checked(windowed.encoded)
        return windowed

    def checked(self, encoded: Encoded) -> Encoded:
        self.check_id(encoded.ids.max(initial=0))
        if not self.has_token_types:
            encoded.types[:] = 0
        return encoded

    def encoder(self, config: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> AnyEncoder:
        return self._build(
            lambda r: encoder_for(config, rngs=r), config, mesh, seed, within="encoder."
        )

    def generator(self, config: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        """The model that predicts each next token."""
        transformer = Decoder if self.config.family == "decoder" else EncoderDecoder
        kind = {Seq2SeqConfig: Seq2Seq, BiLMConfig: BiLM}.get(type(config), transformer)
        return self.whole(kind, config, mesh, seed)

    def whole(self, kind: Any, config: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        """A model of this class, which has no head."""
        return self._build(lambda rngs: kind(config, rngs=rngs), config, mesh, seed)

    def word_vectors(self, table: Any) -> tuple[list[str], np.ndarray]:
        """The words of a word2vec model, and their rows of its table."""
        words = self.tokenizer.tokens(range(FIRST_WORD, self.tokenizer.vocab_size))
        return words, (table if isinstance(table, np.ndarray) else on_host(table))[FIRST_WORD:]

    def holds(self, parameter: str) -> bool:
        """Whether it has trained weights for one that is outside the blocks."""
        return False

    def lacks(self, task: str, layers: Sequence[str]) -> list[str]:
        """Which layers of a task's head would have random weights while the rest does not."""
        return []

    def missing_hidden_layer(self, task: str) -> list[str]:
        """The first layer of a task's head, if it has two and that one is not trained."""
        head = self.config.head(task, outputs=1)
        is_one_layer = not head.hidden or (HEADS[task].reads_tokens and not head.norm_like)
        layers = ["head.hidden", *["head.norm"] * bool(head.norm_like)]
        return [] if is_one_layer else self.lacks(task, layers)

    def classifier(
        self,
        task: str,
        config: NetworkConfig,
        head: HeadConfig,
        mesh: AnyMesh,
        new: Sequence[str] = (),
        seed: int = 0,
    ) -> SequenceClassifier | TokenClassifier:
        """The encoder under a task's head. Of a trained model, only the `new` layers are random."""
        kinds: Any = (SequenceClassifier, SequenceHead)
        kind, its_head = (TokenClassifier, token_head) if HEADS[task].reads_tokens else kinds
        drawn = _drawn("head", (its_head, config.width, head), new, seed)
        return self._build(
            lambda rngs: kind(config, head, rngs=rngs), config, mesh, seed, task=task, new=drawn
        )

    @property
    def tells_next_sentences(self) -> bool:
        """Whether it has a trained head for that."""
        return False

    def masked_model(
        self,
        config: NetworkConfig,
        next_sentence: bool,
        mesh: AnyMesh,
        new: Sequence[str] = (),
        seed: int = 0,
    ) -> MaskedLanguageModel:
        assert isinstance(config, TransformerConfig)

        def make(rngs: nnx.Rngs) -> MaskedLanguageModel:
            return MaskedLanguageModel(config, next_sentence=next_sentence, rngs=rngs)

        drawn = _drawn("word_head", (WordHead, config), new, seed)
        drawn |= _drawn("head", (SequenceHead, config.width, NEXT_SENTENCE), new, seed + 1)
        return self._build(make, config, mesh, seed, task="mlm", new=drawn)

    def _build(
        self,
        make: Callable[[nnx.Rngs], ModuleType],
        config: NetworkConfig,
        mesh: AnyMesh,
        seed: int,
        *,
        within: str = "",
        task: str | None = None,
        new: Parameters | None = None,
    ) -> ModuleType:
        """Each parameter is made in its shards. On an abstract mesh, it has only a shape."""
        abstract = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
        check_all_are_parameters(abstract)
        (graph, shapes), shardings = split_parameters(abstract), shardings_of(abstract, mesh)
        # A head is always trained, and so is always in float32.
        held = {n: config.matrix_dtype for n in shapes if is_matrix(n) and "head." not in n}
        like = {
            name: jax.ShapeDtypeStruct(a.shape, held.get(name, a.dtype), sharding=shardings[name])
            for name, a in shapes.items()
        }
        if isinstance(mesh, AbstractMesh):
            return join_parameters(graph, like)
        kept = self._trained_values(like, within, task, new or {})
        heap.return_freed_memory()
        if drawn := {name: shardings[name] for name in like if name not in kept}:

            def draw(key: jax.Array) -> Parameters:
                everything = split_parameters(make(nnx.Rngs(key)))[1]
                return {name: everything[name] for name in drawn}

            kept |= jax.jit(draw, out_shardings=drawn)(jax.random.key(seed))
        return join_parameters(graph, {name: kept[name] for name in like})

    def _trained_values(
        self, like: Parameters, within: str, task: str | None, new: Parameters
    ) -> Parameters:
        """The parameters that are not drawn with the rest of the model."""
        return {}

    def save(
        self,
        path: Path,
        model: nnx.Module,
        details: dict[str, Any],
        labels: tuple[str, ...] = (),
        multi_label: bool = False,
        sentence_settings: SentenceSettings | None = None,
        dtype: str = "float32",
    ) -> None:
        """Write a folder of this architecture, with `details` in a file of ours."""
        task, parameters = details.get("task", ""), split_parameters(model)[1]
        if isinstance(model, AnyEncoder):  # which is stored as it would be under a head
            parameters = {f"encoder.{name}": array for name, array in parameters.items()}
        pooling = model.head.config.pooling if isinstance(model, SequenceClassifier) else "first"
        stated = self.config.as_saved(task, labels, multi_label, pooling)
        if self.config.is_stored_in_halves:
            parameters = with_sines_first(parameters)
        if pooling_layer.KEY in stated:
            parameters = pooling_layer.with_pooling_layer(parameters)
        with atomically(path) as draft:
            draft.mkdir()
            write_json(draft / "config.json", stated | {"dtype": dtype})
            write_json(draft / DETAILS, {"format_version": FORMAT_VERSION} | details)
            if self.generation:
                write_json(draft / GENERATION, self.generation)
            write_weights(draft, self.config, task, parameters, dtype)
            if isinstance(self.config.network, Word2VecConfig) and task not in HEADS:
                write_vectors(draft / VECTORS, *self.word_vectors(parameters["encoder.words"]))
            # A generator's prompts are never cut, so Transformers is not told to cut them.
            cuts = self.config.family == "encoder"
            self.tokenizer.save(draft, details.get("max_length") if cuts else None)
            self._save_with(draft)
            if sentence_settings:
                write_sentence_settings(draft, sentence_settings, self.config.network.width)

    def _save_with(self, folder: Path) -> None:
        """The files that only a trained model has."""


def _drawn(name: str, head: tuple[Any, ...], new: Sequence[str], seed: int) -> Parameters:
    """Random weights for the `new` layers of the head that has this name in its model."""
    if not any(layer.partition(".")[0] == name for layer in new):
        return {}
    named = {f"{name}.{path}": array for path, array in _draw(head, jax.random.key(seed)).items()}
    return {path: array for path, array in named.items() if path.startswith(tuple(new))}


@partial(jax.jit, static_argnums=0)
def _draw(head: tuple[Any, ...], key: jax.Array) -> Parameters:
    """`head` is a class and its arguments. Each fold draws one, and so shares this program."""
    kind, *arguments = head
    return split_parameters(kind(*arguments, rngs=nnx.Rngs(key)))[1]
