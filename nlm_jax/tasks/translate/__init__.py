"""Translation: an encoder-decoder learns to turn one text into another."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig, Seq2SeqConfig
from nlm_jax.config.run import DataConfig, DecodeConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.formats import names
from nlm_jax.data.layouts.columns import Columns, choose_columns
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.pairs import Pairs, read_pairs
from nlm_jax.data.reading import Table
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.scoring import Scored, log_probabilities
from nlm_jax.inference.text_generator import TextGenerator, checked_prompts, most_positions
from nlm_jax.models import next_token_loss
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks import next_token
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.task import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Metrics,
    Prediction,
    Summary,
    Task,
    TrainingData,
    announced,
    refuse_pairs,
)
from nlm_jax.tasks.translate.translations import METRICS, Translations, metrics, tokenised
from nlm_jax.training.interface import Batch

SAMPLES = 20


class SourceRows(next_token.PromptRows):
    headings: ClassVar = names.OF_TRANSLATIONS

    def text_columns(self, table: Table, config: DataConfig, usual: Columns) -> tuple[str, ...]:
        found = super().text_columns(table, config, usual)
        if not (found or config.text) and len(table.columns) == 2:
            with suppress(NlmError):  # Unless one is a row number, they are a source and a target.
                (index,), _ = choose_columns(table, config, "target", usual)
                return (str(index + 1),)
        return found


class HeldOut(NamedTuple):
    """Pairs to score on, in tokens and in words, and how much a translation may take."""

    tokens: Translations
    texts: Sequence[tuple[str, str]]
    positions: int
    length_ratio: float


@dataclass(frozen=True)
class Translation(Task):
    name: ClassVar = "translate"
    family: ClassVar = "encoder-decoder"
    default_model: ClassVar = "transformer-tiny"
    settings: ClassVar = (
        *next_token.NEXT_TOKEN_SETTINGS,
        *("data.label", "data.prefix", "eval.lowercase", "eval.tokenize"),
    )
    inference_settings: ClassVar = ("decode.",)
    input_layout: ClassVar = SourceRows()

    smoothing: float = 0.0

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Pairs:
        return read_pairs(source, options, usual)

    def summary(self, reading: Pairs) -> Summary:
        return Summary({"text": text, "label": target} for text, target in reading.read())

    def prepare(self, config: RunConfig, resume: ResumeState) -> TrainingData:
        options = config.data
        pairs = others = announced(self.read(options.train or "", options))
        fingerprints = {"data.train": pairs.fingerprint, "data.eval": None}
        is_held_out = pairs.held_out(options.held_out_share)
        is_trained_on = ~is_held_out
        if options.eval is not None:
            others = announced(self.read(options.eval, options, pairs.columns))
            is_held_out = np.ones(others.rows, bool)
            fingerprints["data.eval"] = others.fingerprint
        references = list(itertools.compress(others.read(), is_held_out))

        texts = itertools.chain.from_iterable(itertools.compress(pairs.read(), is_trained_on))
        spec = base_model(self, config, texts, "end", resume)
        length = next_token.training_length(spec, config)
        spec = next_token.ready_to_train(spec, config)
        prefix = spec.prefix(options.prefix)
        tokens = tokenised(pairs, spec, prefix, length)
        train = Translations(tokens, is_trained_on)
        next_token.warn_of_unknowns(spec, [tokens])
        notes = train.describe("Training", length)
        held_out = None
        if references:
            tokens = tokens if others is pairs else tokenised(others, spec, prefix, length)
            positions = max(length, spec.network.max_positions)
            unseen = Translations(tokens, is_held_out)
            held_out = HeldOut(unseen, references, positions, train.length_ratio)
        notes += held_out.tokens.describe("Evaluation", length) if held_out else [NOTHING_HELD_OUT]

        source_tokens, target_tokens = train.lengths.mean(0).tolist()
        return TrainingData(
            task=self,
            spec=spec,
            max_length=length,
            train=train,
            held_out=held_out,
            metric_names=METRICS,
            work=next_token.work_of(spec.network, target_tokens, source_tokens),
            fingerprints=fingerprints,
            details={
                "task": self.name,
                "text": pairs.columns.text,
                "label": pairs.columns.label,
                "max_length": length,
                "prefix": prefix,
                "length_ratio": train.length_ratio,
            },
            notes=notes,
            step_flops=train.step_flops,
        )

    def defaults(self, data: TrainingData, config: RunConfig) -> Defaults:
        network = data.spec.network
        is_trained = data.spec.is_trained
        if isinstance(network, Seq2SeqConfig):
            lr = (0.2 if is_trained else 0.8) / max(network.width, 256)
        else:
            lr = (0.15 if is_trained else 0.3) / max(network.width, 128)
        settings = {
            "train.batch_tokens": 512 if is_trained else 1024,
            "train.label_smoothing": 0.1,
            "optim.beta2": 0.98,
            "optim.lr": lr,
        }
        if is_trained:
            return Defaults(settings, fewest_steps=150, epochs=(1, 10))
        return Defaults(settings, fewest_steps=3000, epochs=(3, 100))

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
        """Decode greedily, whatever the final score uses, since this is done again and again."""
        greedy = DecodeConfig(max_new_tokens=model.config.decode.max_new_tokens)
        scores, _ = _translated(model, rows, greedy)
        return {name: scores[name] for name in METRICS}

    def results(self, model: LoadedModel, data: TrainingData, examples: int) -> EvalResults:
        spent = next_token.cost(model.module, data.work, examples)
        if data.held_out is None:
            return EvalResults(spent, {})
        config = model.config
        scores, outputs = _translated(model._replace(spec=data.spec), data.held_out, config.decode)
        sources, targets = zip(*data.held_out.texts, strict=True)
        copied = metrics(sources, targets, **vars(config.eval))
        scores["baseline"] = {name: copied[name] for name in ("bleu", "chrf")}
        note = (
            f"BLEU is {scores['bleu_signature']}, with {config.decode.beams} beam(s). The "
            "curve is of greedy decoding. The training loss has label smoothing, and the "
            "evaluation loss has none."
        )
        rows = list(zip(sources, targets, outputs, strict=True))
        for_report = {
            "baseline": "copies the source",
            "note": note,
            "sample_columns": ("source", "reference", "the model's translation"),
            "samples": rows[:: -(-len(rows) // SAMPLES)],
        }
        return EvalResults(scores | spent, for_report)

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        refuse_pairs(model.spec, examples)
        texts = [text for (text,) in examples]
        return _generator(model).predict(_sources(model, texts), model.config.decode)

    def prompt(self, model: LoadedModel, text: str) -> Tokens:
        return _sources(model, [text])[0]

    def target(self, model: LoadedModel, source: Tokens, text: str | None) -> Tokens:
        """Return a translation's tokens, to its end token. Without a text, the model writes one."""
        if text is None:
            return _generator(model, warns_of_cuts=False).results([source], model.config.decode)[0]
        tokenizer = model.spec.tokenizer.for_targets
        return tokenizer.frame[0] + tokenizer.encode_bare([text])[0] + model.spec.end_ids[:1]

    def stream(self, model: LoadedModel, text: str) -> Iterator[str]:
        yield from _generator(model).stream(self.prompt(model, text), model.config.decode)

    def score(
        self, model: LoadedModel, pairs: Sequence[tuple[Any, str]]
    ) -> Float[np.ndarray, " pairs"]:
        spec, module, mesh, config = model
        positions = most_positions(spec, config)
        examples = []
        for prompt, translation in pairs:
            if not isinstance(prompt, str):
                raise NlmError(f"{spec.name} does not read conversations.\nGive it a text.")
            source = _source_tokens(model, prompt)
            start = [spec.network.start_id] if source else []
            examples.append(Scored(prompt, start, self.target(model, source, translation), source))
        return log_probabilities(spec, module, mesh, examples, positions)

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, _, _, config = model
        positions = most_positions(spec, config)
        pairs = announced(self.read(source, config.data, spec.columns))
        file = tokenised(pairs, spec, spec.prefix(config.data.prefix), positions)
        tokens = Translations(file, np.ones(pairs.rows, bool))
        if cut := tokens.at_limit(positions):
            console.warn(f"{cut:,} pair(s) reach {positions} tokens, and are cut there.")
        rows = HeldOut(tokens, list(pairs.read()), positions, spec.details.get("length_ratio", 1.0))
        scores, _ = _translated(model, rows, config.decode, warns_of_cuts=True)
        return scores | {"rows": pairs.rows}

    def warm_up(self, model: LoadedModel) -> None:
        _generator(model).warm_up(model.config.decode)

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterable[str]:
        return next_token.format_texts(examples, predictions)


def _translated(
    model: LoadedModel, rows: HeldOut, decode: DecodeConfig, warns_of_cuts: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Translate the sources, and return the scores and the translations."""
    spec, module, _, config = model
    generator = TextGenerator(spec, module, rows.positions, rows.length_ratio, warns_of_cuts)
    outputs = generator.texts(rows.tokens.sources(), decode)
    scores = metrics(outputs, [target for _, target in rows.texts], **vars(config.eval))
    return scores | {"loss": next_token.mean_loss(model, rows.tokens)}, outputs


def _generator(model: LoadedModel, warns_of_cuts: bool = True) -> TextGenerator:
    spec, module, _, config = model
    ratio = spec.details.get("length_ratio", 1.0)
    return TextGenerator(spec, module, most_positions(spec, config), ratio, warns_of_cuts)


def _sources(model: LoadedModel, texts: Sequence[str]) -> list[Tokens]:
    tokens = [_source_tokens(model, text) for text in texts]
    return checked_prompts(model.spec, texts, tokens, model.config)


def _source_tokens(model: LoadedModel, text: str) -> Tokens:
    return model.spec.tokenizer.encode(model.spec.prefix(model.config.data.prefix) + text)


TASK = Translation()
