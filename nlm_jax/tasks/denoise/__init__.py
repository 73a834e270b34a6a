"""Denoising: T5's pre-training, in which an encoder-decoder restores hidden spans of plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.packing import Placement
from nlm_jax.data.layouts.corpus import Corpus, read_corpus
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks import next_token
from nlm_jax.tasks.batches import packed_batches
from nlm_jax.tasks.corpora import Corpora, MixedData, Mixture, corpus_summary
from nlm_jax.tasks.denoise.corruption import CorruptedText, Corruption
from nlm_jax.tasks.lm.tokenising import tokenised
from nlm_jax.tasks.lm.windows import Cut, Windows, cut, joined, window_defaults
from nlm_jax.tasks.task import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Summary,
    announced,
)
from nlm_jax.tasks.translate import Translation
from nlm_jax.training.interface import Batch, Batches


@dataclass(frozen=True)
class Denoising(next_token.WritingTask):
    name: ClassVar = "denoise"
    purpose: ClassVar = "restore hidden spans"
    family: ClassVar = "encoder-decoder"
    network: ClassVar = TransformerConfig
    default_model: ClassVar = "t5-tiny"
    settings: ClassVar = (*next_token.NEXT_TOKEN_SETTINGS, "data.weights", "train.mask_share")

    # The trained model reads and writes as a translator does.
    prompt_tokens = Translation.prompt_tokens
    scored_tokens = Translation.scored_tokens
    target = Translation.target

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Corpus:
        return read_corpus(source, options, usual)

    def summary(self, reading: Corpus) -> Summary:
        return corpus_summary(reading)

    def prepare(self, config: RunConfig, resume: ResumeState) -> MixedData:
        corpora = Corpora(self, config, resume)
        spec, length = next_token.ready_to_train(corpora.base_model("end"), config)
        corruption = _corruption(spec, config.train.mask_share)
        sources, held_out = (
            [_corrupted(*part, spec, corruption, length) for part in parts]
            for parts in (corpora.trained_on, corpora.held_out)
        )
        for (corpus, _), text in zip(corpora.trained_on, sources, strict=True):
            _check_has_spans(corpus, text)
        train, unseen = (_joined(texts, corruption) for texts in (sources, held_out))
        next_token.warn_of_unknowns(spec, [each.file for each in train.windows.cuts])
        mixture = Mixture(corpora, spec, sources, held_out)

        def about(use: str, text: CorruptedText) -> str:
            return (
                f"{use} on {text.windows.sizes.sum():,} tokens in {len(text.sizes):,} window(s), "
                f"with {text.scored_tokens:,} of them hidden"
            )

        evaluation = about("Evaluation", unseen) if unseen.sizes.size else NOTHING_HELD_OUT
        source_tokens, target_tokens = train.lengths.mean(0).tolist()
        return MixedData(
            task=self,
            spec=spec,
            max_length=length,
            train=train,
            held_out=mixture if unseen.sizes.size else None,
            metric_names=("loss", "perplexity"),
            work=next_token.work_of(spec.network, target_tokens, source_tokens),
            # The share sets the windows' length, so not even a branch may change it.
            fingerprints=corpora.fingerprints | {"train.mask_share": str(corruption.share)},
            details=corpora.details | {"max_length": length, "mask_share": corruption.share},
            notes=[about("Training", train), *mixture.describe(), evaluation],
            step_flops=train.layout.step_flops,
            mixture=mixture,
        )

    def defaults(self, data: MixedData, config: RunConfig) -> Defaults:
        scale = 0.05 if data.spec.is_trained else 0.3
        return window_defaults(data, lr=scale / max(data.spec.network.width, 128))

    def batches(
        self, data: Any, config: RunConfig, network: NetworkConfig, mesh: AnyMesh
    ) -> Batches:
        def fill(placement: Placement, length: int, step: int) -> Batch:
            return data.train.fill(placement, length, [config.train.seed, step])

        return replace(packed_batches(data, config, network, mesh), fill=fill)

    def results(self, model: LoadedModel, data: MixedData, examples: int) -> EvalResults:
        spent = next_token.cost(model.module, data.work, examples)
        spent |= data.mixture.drawn(model.config, examples)
        scores = data.mixture.metrics(model)
        found = data.mixture.results(scores, data.spec.network.vocab_size, spent)
        if scores:
            found.for_report["note"] = (
                "These are of the hidden tokens. The training loss is also of the sentinels and "
                "the end token, which are easier."
            )
        return found

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, config = model.spec, model.config
        corpus = announced(self.read(source, config.data, spec.columns))
        corruption = _corruption(spec, spec.details.get("mask_share", config.train.mask_share))
        text = _corrupted(corpus, corpus.whole, spec, corruption, next_token.most_positions(model))
        _check_has_spans(corpus, text)
        return text.metrics(model) | {"tokens": text.scored_tokens}


def _corruption(spec: ModelSpec, share: float) -> Corruption:
    sentinels = tuple(spec.tokenizer.sentinel_ids)
    if not (sentinels and spec.end_ids):
        raise NlmError(
            f"{spec.name} has no sentinels such as <extra_id_0>, or no end token.\n"
            "Give a T5 or the preset t5-tiny. Add them to your own tokenizer with with_sentinels()."
        )
    spec.check_id(max(sentinels))
    return Corruption(share, sentinels, spec.network.start_id, spec.end_ids[0])


def _corrupted(
    corpus: Corpus, span: range, spec: ModelSpec, corruption: Corruption, max_length: int
) -> CorruptedText:
    """Cut a text into the longest windows whose sources fit. One token cannot be corrupted."""
    if not (longest := corruption.longest_text(max_length)):
        raise NlmError(f"data.max_length is {max_length}, which holds no span.\nRaise it.")
    if corpus.has_chats:
        raise NlmError(f"{corpus.source} holds conversations.\nGive denoise plain text.")
    cuts = (cut(file, longest) for file in tokenised(corpus, span, spec, "all"))
    kept = [Cut(file, starts[sizes > 1], sizes[sizes > 1]) for file, starts, sizes in cuts]
    return CorruptedText(Windows(kept), corruption)


def _joined(texts: Sequence[CorruptedText], corruption: Corruption) -> CorruptedText:
    return CorruptedText(joined([text.windows for text in texts]), corruption)


def _check_has_spans(corpus: Corpus, text: CorruptedText) -> None:
    if not text.sizes.size:
        raise NlmError(f"{corpus.source} is too short for a span to be hidden.\nGive more text.")


TASK = Denoising()
