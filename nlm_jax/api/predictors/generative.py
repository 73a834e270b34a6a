"""A decoder or an encoder-decoder at work: new text for each prompt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from nlm_jax import console
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.corpus import read_corpus
from nlm_jax.data.pairs import read_pairs
from nlm_jax.decoding.generate import Tokens
from nlm_jax.decoding.weights import rounded
from nlm_jax.errors import BadText, NlmError
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.models import Seq2Seq
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.tasks import lm, translate
from nlm_jax.tasks.next_token import mean_loss
from nlm_jax.tasks.writing import Writer

LONGEST_SCORING_WINDOW = 1024  # of a published model, whose positions may run to millions


class _Generative(ABC):
    def __init__(self, folder: ModelFolder, precision: str, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        config = folder.network_config(precision=precision)
        graph, parameters = split_parameters(folder.generator(config, mesh))
        self.module: Any = join_parameters(graph, rounded(parameters, config.precision))

    def predict(
        self, examples: Sequence[tuple[str, ...]], config: RunConfig
    ) -> list[dict[str, Any]]:
        if examples and len(examples[0]) > 1:
            raise NlmError(f"{self._folder.name} reads one text at a time.\nLeave out --pair.")
        writer = self._writer(config)
        prompts = self._prompts([texts[0] for texts in examples], config, writer.positions)
        if not config.decode.alignments:
            return [{"text": text} for text in self._texts(writer, prompts, config)]
        if not isinstance(self.module, Seq2Seq) or self.module.config.attention == "none":
            raise NlmError("decode.alignments is for an RNN with attention.\nLeave it out.")
        results = writer.results(prompts, config.decode)
        self._warn_of_cuts(writer, results, config)
        return [
            {"text": writer.text(source, new), "alignment": writer.alignment(source, new)}
            for source, new in zip(prompts, results, strict=True)
        ]

    def stream(self, text: str, config: RunConfig) -> Iterator[str]:
        writer = self._writer(config)
        (prompt,) = self._prompts([text], config, writer.positions)
        shown, so_far, new = 0, "", list[int]()
        for _, new in writer.write([prompt], config.decode, stream=True):
            so_far = writer.text(prompt, new)
            # A character may take several tokens, and the next may take back a space.
            whole = len(so_far.rstrip("\ufffd")) - self._folder.tokenizer.unsettled_characters
            if whole > shown:
                yield so_far[shown:whole]
                shown = whole
        if so_far[shown:]:
            yield so_far[shown:]
        self._warn_of_cuts(writer, [new], config)

    def prompt(self, text: str, config: RunConfig) -> Tokens:
        return self._prompts([text], config, self._writer(config).positions)[0]

    @abstractmethod
    def _encode(self, text: str, config: RunConfig) -> Tokens: ...

    @abstractmethod
    def _should_end(self, config: RunConfig) -> bool:
        """Whether a text that just stops has been cut short."""

    def _writer(self, config: RunConfig) -> Writer:
        folder = self._folder
        trained = max(folder.details.get("max_length", 0), folder.config.network.max_positions)
        folder.check_length(positions := config.data.max_length or trained)
        return Writer(folder, self.module, positions, folder.details.get("length_ratio", 1.0))

    def _prompts(self, texts: Sequence[str], config: RunConfig, positions: int) -> list[Tokens]:
        folder, prompts = self._folder, [self._encode(text, config) for text in texts]
        for index, (text, prompt) in enumerate(zip(texts, prompts, strict=True)):
            if not prompt:
                raise BadText(index, text, "is empty.\nGive the model something to go on from.")
            if len(prompt) > positions:
                learned = folder.config.network.has_last_position
                raise BadText(
                    index,
                    text,
                    f"has {len(prompt):,} tokens, but {folder.name} reads {positions:,} positions."
                    "\nShorten it"
                    + ("." if learned else ", or go beyond its training with data.max_length."),
                )
            folder.check_id(max(prompt))
        unknown = folder.tokenizer.unknown_id
        if unknown not in folder.end_ids:
            count = sum(unknown in prompt for prompt in prompts)
            console.warn_of(count, "text(s) hold something that is not in the vocabulary.")
        return prompts

    def _texts(self, writer: Writer, prompts: Sequence[Tokens], config: RunConfig) -> list[str]:
        results = writer.results(prompts, config.decode)
        self._warn_of_cuts(writer, results, config)
        return writer.texts(prompts, results)

    def _warn_of_cuts(self, writer: Writer, results: Sequence[Tokens], config: RunConfig) -> None:
        cut = [len(new) for new in results if not writer.has_ended(new)]
        if not (cut and self._should_end(config)):
            return
        if self._folder.config.task == "translate" and max(cut) == writer.positions:
            console.warn_of(len(cut), f"text(s) had not ended within the {max(cut)} positions.")
        elif not config.decode.max_new_tokens:
            console.warn_of(len(cut), "text(s) had not ended. For more, set decode.max_new_tokens.")


class Continuer(_Generative):
    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder = self._folder
        corpus = read_corpus(source, config.data, folder.columns, chats=True)
        console.say(corpus.describe())
        usual = min(folder.config.network.max_positions, LONGEST_SCORING_WINDOW)
        folder.check_length(
            length := config.data.max_length or folder.details.get("max_length", usual)
        )
        folder.check_id(folder.tokenizer.vocab_size - 1)
        windows = lm.Windows(lm.tokenised(corpus, range(corpus.characters), folder), length)
        if not windows.sizes.size:
            raise NlmError(f"{corpus.source} has no two tokens in a row to score.\nGive more text.")
        console.say(f"  scored in windows of {length} tokens")
        lm.warn_of_cut_conversations(corpus, windows.tokens, length)
        loss = mean_loss(self.module, windows, self._mesh)
        return lm.metrics(loss) | {"tokens": int(windows.sizes.sum())}

    def _chats(self, config: RunConfig) -> bool:
        usually = self._folder.details.get("chat", self._folder.tokenizer.has_chat_template)
        asked = config.decode.chat
        return bool(usually or config.decode.system) if asked is None else asked

    _should_end = _chats

    def _encode(self, text: str, config: RunConfig) -> Tokens:
        tokenizer = self._folder.tokenizer
        if config.data.prefix:
            raise NlmError("data.prefix is for translate, not lm.\nPut it in the prompt.")
        if self._chats(config):
            turns = {"system": config.decode.system, "user": text}
            messages = [{"role": role, "content": c} for role, c in turns.items() if c is not None]
            return tokenizer.encode_bare([tokenizer.chat(messages)])[0]
        # GPT-2's texts begin after the end of another. A model of one stream has seen no beginning.
        beginning = self._folder.end_ids[:1] if tokenizer.start_id == tokenizer.end_id else []
        start, ids = tokenizer.frame[0], tokenizer.encode(text)
        if ids[: 2 * len(start)] == 2 * start:  # a laid-out conversation has its own start token
            ids = ids[len(start) :]
        return ids or beginning


class Translator(_Generative):
    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder, writer = self._folder, self._writer(config)
        pairs = read_pairs(source, config.data, folder.columns)
        console.say(pairs.describe())
        folder.check_id(folder.tokenizer.vocab_size - 1)
        tokens = translate.tokenised(
            pairs, folder, folder.prefix(config.data.prefix), writer.positions
        )
        examples = translate.Translations(tokens, np.ones(pairs.rows, bool))
        if cut := examples.at_limit(writer.positions):
            console.warn(f"{cut:,} pair(s) reach {writer.positions} tokens, and are cut there.")
        outputs = self._texts(writer, examples.sources(), config)
        references = [target for _, target in pairs.read()]
        scores = translate.metrics(outputs, references, **vars(config.eval))
        return scores | {"loss": mean_loss(self.module, examples, self._mesh), "rows": pairs.rows}

    def target(self, source: Tokens, text: str | None, config: RunConfig) -> Tokens:
        """The tokens of a translation, to its end token. Without a text, the model's own."""
        if text is None:
            return self._writer(config).results([source], config.decode)[0]
        return self._folder.tokenizer.encode_bare([text])[0] + list(self._folder.end_ids[:1])

    def _should_end(self, config: RunConfig) -> bool:
        return True

    def _encode(self, text: str, config: RunConfig) -> Tokens:
        return self._folder.tokenizer.encode(self._folder.prefix(config.data.prefix) + text)
