"""Masked language modelling: BERT's pre-training, and filling masks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from nlm_jax import hub
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.packing import Placement, fill_tokens, power_of_two, token_places
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import NO_MASK
from nlm_jax.errors import BadText, NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import batches, results, warm_up
from nlm_jax.models.cost import training_flops
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.batches import packed_batches
from nlm_jax.tasks.corpora import Corpora, CorpusTask, MixedData, Mixture
from nlm_jax.tasks.mlm.masked_text import NEXT_SENTENCE, MaskedText, indices_of, pre_training_loss
from nlm_jax.tasks.mlm.spans import Spans, Text, tokenised
from nlm_jax.tasks.task import (
    COMMON_SETTINGS,
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Prediction,
    announced,
    describe_new,
)
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded, Windowed
from nlm_jax.training.interface import Batch, Batches, Work

METRICS = ("loss", "perplexity", "accuracy")
MASK = "[MASK]"  # which stands for any model's own mask token
USUAL_LENGTH = 128  # as for nine tenths of BERT's own pre-training
CHARACTERS_FOR_A_TOKEN = 500  # of a new vocabulary, so that most tokens are seen often enough
SMALLEST_VOCABULARY = 1000
BEST = 5  # fills for each mask


@dataclass(frozen=True)
class MaskedLanguageModelling(CorpusTask):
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

    def prepare(self, config: RunConfig, resume: ResumeState) -> MixedData:
        corpora = Corpora(self, config, resume)
        characters = sum(len(part.span) for part in corpora.trained_on)
        most_tokens = max(SMALLEST_VOCABULARY, characters // CHARACTERS_FOR_A_TOKEN)
        spec = corpora.base_model("both", most_tokens=most_tokens)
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
        for (corpus, _), some in zip(corpora.trained_on, spans, strict=True):
            if not some.sizes.size:
                raise NlmError(f"{corpus.source} has no tokens to learn from.\nGive more text.")
        sources = [MaskedText([some], spec, share) for some in spans]
        held_out = [MaskedText([some], spec, share) for some in scored_spans]
        mixture = Mixture(corpora, spec, sources, held_out)
        train, unseen = MaskedText(spans, spec, share), MaskedText(scored_spans, spec, share)
        is_scored = any(text.scored_tokens for text in held_out)
        task = self._with_heads(spec, pairs)

        def about(use: str, text: MaskedText) -> str:
            return (
                f"{use} on {text.tokens:,} tokens, in {len(text.sizes):,} example(s) of up to "
                f"{max_length}; {text.pairs:,} are next-sentence pairs"
            )

        return MixedData(
            task=task,
            spec=spec,
            max_length=max_length,
            train=train,
            held_out=mixture if is_scored else None,
            metric_names=(*METRICS, NEXT_SENTENCE) if unseen.pairs else METRICS,
            work=Work(mixture.mean_size, training_flops(spec.network, mixture.mean_size, 0, share)),
            fingerprints=corpora.fingerprints,
            details={
                **corpora.details,
                "max_length": max_length,
                "mask_share": share,
                "next_sentence": pairs,
                "whole_words": whole_words,
            },
            notes=[
                *describe_new(task.new_layers),
                about("Training", train),
                *mixture.describe(),
                about("Evaluation", unseen) if is_scored else NOTHING_HELD_OUT,
            ],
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

    def defaults(self, data: MixedData, config: RunConfig) -> Defaults:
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
        self, data: Any, config: RunConfig, network: NetworkConfig, mesh: AnyMesh
    ) -> Batches:
        """Have every host lay out the whole batch, since the masks are drawn in its order."""

        def fill(placement: Placement, length: int, step: int) -> Batch:
            return data.train.fill(placement, length, [config.train.seed, step, 1])

        return replace(packed_batches(data, config, network, mesh), fill=fill, host_mesh=None)

    loss = staticmethod(pre_training_loss)

    def logit_share(self, config: TrainConfig) -> float:
        return config.mask_share

    def results(self, model: LoadedModel, data: MixedData, examples: int) -> EvalResults:
        scores = self.evaluate(model, data.mixture)
        drawn = data.mixture.drawn(model.config, examples)
        found = data.mixture.results(scores, data.spec.tokenizer.vocab_size, drawn)
        if scores:
            also = ", plus the next-sentence loss" if data.details["next_sentence"] else ""
            found.for_report["note"] = (
                "These are of the positions that show [MASK]. The training loss is of all the "
                f"chosen positions{also}."
            )
        return found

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
        windowed = spec.windows(spelled, max_length := model.max_length())
        if windowed.encoded.truncated.any():
            raise NlmError(
                f"The first text of a long pair may take only half of {max_length} tokens.\n"
                "Shorten it, or give both as one text."
            )
        return _fills(model, windowed)

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, details = model.spec, model.spec.details
        corpus = announced(self.read(source, model.config.data, spec.columns))
        spec.check_masking(max_length := model.max_length(USUAL_LENGTH))
        text = tokenised(corpus, corpus.whole, spec.tokenizer, details.get("whole_words", False))
        pairs = details.get("next_sentence", spec.tells_next_sentences)
        spans = Spans(text, spec.tokenizer, max_length, pairs)
        masked = MaskedText([spans], spec, details.get("mask_share", model.config.train.mask_share))
        if not masked.scored_tokens:
            raise NlmError(
                f"{corpus.source} is too short for a token to be masked.\nGive more text."
            )
        return masked.metrics(model) | {"tokens": spans.tokens}

    def warm_up(self, model: LoadedModel) -> None:
        """Compile the filling of rows of each shape that have one mask."""
        _checked_mask(model.spec)

        def with_a_mask(encoded: Encoded, placement: Placement, length: int) -> Batch:
            masked = np.zeros((len(placement), 1), np.int32)
            return fill_tokens(encoded, placement, length) | {"masked": masked}

        warm_up(model.module, model.mesh, model.max_length(), with_a_mask, _best)

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        lines = (
            "  " + "  ".join(f"{fill['token']} {fill['score']:.1%}" for fill in fills)
            for fills in prediction["fills"]
        )
        return "\n".join([excerpts(texts), *lines])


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


def _checked_mask(spec: ModelSpec) -> str:
    """Return the mask token, or refuse a model that cannot fill masks."""
    spec.check_masking(1)
    return spec.tokenizer.tokens([spec.tokenizer.mask_id or 0])[0]


def _fills(model: LoadedModel, windowed: Windowed) -> list[Prediction]:
    """Fill each mask of each example, from the window that gives it the most context."""
    spec, module, mesh, _ = model
    encoded = windowed.encoded
    masks = []
    for number, windows in enumerate(windowed.windows):
        first_text = np.arange(windows[0].start, windows[0].at)
        places = np.concatenate([first_text, windowed.central(number)])
        masks.append(places[encoded.ids[places] == spec.tokenizer.mask_id].tolist())
    wanted = np.zeros(len(encoded.ids) + 1, bool)  # The last stands for the padding.
    wanted[[place for some in masks for place in some]] = True

    def work() -> Iterator[tuple[Any, dict]]:
        for placement, length in batches(module, encoded.lengths, mesh):
            places = token_places(encoded, placement, length)
            most = wanted[places].sum(1).max()
            at, real = indices_of(wanted[places], power_of_two(max(most, 1)))
            masked = np.take_along_axis(places, at, 1)
            yield (masked, real), fill_tokens(encoded, placement, length) | {"masked": at}

    found = {}
    for (masked, real), (scores, ids) in results(module, mesh, _best, work()):
        for place, *best in zip(masked[real], ids[real], scores[real], strict=True):
            found[place] = [_fill(spec.tokenizer, *one) for one in zip(*best, strict=True)]
    return [{"fills": [found[place] for place in some]} for some in masks]


def _fill(tokenizer: Tokenizer, index: int, score: float) -> dict[str, Any]:
    text = tokenizer.decode([int(index)]).strip() or tokenizer.tokens([index])[0]
    return {"token": text, "score": float(score)}


def _best(
    module: Any, inputs: dict
) -> tuple[Float[Array, "rows masks best"], Int[Array, "rows masks best"]]:
    return jax.lax.top_k(jax.nn.softmax(module(**inputs, key=None)[0]), BEST)


TASK = MaskedLanguageModelling()
