"""A decoder or an encoder-decoder at work: new text for each prompt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import BadText, NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.scoring import Scored, log_probabilities
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.models import Seq2Seq
from nlm_jax.tasks.base.predictor import Predictor


class GenerativePredictor(Predictor, ABC):
    def _load(self, config: NetworkConfig) -> Any:
        return hub.build_generator(self._folder, config, self._mesh)

    def _rounds_weights(self, precision: str) -> bool:
        return precision == "bfloat16"

    def predict(
        self, examples: Sequence[tuple[str, ...]], config: RunConfig
    ) -> list[dict[str, Any]]:
        self._refuse_pairs(examples)
        writer = self._writer(config)
        prompts = self._prompts([texts[0] for texts in examples], config, writer.positions)
        if not config.decode.alignments:
            return [{"text": text} for text in self._texts(writer, prompts, config)]
        if not isinstance(self.module, Seq2Seq) or self.module.config.attention == "none":
            raise NlmError("decode.alignments is for an RNN with attention.\nLeave it out.")
        results = writer.results(prompts, config.decode)
        self._warn_of_cuts(writer, prompts, results, config)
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
        self._warn_of_cuts(writer, [prompt], [new], config)

    def score(self, pairs: Sequence[tuple[Any, str]], config: RunConfig) -> np.ndarray:
        folder, positions = self._folder, self._positions(config)
        examples = [self._scored(prompt, continuation, config) for prompt, continuation in pairs]
        for index, (context, continuation, source) in enumerate(examples):
            if (length := max(len(context + continuation) - 1, len(source or ()))) > positions:
                problem = f"has {length:,} tokens with its continuation, but {folder.name} reads"
                raise BadText(
                    index, str(pairs[index][0]), f"{problem} {positions:,}.\n{_for_more(folder)}"
                )
            if not context:
                raise BadText(
                    index, "", "is empty, and the model has no start token.\nGive a prompt."
                )
            folder.check_id(max(context + continuation + (source or [])))
        return log_probabilities(self.module, examples, self._mesh)

    @abstractmethod
    def _scored(self, prompt: Any, continuation: str, config: RunConfig) -> Scored: ...

    def warm_up(self, config: RunConfig) -> None:
        self._writer(config).warm_up(config.decode)

    def prompt(self, text: str, config: RunConfig) -> Tokens:
        return self._prompts([text], config, self._positions(config))[0]

    @abstractmethod
    def _encode(self, text: str, config: RunConfig) -> Tokens: ...

    @abstractmethod
    def _should_end(self, config: RunConfig) -> bool:
        """Whether a text that just stops has been cut short."""

    def _positions(self, config: RunConfig) -> int:
        folder = self._folder
        trained = max(folder.details.get("max_length", 0), folder.config.network.max_positions)
        folder.check_length(positions := config.data.max_length or trained)
        return positions

    def _writer(self, config: RunConfig) -> TextGenerator:
        ratio = self._folder.details.get("length_ratio", 1.0)
        return TextGenerator(self._folder, self.module, self._positions(config), ratio)

    def _prompts(self, texts: Sequence[str], config: RunConfig, positions: int) -> list[Tokens]:
        folder, prompts = self._folder, [self._encode(text, config) for text in texts]
        for index, (text, prompt) in enumerate(zip(texts, prompts, strict=True)):
            if not prompt:
                raise BadText(index, text, "is empty.\nGive the model something to go on from.")
            if len(prompt) > positions == config.data.max_length:
                problem = f"has {len(prompt):,} tokens, but data.max_length is {positions:,}."
                raise BadText(index, text, f"{problem}\nShorten it, or raise that.")
            if len(prompt) > positions:
                problem = f"has {len(prompt):,} tokens, but {folder.name} reads {positions:,}"
                raise BadText(index, text, f"{problem} positions.\n{_for_more(folder)}")
            folder.check_id(max(prompt))
        unknown = folder.tokenizer.unknown_id
        if unknown not in folder.end_ids:
            count = sum(unknown in prompt for prompt in prompts)
            console.warn_of(count, "text(s) hold something that is not in the vocabulary.")
        return prompts

    def _texts(
        self, writer: TextGenerator, prompts: Sequence[Tokens], config: RunConfig
    ) -> list[str]:
        results = writer.results(prompts, config.decode)
        self._warn_of_cuts(writer, prompts, results, config)
        return writer.texts(prompts, results)

    def _warn_of_cuts(
        self,
        writer: TextGenerator,
        prompts: Sequence[Tokens],
        results: Sequence[Tokens],
        config: RunConfig,
    ) -> None:
        pairs = zip(prompts, results, strict=True)
        cut = [len(new) for prompt, new in pairs if writer.was_cut(prompt, new, config.decode)]
        if not (cut and self._should_end(config)):
            return
        if self._folder.config.family == "encoder-decoder" and max(cut) == writer.positions:
            console.warn_of(len(cut), f"text(s) had not ended within the {max(cut)} positions.")
        elif not config.decode.max_new_tokens:
            console.warn_of(len(cut), "text(s) had not ended. For more, set decode.max_new_tokens.")


def _for_more(folder: ModelSpec) -> str:
    if folder.config.network.has_last_position:
        return "Shorten it."
    return "Shorten it, or go beyond its training with data.max_length."
