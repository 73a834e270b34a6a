"""Language modelling: a decoder learns to continue text."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from nlm_jax import console
from nlm_jax.config.run import DataConfig, DecodeConfig, RunConfig, Source
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.layouts.choices import holds_choices
from nlm_jax.data.layouts.corpus import read_any_corpus
from nlm_jax.data.layouts.token_ids import TokenArrays
from nlm_jax.data.reading import Columns
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.scoring import Scored
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.tasks.corpora import Corpora, MixedData, corpus_summary
from nlm_jax.tasks.lm import windows
from nlm_jax.tasks.lm.choices import evaluate_choices
from nlm_jax.tasks.lm.tokenising import tokenised
from nlm_jax.tasks.lm.windows import SourceText, joined, length_for, nothing_in, windows_of
from nlm_jax.tasks.next_token import NEXT_TOKEN_SETTINGS, PromptRows, WritingTask, ready_to_train
from nlm_jax.tasks.task import Defaults, EvalResults, LoadedModel, Summary, announced
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.tokenizer import Framing
from nlm_jax.tokenizers.training import numerals

SHOWN_IDS = 20
# These were chosen on a part of Shakespeare's training text, as in experiments/modern_gpt.py.
WITH_NORMUON: dict[str, Any] = {"optim.warmup": 0.02, "optim.weight_decay": 0.1}
WITH_NORMUON["optim.lr_factors"] = {"embeddings.tokens|scale": 3}
SAMPLES = 4
SAMPLE_PROMPT = 16  # tokens
LONGEST_SCORING_WINDOW = 1024  # of a published model, whose positions may run to millions


@dataclass(frozen=True)
class LanguageModelling(WritingTask):
    name: ClassVar = "lm"
    purpose: ClassVar = "continue text"
    family: ClassVar = "decoder"
    default_model: ClassVar = "modern-tiny"
    optimizer_from_scratch: ClassVar = "normuon"
    settings: ClassVar = (
        *NEXT_TOKEN_SETTINGS,
        *("data.weights", "train.loss_on", "eval.shots", "eval.shots_from", "eval.seed"),
    )
    input_layout: ClassVar = PromptRows()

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

    def check_settings(self, config: RunConfig) -> None:
        if config.eval.shots or config.eval.shots_from:
            raise NlmError("eval.shots is for nlm eval, on a file of choices.\nLeave it out here.")

    def prepare(self, config: RunConfig, resume: ResumeState) -> MixedData:
        corpora = Corpora(self, config, resume)
        loss_on = _loss_on(corpora, config)
        spec, length = ready_to_train(_base_model(corpora, config), config)
        has_replies = any(corpus.has_chats for corpus, _ in corpora.trained_on)
        has_chats = has_replies and spec.tokenizer.has_chat_template
        # A base model's template may close a reply with a token that it does not yet stop at.
        if has_chats and spec.tokenizer.reply_end_id not in (None, *spec.stop_ids):
            spec = spec.with_stop_ids([*spec.stop_ids, spec.tokenizer.reply_end_id])

        trained_on, unseen = (
            [(SourceText(*part, spec.tokenizer), tokenised(*part, spec, loss_on)) for part in parts]
            for parts in (corpora.trained_on, corpora.held_out)
        )
        if not config.data.max_length:
            length = length_for([*trained_on, *unseen], length, spec.network.max_positions)
            if resume.stored and has_replies:
                length = resume.stored["data"]["max_length"]
        only_whole = not resume.windows_long_conversations
        sources = [windows_of(text, files, length, only_whole) for text, files in trained_on]
        held_out = [windows_of(text, files, length) for text, files in unseen]

        data = windows.window_data(corpora, spec, sources, held_out, length)
        notes = list(data.notes)
        if loss_on == "assistant":
            notes.insert(-1, "  The loss is on the assistant's tokens.")
        details = {**data.details, "chat": has_chats}
        if has_replies:
            details["loss_on"] = loss_on
        return replace(data, details=details, notes=notes, settings={"train.loss_on": loss_on})

    def defaults(self, data: MixedData, config: RunConfig) -> Defaults:
        width = max(data.spec.network.width, 128)
        if data.spec.is_trained or config.code.module or config.optim.name != "normuon":
            return windows.window_defaults(data, lr=(0.05 if data.spec.is_trained else 0.4) / width)
        usual = windows.window_defaults(data, lr=0.7 / width)
        return usual._replace(settings=usual.settings | WITH_NORMUON)

    def results(self, model: LoadedModel, data: MixedData, examples: int) -> EvalResults:
        found = windows.window_results(model, data, examples)
        if "baseline" not in found.results:
            return found
        return found._replace(for_report=found.for_report | _samples(model, data))

    def prompt_tokens(self, model: LoadedModel, text: str) -> Tokens:
        """Tokenise a text to continue, or lay it out as a message to reply to."""
        spec, _, _, config = model
        _refuse_a_prefix(config)
        if not _chats(spec, config.decode):
            return _plain_tokens(spec, text)
        return spec.tokenizer.encode_bare([spec.tokenizer.chat(_messages(text, config.decode))])[0]

    def scored_tokens(self, model: LoadedModel, prompt: Any, continuation: str) -> Scored:
        """Tokenise the two as the one text that they make, where that keeps them apart."""
        spec, _, _, config = model
        _refuse_a_prefix(config)
        tokenizer = spec.tokenizer
        before: Tokens = []
        if not isinstance(prompt, str):
            text = tokenizer.chat(prompt)
        elif _asks_for_chat(config.decode):
            text = tokenizer.chat(_messages(prompt, config.decode))
        else:
            text = prompt
            before = tokenizer.frame[0] if text.strip() else _plain_tokens(spec, "")
        # A space at the prompt's end belongs to the next word's token.
        whole, *contexts = tokenizer.encode_bare([text + continuation, text, text.rstrip(" ")])
        if whole[: len(before)] == before:  # The start token is written out.
            before = []
        for context in contexts:
            if whole[: len(context)] == context:
                return Scored(prompt, before + context, whole[len(context) :])
        return Scored(prompt, before + contexts[0], tokenizer.encode_bare([continuation])[0])

    def generator(self, model: LoadedModel) -> TextGenerator:
        spec, decode = model.spec, model.config.decode
        chats = _chats(spec, decode)
        is_assumed = chats and decode.chat is None
        if is_assumed and spec.tokenizer.reply_end_id not in (None, *spec.stop_ids):
            console.warn(
                f"{spec.name} has a chat template, but does not stop where a reply ends, so it "
                "may be a base model. To continue a text as it is, set decode.chat=false."
            )
        return replace(super().generator(model), warns_of_cuts=chats)

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, _, _, config = model
        _refuse_a_prefix(config)
        if holds_choices(source, config.data):
            return evaluate_choices(self, model, source, _asks_for_chat(config.decode))
        if config.eval.shots or config.eval.shots_from:
            raise NlmError(
                f"eval.shots is for questions with choices, which {source} lacks.\nLeave it out."
            )
        corpus = announced(self.read(source, config.data, spec.columns))
        # A model of format 1 that was trained on conversations had a loss on every token.
        trained = spec.details.get("loss_on", "all" if spec.details.get("chat") else "assistant")
        loss_on = config.train.loss_on or trained
        files = tokenised(corpus, corpus.whole, spec, loss_on)
        positions = spec.network.max_positions
        usual = spec.details.get("max_length", min(positions, LONGEST_SCORING_WINDOW))
        text = SourceText(corpus, corpus.whole, spec.tokenizer)
        length = config.data.max_length or length_for([(text, files)], usual, positions)
        spec.check_length(length)
        rows = windows_of(text, files, length)
        if not rows.scored_tokens:
            raise NlmError(nothing_in(corpus, "score"))
        if corpus.has_chats and loss_on == "assistant":
            console.say("  scored on the assistant's tokens")
        else:
            console.say(f"  scored in windows of {length} tokens")
        return rows.metrics(model) | {"tokens": rows.scored_tokens}


def _base_model(corpora: Corpora, config: RunConfig) -> ModelSpec:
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
    return corpora.base_model(framing, untrained=numbered if of_ids else None)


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


def _samples(model: LoadedModel, data: MixedData) -> dict[str, Any]:
    """Continue the starts of a few held-out windows, for the report."""
    held_out = joined(data.mixture.held_out)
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


def _chats(spec: ModelSpec, config: DecodeConfig) -> bool:
    """Say whether a prompt is a message: as asked, or as the model was trained."""
    usually = spec.details.get("chat", spec.tokenizer.has_chat_template)
    return bool(usually or config.system) if config.chat is None else config.chat


def _asks_for_chat(config: DecodeConfig) -> bool:
    """Say whether the settings alone make a prompt a message."""
    return bool(config.system) if config.chat is None else config.chat


def _refuse_a_prefix(config: RunConfig) -> None:
    if config.data.prefix:
        raise NlmError("data.prefix is for translate, not lm.\nPut it in the prompt.")


def _plain_tokens(spec: ModelSpec, text: str) -> Tokens:
    tokenizer = spec.tokenizer
    start = tokenizer.frame[0]
    ids = tokenizer.encode(text)
    if ids[: 2 * len(start)] == 2 * start:  # A laid-out conversation has its own start token.
        ids = ids[len(start) :]
    # GPT-2's texts begin after the end of another. A model of one stream has seen no beginning.
    beginning = spec.end_ids[:1] if tokenizer.start_id in (None, tokenizer.end_id) else []
    return ids or beginning


def _messages(text: str, config: DecodeConfig) -> list[dict[str, str]]:
    turns = {"system": config.system, "user": text}
    return [{"role": role, "content": c} for role, c in turns.items() if c is not None]


TASK = LanguageModelling()
