"""Masked language modelling: BERT's pre-training, and filling masks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import hub
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.packing import Placement
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.corpus import Corpus, read_corpus
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import NO_MASK
from nlm_jax.errors import BadText, NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.models.cost import training_flops
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.corpora import corpus_summary, read_corpora
from nlm_jax.tasks.mixture import Mixture
from nlm_jax.tasks.mlm.fills import fills_for, warm_up_fills
from nlm_jax.tasks.mlm.masked_text import NEXT_SENTENCE, MaskedText, pre_training_loss
from nlm_jax.tasks.mlm.spans import JoinedSpans, Spans, Text, tokenised
from nlm_jax.tasks.task import (
    COMMON_SETTINGS,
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
    describe_new,
)
from nlm_jax.training.interface import Batch, Batches, Work

METRICS = ("loss", "perplexity", "accuracy")
MASK = "[MASK]"  # which stands for any model's own mask token
USUAL_LENGTH = 128  # as for nine tenths of BERT's own pre-training
CHARACTERS_FOR_A_TOKEN = 500  # of a new vocabulary, so that most tokens are seen often enough
SMALLEST_VOCABULARY = 1000


class HeldOut(NamedTuple):
    """The held-out text of each source, and the mixture that weighs their scores."""

    texts: list[MaskedText]
    tokens: list[int]
    mixture: Mixture

    def scores(self, score: Callable[[MaskedText], Metrics]) -> Metrics:
        each = [score(text) if text.can_be_scored else {} for text in self.texts]
        return self.mixture.combined(each, self.tokens)


@dataclass(frozen=True, kw_only=True)
class PreTrainingData(TrainingData):
    train: MaskedText
    texts: list[Text]  # of each source
    mixture: Mixture


@dataclass(frozen=True)
class MaskedLanguageModelling(Task):
    name: ClassVar = "mlm"
    purpose: ClassVar = "fill masks"
    network: ClassVar = TransformerConfig
    default_model: ClassVar = "bert-tiny"
    settings: ClassVar = (
        "data.weights",
        *COMMON_SETTINGS,
        *("train.mask_share", "train.whole_words", "train.next_sentence"),
    )

    has_next_head: bool = True  # wherever the architecture has one
    new_layers: tuple[str, ...] = ()  # of a trained model, which start at random
    mask: str | None = None  # a loaded model's mask token, once it has been checked

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Corpus:
        return read_corpus(source, options, usual)

    def summary(self, reading: Corpus) -> Summary:
        return corpus_summary(reading)

    def prepare(self, config: RunConfig, resume: ResumeState) -> PreTrainingData:
        corpora = read_corpora(self, config.data)
        characters = sum(len(part.span) for part in corpora.trained_on)
        most_tokens = max(SMALLEST_VOCABULARY, characters // CHARACTERS_FOR_A_TOKEN)
        spec = base_model(self, config, corpora.texts(), "both", resume, most_tokens)
        max_length = config.data.max_length or min(spec.network.max_positions, USUAL_LENGTH)
        spec.check_masking(max_length)
        if config.train.next_sentence and not spec.config.can_tell_next_sentences:
            raise NlmError(
                f"{spec.name}'s architecture has no next-sentence head.\n"
                "Leave out train.next_sentence."
            )
        share, whole_words = config.train.mask_share, config.train.whole_words
        texts, scored_texts = (
            [tokenised(*part, spec.tokenizer, whole_words) for part in parts]
            for parts in (corpora.trained_on, corpora.held_out)
        )
        pairs = _has_pairs(spec, config, texts, max_length)
        spans, scored_spans = (
            [Spans(text, spec.tokenizer, max_length, pairs) for text in some]
            for some in (texts, scored_texts)
        )
        for part, of_part in zip(corpora.trained_on, spans, strict=True):
            if not of_part.sizes.size:
                raise NlmError(
                    f"{part.corpus.source} has no tokens to learn from.\nGive more text."
                )
        mixture = Mixture(corpora, [some.sizes for some in spans], config, resume)
        scored = [MaskedText(some, spec, share) for some in scored_spans]
        held_out = HeldOut(scored, [some.tokens for some in scored_spans], mixture)
        is_scored = any(text.can_be_scored for text in scored)
        scores_pairs = any(some.is_pair.any() for some in scored_spans)
        task = self._with_heads(spec, pairs)
        mixed_order = partial(mixture.order, earlier_runs=len(spec.history))
        tokens = mixture.mean_size
        return PreTrainingData(
            task=task,
            spec=spec,
            max_length=max_length,
            train=MaskedText(JoinedSpans(spans), spec, share),
            held_out=held_out if is_scored else None,
            metric_names=(*METRICS, NEXT_SENTENCE) if scores_pairs else METRICS,
            work=Work(tokens, training_flops(spec.network, tokens, 0, share)),
            fingerprints=corpora.fingerprints,
            details={
                "task": self.name,
                "text": corpora.columns.text,
                "max_length": max_length,
                "mask_share": share,
                "next_sentence": pairs,
                "whole_words": whole_words,
            },
            notes=[
                *describe_new(task.new_layers),
                _about("Training", spans, max_length),
                *mixture.describe(),
                _about("Evaluation", scored_spans, max_length) if is_scored else NOTHING_HELD_OUT,
            ],
            mixed_order=mixed_order if mixture.is_mixed else None,
            texts=texts,
            mixture=mixture,
        )

    def _with_heads(self, spec: ModelSpec, pairs: bool) -> Self:
        """Settle which heads a run's module has, and which of their layers are new."""
        new = spec.lacks("mlm", ["word_head"])
        if pairs and spec.is_trained and not spec.tells_next_sentences:
            new += [*spec.lacks("mlm", ["head.hidden"]), "head.output"]
        # A trained head that is not used is kept all the same: a classifier starts from it.
        has_next_head = pairs or spec.tells_next_sentences
        return replace(self, has_next_head=has_next_head, new_layers=tuple(new))

    def defaults(self, data: PreTrainingData, config: RunConfig) -> Defaults:
        width = max(data.spec.network.width, 128)
        batch_size = max(4, round(2048 / data.mixture.mean_size))
        settings = {
            "train.batch_size": min(batch_size, len(data.train.sizes)),
            "train.next_sentence": data.details["next_sentence"],
            "train.patience": 0,
            "optim.beta2": 0.99,
            "optim.lr": (0.04 if data.spec.is_trained else 0.2) / width,
        }
        if data.spec.is_trained:
            return Defaults(settings, fewest_steps=100, epochs=(3, 20))
        return Defaults(settings, fewest_steps=5000, epochs=(1, 100))

    def build(self, spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        next_sentence = self.has_next_head and spec.config.can_tell_next_sentences
        return hub.build_masked_model(spec, network, mesh, next_sentence, self.new_layers, seed)

    def batches(
        self, data: PreTrainingData, config: RunConfig, network: NetworkConfig, mesh: AnyMesh
    ) -> Batches:
        """Have every host lay out the whole batch, since the masks are drawn in its order."""

        def fill(placement: Placement, length: int, step: int) -> Batch:
            return data.train.fill(placement, length, [config.train.seed, step, 1])

        return replace(data.packed(config, network, mesh), fill=fill, host_mesh=None)

    def loss(
        self, module: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return pre_training_loss(module, batch, key)

    def logit_share(self, config: TrainConfig) -> float:
        return config.mask_share

    def evaluate(self, model: LoadedModel, rows: HeldOut) -> Metrics:
        return rows.scores(lambda text: text.metrics(model.module, model.mesh))

    def results(self, model: LoadedModel, data: PreTrainingData, examples: int) -> EvalResults:
        drawn = data.mixture.results(data.order(model.config), examples)
        if data.held_out is None:
            return EvalResults(drawn, {})
        size = data.spec.tokenizer.vocab_size
        counts = data.mixture.token_counts([text.tokens.counts(size) for text in data.texts])
        scores = self.evaluate(model, data.held_out)
        baseline = data.held_out.scores(lambda text: text.baseline(counts))
        also = ", plus the next-sentence loss" if data.details["next_sentence"] else ""
        for_report = {
            "baseline": "ignores the context, and goes by how common each token is in training",
            "note": "These are of the positions that show [MASK]. The training loss is of all the "
            f"chosen positions{also}.",
        }
        return EvalResults({**scores, "baseline": baseline, **drawn}, for_report)

    def for_model(self, spec: ModelSpec) -> Self:
        mask = None
        with suppress(NlmError):  # A model that cannot fill masks can still give vectors.
            mask = _checked_mask(spec)
        return replace(self, has_next_head=spec.tells_next_sentences, mask=mask)

    def problem(self, spec: ModelSpec, texts: Texts) -> str | None:
        masks = MASK, self.mask or _checked_mask(spec)
        return None if any(mask in text for text in texts for mask in masks) else NO_MASK

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        spec = model.spec
        mask = self.mask or _checked_mask(spec)
        spelled = [tuple(text.replace(MASK, mask) for text in texts) for texts in examples]
        for index, texts in enumerate(spelled):
            if not any(mask in text for text in texts):
                raise BadText(
                    index,
                    texts[0],
                    "has no mask to fill."
                    f"\nWrite {MASK} for each token that is to be filled in. To classify texts, "
                    f"train a head: nlm train classify --model {spec.name} --data FILE",
                )
        if not examples:
            return []
        windowed = spec.windows(spelled, max_length := model.max_length())
        if windowed.encoded.truncated.any():
            raise NlmError(
                f"The first text of a long pair may take only half of {max_length} tokens.\n"
                "Shorten it, or give both as one text."
            )
        found = fills_for(model.module, windowed, spec.tokenizer, model.mesh)
        return [{"fills": fills} for fills in found]

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, details = model.spec, model.spec.details
        corpus = announced(self.read(source, model.config.data, spec.columns))
        spec.check_masking(max_length := model.max_length(USUAL_LENGTH))
        text = tokenised(corpus, corpus.whole, spec.tokenizer, details.get("whole_words", False))
        pairs = details.get("next_sentence", spec.tells_next_sentences)
        spans = Spans(text, spec.tokenizer, max_length, pairs)
        masked = MaskedText(spans, spec, details.get("mask_share", model.config.train.mask_share))
        if not masked.can_be_scored:
            raise NlmError(
                f"{corpus.source} is too short for a token to be masked.\nGive more text."
            )
        return masked.metrics(model.module, model.mesh) | {"tokens": spans.tokens}

    def warm_up(self, model: LoadedModel) -> None:
        _checked_mask(model.spec)
        warm_up_fills(model.module, model.mesh, model.max_length())

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterable[str]:
        for texts, prediction in zip(examples, predictions, strict=True):
            lines = (
                "  " + "  ".join(f"{fill['token']} {fill['score']:.1%}" for fill in fills)
                for fills in prediction["fills"]
            )
            yield "\n".join([excerpts(texts), *lines])


def _has_pairs(spec: ModelSpec, config: RunConfig, texts: list[Text], max_length: int) -> bool:
    """Say whether a run learns next sentences: as asked, or else if its model and its text can."""
    asked = config.train.next_sentence
    usual = spec.tells_next_sentences if spec.is_trained else spec.config.can_tell_next_sentences
    if not (usual if asked is None else asked):
        return False
    found = any(Spans(text, spec.tokenizer, max_length, pairs=True).is_pair.any() for text in texts)
    if asked and not found:
        raise NlmError(
            f"{config.data.train} has no document of two sentences.\n"
            "Give longer documents, or leave out train.next_sentence."
        )
    return found


def _about(use: str, sources: list[Spans], max_length: int) -> str:
    counts = [[spans.tokens, len(spans.sizes), spans.is_pair.sum()] for spans in sources]
    tokens, examples, pairs = np.sum(counts, axis=0)
    return (
        f"{use} on {tokens:,} tokens, in {examples:,} example(s) of up to {max_length}; "
        f"{pairs:,} are next-sentence pairs"
    )


def _checked_mask(spec: ModelSpec) -> str:
    """Return the mask token, or refuse a model that cannot fill masks."""
    spec.check_masking(1)
    return spec.tokenizer.tokens([spec.tokenizer.mask_id or 0])[0]


TASK = MaskedLanguageModelling()
