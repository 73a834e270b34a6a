"""Language modelling: a decoder learns to continue text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.layouts.choices import holds_choices, read_choices
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.corpus import read_any_corpus
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.token_ids import TokenArrays
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import BadText, NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.scoring import log_probabilities
from nlm_jax.inference.text_generator import TextGenerator, checked_prompts, most_positions
from nlm_jax.models import next_token_loss
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks import next_token
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.corpora import Corpora, corpus_summary, read_corpora
from nlm_jax.tasks.lm import prompts, training
from nlm_jax.tasks.lm.tokenising import tokenised
from nlm_jax.tasks.lm.training import HeldOut, WindowData
from nlm_jax.tasks.lm.windows import joined, length_for, metrics, nothing_in, windows_of
from nlm_jax.tasks.task import (
    Defaults,
    EvalResults,
    LoadedModel,
    Metrics,
    Prediction,
    Summary,
    Task,
    announced,
    refuse_pairs,
)
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.tokenizer import Framing
from nlm_jax.tokenizers.training import numerals
from nlm_jax.training.interface import Batch

SHOWN_IDS = 20
SAMPLES = 4
SAMPLE_PROMPT = 16  # tokens
LONGEST_SCORING_WINDOW = 1024  # of a published model, whose positions may run to millions


@dataclass(frozen=True)
class LanguageModelling(Task):
    name: ClassVar = "lm"
    purpose: ClassVar = "continue text"
    family: ClassVar = "decoder"
    default_model: ClassVar = "llama-tiny"
    optimizer_from_scratch: ClassVar = "muon"
    settings: ClassVar = (*next_token.NEXT_TOKEN_SETTINGS, "data.weights", "train.loss_on")
    inference_settings: ClassVar = ("decode.",)
    input_layout: ClassVar = next_token.PromptRows()

    smoothing: float = 0.0

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Any:
        return read_any_corpus(source, options, usual)

    def summary(self, reading: Any) -> Summary:
        if not isinstance(reading, TokenArrays):
            return corpus_summary(reading)
        return Summary(
            {"text": str(file.ids[start : start + min(length, SHOWN_IDS)].tolist()), "label": None}
            for file in reading.files
            for start, length in zip(file.starts, file.lengths, strict=True)
        )

    def prepare(self, config: RunConfig, resume: ResumeState) -> WindowData:
        corpora = read_corpora(self, config.data)
        loss_on = _loss_on(corpora, config)
        spec = self._base_model(corpora, config, resume)
        length = next_token.training_length(spec, config)
        spec = next_token.ready_to_train(spec, config)
        has_replies = any(corpus.has_chats for corpus, _ in corpora.trained_on)
        has_chats = has_replies and spec.tokenizer.has_chat_template
        # A base model's template may close a reply with a token that it does not yet stop at.
        if has_chats and spec.tokenizer.reply_end_id not in (None, *spec.stop_ids):
            spec = spec.with_stop_ids([*spec.stop_ids, spec.tokenizer.reply_end_id])

        trained_on = [(part.corpus, tokenised(*part, spec, loss_on)) for part in corpora.trained_on]
        unseen = [(part.corpus, tokenised(*part, spec, loss_on)) for part in corpora.held_out]
        if not config.data.max_length:
            length = length_for([*trained_on, *unseen], length, spec.network.max_positions)
            if resume.stored and has_replies:
                length = resume.stored["data"]["max_length"]
        only_whole = not resume.windows_long_conversations
        sources = [windows_of(corpus, files, length, only_whole) for corpus, files in trained_on]
        held_out = [windows_of(corpus, files, length) for corpus, files in unseen]

        data = training.window_data(
            self, spec, corpora, sources, held_out, length, config, resume, loss_on
        )
        details = {**data.details, "chat": has_chats}
        if has_replies:
            details["loss_on"] = loss_on
        return replace(data, details=details, settings={"train.loss_on": loss_on})

    def defaults(self, data: WindowData, config: RunConfig) -> Defaults:
        scale = 0.05 if data.spec.is_trained else 0.4
        return training.window_defaults(data, lr=scale / max(data.spec.network.width, 128))

    def for_run(self, config: RunConfig) -> Self:
        return replace(self, smoothing=config.train.label_smoothing or 0.0)

    def build(self, spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        return hub.build_generator(spec, network, mesh, seed)

    def loss(
        self, module: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return next_token_loss(module, batch, key, self.smoothing)

    def logit_share(self, config: TrainConfig) -> float:
        return 1.0

    def evaluate(self, model: LoadedModel, rows: HeldOut) -> Metrics:
        return rows.scores(partial(next_token.mean_loss, model))

    def results(self, model: LoadedModel, data: WindowData, examples: int) -> EvalResults:
        found = training.window_results(model, data, examples)
        if "baseline" not in found.results:
            return found
        return found._replace(for_report=found.for_report | _samples(model, data))

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        refuse_pairs(model.spec, examples)
        texts = [text for (text,) in examples]
        return _generator(model).predict(_prompts(model, texts), model.config.decode)

    def prompt(self, model: LoadedModel, text: str) -> Tokens:
        return _prompts(model, [text])[0]

    def stream(self, model: LoadedModel, text: str) -> Iterator[str]:
        yield from _generator(model).stream(self.prompt(model, text), model.config.decode)

    def score(
        self, model: LoadedModel, pairs: Sequence[tuple[Any, str]]
    ) -> Float[np.ndarray, " pairs"]:
        spec, module, mesh, config = model
        positions = most_positions(spec, config)
        examples = [prompts.scored_tokens(spec, prompt, text, config) for prompt, text in pairs]
        return log_probabilities(spec, module, mesh, examples, positions)

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, _, _, config = model
        prompts.refuse_a_prefix(config)
        if holds_choices(source, config.data):
            return self._evaluate_choices(model, source)
        corpus = announced(self.read(source, config.data, spec.columns))
        # A model of format 1 that was trained on conversations had a loss on every token.
        trained = spec.details.get("loss_on", "all" if spec.details.get("chat") else "assistant")
        loss_on = config.train.loss_on or trained
        files = tokenised(corpus, corpus.whole, spec, loss_on)
        positions = spec.network.max_positions
        usual = spec.details.get("max_length", min(positions, LONGEST_SCORING_WINDOW))
        length = config.data.max_length or length_for([(corpus, files)], usual, positions)
        spec.check_length(length)
        windows = windows_of(corpus, files, length)
        if not (tokens := windows.scored_tokens()):
            raise NlmError(nothing_in(corpus, "score"))
        if corpus.has_chats and loss_on == "assistant":
            console.say("  scored on the assistant's tokens")
        else:
            console.say(f"  scored in windows of {length} tokens")
        return metrics(next_token.mean_loss(model, windows)) | {"tokens": tokens}

    def warm_up(self, model: LoadedModel) -> None:
        _generator(model).warm_up(model.config.decode)

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterable[str]:
        return next_token.format_texts(examples, predictions)

    def _base_model(self, corpora: Corpora, config: RunConfig, resume: ResumeState) -> ModelSpec:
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
            largest = max(corpus.largest_id for corpus in of_ids)
            return numerals(max(largest + 1, (config.tokenizer.vocab_size or 0) - 1))

        # A stream has one start, so a start token would be all but unknown to the model.
        has_documents = any(not c.has_ids and c.has_records for c, _ in corpora.trained_on)
        framing: Framing = "start" if has_documents else "none"
        untrained = numbered if of_ids else None
        return base_model(self, config, corpora.texts(), framing, resume, untrained=untrained)

    def _evaluate_choices(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        """Take the likeliest choice as the answer. `accuracy_norm` divides by their lengths."""
        examples = announced(read_choices(source, model.config.data)).examples
        space = "" if prompts.asks_for_chat(model.config.decode) else " "
        pairs = [(e.texts[0], space + choice) for e in examples for choice in e.texts[1:]]
        ends = np.cumsum([len(example.texts) - 1 for example in examples])
        try:
            scores = np.split(self.score(model, pairs), ends[:-1])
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


def _loss_on(corpora: Corpora, config: RunConfig) -> str:
    """Return whose tokens have a loss, and refuse conversations that no model can lay out."""
    chats = [c for c, _ in (*corpora.trained_on, *corpora.held_out) if c.has_chats]
    has_default_model = config.model.name is None and config.code.tokenizer is None
    if has_default_model and not all(corpus.has_completions for corpus in chats):
        raise NlmError(
            f"{chats[0].source} holds conversations, which need a model with a chat template.\n"
            "Give one, as in --model HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if config.train.loss_on == "assistant" and not chats:
        raise NlmError(
            "The data has no conversations, and so no assistant.\nLeave out train.loss_on."
        )
    return config.train.loss_on or ("assistant" if chats else "all")


def _samples(model: LoadedModel, data: WindowData) -> dict[str, Any]:
    """Continue the starts of a few held-out windows, for the report."""
    held_out = joined(data.held_out.sources)
    starts = []
    for window in range(0, len(held_out.sizes), -(-len(held_out.sizes) // SAMPLES)):
        ids, scored = held_out.read(window)
        # A conversation's prompt is all that comes before its first reply.
        usual = min(SAMPLE_PROMPT, (len(ids) + 1) // 2)
        starts.append(ids[: scored.argmax() or usual].tolist())
    positions = max(data.max_length, data.spec.network.max_positions)
    new = TextGenerator(data.spec, model.module, positions).texts(starts, model.config.decode)
    return {
        "sample_columns": ("held-out text", "the model goes on"),
        "samples": list(zip(map(data.spec.tokenizer.decode, starts), new, strict=True)),
    }


def _prompts(model: LoadedModel, texts: Sequence[str]) -> list[Tokens]:
    tokens = [prompts.prompt_tokens(model.spec, text, model.config) for text in texts]
    return checked_prompts(model.spec, texts, tokens, model.config)


def _generator(model: LoadedModel) -> TextGenerator:
    spec, module, _, config = model
    chats = prompts.chats(spec, config.decode)
    is_assumed = chats and config.decode.chat is None
    if is_assumed and spec.tokenizer.reply_end_id not in (None, *spec.stop_ids):
        console.warn(
            f"{spec.name} has a chat template, but does not stop where a reply ends, so it "
            "may be a base model. To continue a text as it is, set decode.chat=false."
        )
    return TextGenerator(spec, module, most_positions(spec, config), warns_of_cuts=chats)


TASK = LanguageModelling()
