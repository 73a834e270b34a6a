"""Training a decoder to continue text."""

from collections.abc import Iterable, Sequence
from typing import Any

from nlm_jax.config.run import RunConfig
from nlm_jax.data.token_cache import TokenFile
from nlm_jax.errors import NlmError
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.models import Decoder
from nlm_jax.tasks.base.job import NOTHING_HELD_OUT, Advice, Findings
from nlm_jax.tasks.base.plain_text import Part, read_corpora
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import Task
from nlm_jax.tasks.generative.job import GenerativeJob
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.generative.text_generator import TextGenerator
from nlm_jax.tasks.lm.windows import (
    METRICS,
    Windows,
    metrics,
    tokenised,
    unigram_loss,
    warn_of_cut_conversations,
)
from nlm_jax.tokenizers.tokenizer import Framing
from nlm_jax.training.run_folder import RunFolder

SAMPLES = 4
SAMPLE_PROMPT = 16  # tokens


class LanguageModelJob(GenerativeJob):
    metric_names: Sequence[str] = METRICS
    train: Windows

    def __init__(self, task: Task, config: RunConfig, begun: Begun) -> None:
        self.task = task
        trained_on, held_out, self.fingerprints = read_corpora(task, config.data)
        self.corpus = corpus = trained_on.corpus
        if corpus.has_chats and config.model.name is None:
            raise NlmError(
                f"{corpus.source} holds conversations, which need a model with a chat template.\n"
                "Give one, as in --model HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        texts = (passage.text for passage in corpus.passages(trained_on.span))
        super().__init__(config, self.open(config, texts, begun))
        self.fingerprints["model.name"] = self.start.fingerprint()
        # A base model's template may close a reply with a token that it does not yet stop at.
        start = self.start
        if corpus.has_chats and (end := start.tokenizer.reply_end_id) not in (
            None,
            *start.stop_ids,
        ):
            start.generation["eos_token_id"] = [*start.stop_ids, end]
        self.train = Windows(self.tokenised(trained_on), self.max_length)
        self.held_out = Windows(self.tokenised(held_out), self.max_length)
        self.sizes = self.train.sizes
        self.warn_of_unknowns(self.train.tokens)
        for windows in (self.train, self.held_out):
            warn_of_cut_conversations(corpus, windows.tokens, self.max_length)
        if not self.train.sizes.size:
            raise NlmError(
                f"{corpus.source} has no two tokens in a row to learn from.\nGive more text."
            )

    def open(self, config: RunConfig, texts: Iterable[str], begun: Begun) -> Blueprint:
        # A stream has one start, so a start token would be all but unknown to the model.
        framing: Framing = "start" if self.corpus.has_records else "none"
        return open_start(self.task, config, texts, framing, begun)

    def tokenised(self, part: Part) -> TokenFile:
        return tokenised(*part, self.start)

    def describe(self) -> list[str]:
        lines = [
            f"{name} on {windows.sizes.sum():,} tokens, in {len(windows.sizes):,} window(s) of up "
            f"to {self.max_length}"
            for name, windows in (("Training", self.train), ("Evaluation", self.held_out))
            if windows.sizes.size
        ]
        return lines if self.held_out.sizes.size else [*lines, NOTHING_HELD_OUT]

    def advice(self, config: RunConfig) -> Advice:
        tokens, sizes = 1024 if self.start.is_trained else 2048, self.train.sizes
        settings = {
            "train.batch_size": min(max(4, round(tokens / sizes.mean())), len(sizes)),
            "train.label_smoothing": 0.0,
            "optim.beta2": 0.99,
            "optim.lr": (0.05 if self.start.is_trained else 0.4)
            / max(self.start.config.network.width, 128),
        }
        if self.start.is_trained:
            return Advice(settings, fewest_steps=100, epochs=(1, 5))
        return Advice(settings, fewest_steps=1000, epochs=(1, 100))

    def evaluate(self, model: Decoder) -> dict[str, float]:
        return (
            metrics(mean_loss(model, self.held_out, self.mesh)) if self.held_out.sizes.size else {}
        )

    def save(self, run: RunFolder, model: Decoder) -> None:
        details = {
            "task": self.task.name,
            "text": self.corpus.columns.text,
            "max_length": self.max_length,
        }
        self.export(run, model, details | {"chat": self.corpus.has_chats})

    def score(self, saved: Decoder, examples: int) -> Findings:
        results: dict[str, Any] = self.evaluate(saved)
        if not results:
            return Findings(self.cost(saved, examples), {})
        size = self.start.tokenizer.vocab_size
        unigram = unigram_loss(self.train.tokens, self.held_out.tokens, size)
        results |= {"baseline": metrics(unigram)} | self.cost(saved, examples)
        guess = "ignores the context, and goes by how common each token is in training"
        return Findings(results, {"baseline": guess} | self.samples(saved))

    def samples(self, saved: Decoder) -> dict[str, Any]:
        held_out, tokenizer = self.held_out, self.start.tokenizer
        chosen = range(0, len(held_out.sizes), -(-len(held_out.sizes) // SAMPLES))
        spans = (
            (held_out.starts[i], min(SAMPLE_PROMPT, held_out.sizes[i] // 2 + 1)) for i in chosen
        )
        prompts = [held_out.tokens.ids[start : start + size].tolist() for start, size in spans]
        writer = TextGenerator(self.start, saved, self.start.config.network.max_positions)
        continuations = writer.texts(prompts, writer.results(prompts, self.config.decode))
        return {
            "sample_columns": ("held-out text", "the model goes on"),
            "samples": list(zip(map(tokenizer.decode, prompts), continuations, strict=True)),
        }
