"""A translator at work."""

from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.layouts.pairs import read_pairs
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.inference.scoring import Scored
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.generative.predictor import GenerativePredictor
from nlm_jax.tasks.translate.translations import Translations, metrics, tokenised


class TranslationPredictor(GenerativePredictor):
    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder, writer = self._folder, self._writer(config)
        pairs = read_pairs(source, config.data, folder.columns)
        console.say(pairs.describe())
        tokens = tokenised(pairs, folder, folder.prefix(config.data.prefix), writer.positions)
        examples = Translations(tokens, np.ones(pairs.rows, bool))
        if cut := examples.at_limit(writer.positions):
            console.warn(f"{cut:,} pair(s) reach {writer.positions} tokens, and are cut there.")
        outputs = self._texts(writer, examples.sources(), config)
        references = [target for _, target in pairs.read()]
        scores = metrics(outputs, references, **vars(config.eval))
        return scores | {"loss": mean_loss(self.module, examples, self._mesh), "rows": pairs.rows}

    def target(self, source: Tokens, text: str | None, config: RunConfig) -> Tokens:
        """The tokens of a translation, to its end token. Without a text, the model's own."""
        if text is None:
            return self._writer(config).results([source], config.decode)[0]
        tokenizer, end = self._folder.tokenizer.for_targets, self._folder.end_ids[:1]
        return tokenizer.frame[0] + tokenizer.encode_bare([text])[0] + end

    def _scored(self, prompt: Any, continuation: str, config: RunConfig) -> Scored:
        if not isinstance(prompt, str):
            raise NlmError(f"{self._folder.name} does not read conversations.\nGive it a text.")
        source, start = self._encode(prompt, config), self._folder.config.network.start_id
        return Scored([start] * bool(source), self.target(source, continuation, config), source)

    def _should_end(self, config: RunConfig) -> bool:
        return True

    def _encode(self, text: str, config: RunConfig) -> Tokens:
        return self._folder.tokenizer.encode(self._folder.prefix(config.data.prefix) + text)
