"""A language model at work."""

from typing import Any

from nlm_jax import console
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.corpus import read_corpus
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.generative.predictor import GenerativePredictor
from nlm_jax.tasks.generative.text_generator import TextGenerator
from nlm_jax.tasks.lm.windows import Windows, metrics, tokenised, warn_of_cut_conversations

LONGEST_SCORING_WINDOW = 1024  # of a published model, whose positions may run to millions


class LanguageModelPredictor(GenerativePredictor):
    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder = self._folder
        corpus = read_corpus(source, config.data, folder.columns, chats=True)
        console.say(corpus.describe())
        usual = min(folder.config.network.max_positions, LONGEST_SCORING_WINDOW)
        folder.check_length(
            length := config.data.max_length or folder.details.get("max_length", usual)
        )
        windows = Windows(tokenised(corpus, range(corpus.characters), folder), length)
        if not windows.sizes.size:
            raise NlmError(f"{corpus.source} has no two tokens in a row to score.\nGive more text.")
        console.say(f"  scored in windows of {length} tokens")
        warn_of_cut_conversations(corpus, windows.tokens, length)
        loss = mean_loss(self.module, windows, self._mesh)
        return metrics(loss) | {"tokens": int(windows.sizes.sum())}

    def _chats(self, config: RunConfig) -> bool:
        usually = self._folder.details.get("chat", self._folder.tokenizer.has_chat_template)
        asked = config.decode.chat
        return bool(usually or config.decode.system) if asked is None else asked

    _should_end = _chats

    def _writer(self, config: RunConfig) -> TextGenerator:
        folder = self._folder
        is_assumed = config.decode.chat is None and self._chats(config)
        if is_assumed and folder.tokenizer.reply_end_id not in (None, *folder.stop_ids):
            console.warn(
                f"{folder.name} has a chat template, but does not stop where a reply ends, so it "
                "may be a base model. To continue a text as it is, set decode.chat=false."
            )
        return super()._writer(config)

    def _encode(self, text: str, config: RunConfig) -> Tokens:
        tokenizer = self._folder.tokenizer
        if config.data.prefix:
            raise NlmError("data.prefix is for translate, not lm.\nPut it in the prompt.")
        if self._chats(config):
            turns = {"system": config.decode.system, "user": text}
            messages = [{"role": role, "content": c} for role, c in turns.items() if c is not None]
            return tokenizer.encode_bare([tokenizer.chat(messages)])[0]
        # GPT-2's texts begin after the end of another. A model of one stream has seen no beginning.
        beginning = (
            self._folder.end_ids[:1] if tokenizer.start_id in (None, tokenizer.end_id) else []
        )
        start, ids = tokenizer.frame[0], tokenizer.encode(text)
        if ids[: 2 * len(start)] == 2 * start:  # a laid-out conversation has its own start token
            ids = ids[len(start) :]
        return ids or beginning
