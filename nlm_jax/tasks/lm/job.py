"""Training a decoder to continue text."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.models import Decoder
from nlm_jax.models.cost import training_flops
from nlm_jax.tasks.base.job import NOTHING_HELD_OUT, Defaults, EvalResults
from nlm_jax.tasks.base.mixture import Mixture
from nlm_jax.tasks.base.plain_text import Corpora, Part, read_corpora
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import Task
from nlm_jax.tasks.generative.job import GenerativeJob
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.lm.tokenising import tokenised
from nlm_jax.tasks.lm.windows import (
    METRICS,
    Windows,
    length_for,
    metrics,
    nothing_in,
    unigram_loss,
    windows_of,
)
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.tokenizer import Framing
from nlm_jax.tokenizers.words import numerals
from nlm_jax.training.tracking import Work

SAMPLES = 4
SAMPLE_PROMPT = 16  # tokens


class LanguageModelJob(GenerativeJob):
    metric_names: Sequence[str] = METRICS
    mixture: Mixture
    train: Windows

    def __init__(self, task: Task, config: RunConfig, begun: Begun) -> None:
        self.task, corpora = task, read_corpora(task, config.data)
        self.fingerprints, self.columns = corpora.fingerprints, corpora.columns
        self.loss_on = _loss_on(corpora, config)
        super().__init__(config, self.open(config, corpora, begun))
        start = self.start
        self.fingerprints["model.name"] = start.fingerprint()
        self.has_replies = any(corpus.has_chats for corpus, _ in corpora.trained_on)
        self.has_chats = self.has_replies and start.tokenizer.has_chat_template
        # A base model's template may close a reply with a token that it does not yet stop at.
        if self.has_chats and start.tokenizer.reply_end_id not in (None, *start.stop_ids):
            self.start = start.with_stop_ids([*start.stop_ids, start.tokenizer.reply_end_id])

        trained_on, held_out = ([(p.corpus, self.tokenised(p)) for p in ps] for ps in corpora[:2])
        if not config.data.max_length:
            most, begun_with = start.config.network.max_positions, (begun.stored or {}).get("data")
            whole = length_for([*trained_on, *held_out], self.max_length, most)
            self.max_length = begun_with["max_length"] if begun_with and self.has_replies else whole
        self.sources = [windows_of(*part, self.max_length, begun.format < 3) for part in trained_on]
        self.held_out = [windows_of(*part, self.max_length) for part in held_out]
        for (corpus, _), windows in zip(trained_on, self.sources, strict=True):
            if not windows.sizes.size:
                raise NlmError(nothing_in(corpus, "learn from"))
        self.mixture = Mixture(corpora, [each.sizes for each in self.sources], config, begun)
        self.train = Windows([cut for windows in self.sources for cut in windows.cuts])
        self.sizes = self.train.sizes
        self.warn_of_unknowns([cut.file for cut in self.train.cuts])

    def open(self, config: RunConfig, corpora: Corpora, begun: Begun) -> ModelSpec:
        every = [corpus for corpus, _ in (*corpora.trained_on, *corpora.held_out)]
        of_ids = [corpus for corpus in every if corpus.has_ids]

        def numbered() -> Tokenizer:
            if len(of_ids) < len(every) or config.tokenizer.name:
                raise NlmError(
                    f"{of_ids[0].source} holds token ids, which a new tokenizer would not share.\n"
                    "Set tokenizer.name to the folder or hub name of the one that made them."
                )
            console.warn(
                "With no tokenizer.name, the model reads and writes ids as numbers, as in '7 12'."
            )
            largest, asked = max(c.largest_id for c in of_ids), config.tokenizer.vocab_size or 0
            return numerals(max(largest + 1, asked - 1))

        # A stream has one start, so a start token would be all but unknown to the model.
        has_documents = any(not c.has_ids and c.has_records for c, _ in corpora.trained_on)
        framing: Framing = "start" if has_documents else "none"
        untrained = numbered if of_ids else None
        return open_start(self.task, config, corpora.texts(), framing, begun, None, untrained)

    def tokenised(self, part: Part) -> list[TokenFile]:
        return tokenised(*part, self.start, self.loss_on)

    def describe(self) -> list[str]:
        def line(name: str, sizes: np.ndarray) -> str:
            windows = f"{len(sizes):,} window(s) of up to {self.max_length}"
            return f"{name} on {sizes.sum():,} tokens, in {windows}"

        lines = [line("Training", self.sizes), *self.mixture.describe()]
        if self.loss_on == "assistant":
            lines.append("  The loss is on the assistant's tokens.")
        held_out = np.concatenate([windows.sizes for windows in self.held_out])
        return [*lines, line("Evaluation", held_out) if held_out.size else NOTHING_HELD_OUT]

    def advice(self, config: RunConfig) -> Defaults:
        tokens, width = 1024 if self.start.is_trained else 2048, self.start.config.network.width
        settings: dict[str, Any] = {
            "train.batch_size": min(
                max(4, round(tokens / self.mixture.mean_size)), len(self.sizes)
            ),
            "train.label_smoothing": 0.0,
            "train.patience": 0,
            "optim.beta2": 0.99,
            "optim.lr": (0.05 if self.start.is_trained else 0.4) / max(width, 128),
        }
        if "train.loss_on" in self.task.settings:
            settings["train.loss_on"] = self.loss_on
        if self.start.is_trained:
            return Defaults(settings, fewest_steps=100, epochs=(1, 5))
        return Defaults(settings, fewest_steps=1000, epochs=(1, 100))

    def work(self) -> Work:
        tokens = self.mixture.mean_size
        return Work(tokens, training_flops(self.start.config.network, tokens))

    def evaluate(self, model: Decoder) -> dict[str, float]:
        return self._over_sources(lambda windows: mean_loss(model, windows, self.mesh))

    @cached_property
    def _scored_tokens(self) -> list[int]:
        size = self.start.config.network.vocab_size
        return [windows.scored_tokens(size) for windows in self.held_out]

    def _over_sources(self, loss: Callable[[Windows], float]) -> dict[str, float]:
        each = zip(self.held_out, self._scored_tokens, strict=True)
        scores = [metrics(loss(windows)) if tokens else {} for windows, tokens in each]
        return self.mixture.combined(scores, self._scored_tokens)

    def save(self, path: Path, model: Decoder) -> None:
        details = {"task": self.task.name, "text": self.columns.text, "max_length": self.max_length}
        of_chats = {"loss_on": self.loss_on} if self.has_replies else {}
        self.export(path, model, details | {"chat": self.has_chats} | of_chats)

    def score(self, saved: Decoder, examples: int) -> EvalResults:
        cost = self.cost(saved, examples) | self.mixture.results(self.order(self.config), examples)
        if not (results := self.evaluate(saved)):
            return EvalResults(cost, {})
        size = max(self.start.tokenizer.vocab_size, self.start.config.network.vocab_size)
        counts = self.mixture.token_counts([windows.counts(size) for windows in self.sources])
        baseline = self._over_sources(partial(unigram_loss, counts))
        guess = "ignores the context, and goes by how common each token is in training"
        return EvalResults(
            results | {"baseline": baseline} | cost, {"baseline": guess} | self.samples(saved)
        )

    def samples(self, saved: Decoder) -> dict[str, Any]:
        held_out, prompts = Windows([cut for some in self.held_out for cut in some.cuts]), []
        for window in range(0, len(held_out.sizes), -(-len(held_out.sizes) // SAMPLES)):
            ids, scored = held_out.read(window)
            # A conversation's prompt is all that comes before its first reply.
            usual = min(SAMPLE_PROMPT, (len(ids) + 1) // 2)
            prompts.append(ids[: scored.argmax() or usual].tolist())
        writer = TextGenerator(
            self.start, saved, max(self.max_length, self.start.config.network.max_positions)
        )
        continuations = writer.texts(prompts, writer.results(prompts, self.config.decode))
        return {
            "sample_columns": ("held-out text", "the model goes on"),
            "samples": list(
                zip(map(self.start.tokenizer.decode, prompts), continuations, strict=True)
            ),
        }


def _loss_on(corpora: Corpora, config: RunConfig) -> str:
    chats = [c for c, _ in (*corpora.trained_on, *corpora.held_out) if c.has_chats]
    if config.model.name is None and not all(corpus.has_completions for corpus in chats):
        raise NlmError(
            f"{chats[0].source} holds conversations, which need a model with a chat template.\n"
            "Give one, as in --model HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if config.train.loss_on == "assistant" and not chats:
        raise NlmError(
            "The data has no conversations, and so no assistant.\nLeave out train.loss_on."
        )
    return config.train.loss_on or ("assistant" if chats else "all")
