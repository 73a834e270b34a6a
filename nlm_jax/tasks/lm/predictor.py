"""A language model at work."""

from typing import Any

import numpy as np
import scipy.special

from nlm_jax import console
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply
from nlm_jax.data.layouts.choices import holds_choices, read_choices
from nlm_jax.data.layouts.corpus import read_any_corpus
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import BadText, NlmError
from nlm_jax.inference.scoring import Scored
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.tasks.base.job import announced
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.generative.predictor import GenerativePredictor
from nlm_jax.tasks.lm.tokenising import tokenised
from nlm_jax.tasks.lm.windows import length_for, metrics, nothing_in, windows_of

LONGEST_SCORING_WINDOW = 1024  # of a published model, whose positions may run to millions


class LanguageModelPredictor(GenerativePredictor):
    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        _refuse_a_prefix(config)
        if holds_choices(source, config.data):
            return self._choose(source, config)
        folder, network = self._folder, self._folder.config.network
        corpus = announced(read_any_corpus(source, config.data, folder.columns))
        # A model of format 1 that was trained on conversations had a loss on every token.
        trained = folder.details.get(
            "loss_on", "all" if folder.details.get("chat") else "assistant"
        )
        files = tokenised(corpus, corpus.whole, folder, loss_on := config.train.loss_on or trained)
        usual = folder.details.get("max_length", min(network.max_positions, LONGEST_SCORING_WINDOW))
        length = config.data.max_length or length_for(
            [(corpus, files)], usual, network.max_positions
        )
        folder.check_length(length)
        windows = windows_of(corpus, files, length)
        if not (tokens := windows.scored_tokens(network.vocab_size)):
            raise NlmError(nothing_in(corpus, "score"))
        is_replies = corpus.has_chats and loss_on == "assistant"
        console.say(
            "  scored on the assistant's tokens"
            if is_replies
            else f"  scored in windows of {length} tokens"
        )
        return metrics(mean_loss(self.module, windows, self._mesh)) | {"tokens": tokens}

    def _choose(self, source: Source, config: RunConfig) -> dict[str, Any]:
        """The likeliest choice is the answer. `accuracy_norm` first divides by their lengths."""
        examples = announced(read_choices(source, config.data)).examples
        space = "" if _asks_for_chat(config) else " "
        pairs = [(e.texts[0], space + choice) for e in examples for choice in e.texts[1:]]
        ends = np.cumsum([len(example.texts) - 1 for example in examples])
        try:
            scores = np.split(self.score(pairs, config), ends[:-1])
        except BadText as error:
            example = examples[ends.searchsorted(error.index, "right")]
            raise NlmError(f"{example.path}, line {example.line}: {error.problem}") from None
        found = [
            [
                sums.argmax() == example.label,
                (sums / [len(choice) for choice in example.texts[1:]]).argmax() == example.label,
                -scipy.special.log_softmax(sums)[example.label],
            ]
            for sums, example in zip(scores, examples, strict=True)
        ]
        means = zip(("accuracy", "accuracy_norm", "loss"), np.mean(found, 0).tolist(), strict=True)
        return dict(means) | {"rows": len(examples)}

    def _scored(self, prompt: Any, continuation: str, config: RunConfig) -> Scored:
        """The two are tokenised as the one text that they make, where that keeps them apart."""
        _refuse_a_prefix(config)
        tokenizer, plain = self._folder.tokenizer, apply(config, {"decode.chat": False})
        if not isinstance(prompt, str) or _asks_for_chat(config):
            prompt = tokenizer.chat(
                _messages(prompt, config) if isinstance(prompt, str) else prompt
            )
            before: Tokens = []
        else:
            before = tokenizer.frame[0] if prompt.strip() else self._encode("", plain)
        texts = prompt + continuation, prompt, prompt.rstrip(" ")
        whole, *contexts = tokenizer.encode_bare(texts)
        before = [] if whole[: len(before)] == before else before  # It may be written out.
        # A space at the prompt's end belongs to the next word's token.
        for context in contexts:
            if whole[: len(context)] == context:
                return Scored(before + context, whole[len(context) :])
        return Scored(before + contexts[0], tokenizer.encode_bare([continuation])[0])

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
        _refuse_a_prefix(config)
        if self._chats(config):
            return tokenizer.encode_bare([tokenizer.chat(_messages(text, config))])[0]
        # GPT-2's texts begin after the end of another. A model of one stream has seen no beginning.
        beginning = (
            self._folder.end_ids[:1] if tokenizer.start_id in (None, tokenizer.end_id) else []
        )
        start, ids = tokenizer.frame[0], tokenizer.encode(text)
        if ids[: 2 * len(start)] == 2 * start:  # a laid-out conversation has its own start token
            ids = ids[len(start) :]
        return ids or beginning


def _refuse_a_prefix(config: RunConfig) -> None:
    if config.data.prefix:
        raise NlmError("data.prefix is for translate, not lm.\nPut it in the prompt.")


def _asks_for_chat(config: RunConfig) -> bool:
    return bool(config.decode.system) if config.decode.chat is None else config.decode.chat


def _messages(text: str, config: RunConfig) -> list[dict[str, str]]:
    turns = {"system": config.decode.system, "user": text}
    return [{"role": role, "content": c} for role, c in turns.items() if c is not None]
