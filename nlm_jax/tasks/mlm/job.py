"""Pre-training an encoder on plain text: from random weights, or on from a trained one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from nlm_jax import hub
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.packing import EMPTY, Placement
from nlm_jax.errors import NlmError
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.models.cost import training_flops
from nlm_jax.tasks.base.job import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    PackedJob,
    describe_new,
    for_the_layout,
)
from nlm_jax.tasks.base.mixture import Mixture
from nlm_jax.tasks.base.plain_text import read_corpora
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import Task
from nlm_jax.tasks.mlm.masked_text import (
    METRICS,
    NEXT_SENTENCE,
    USUAL_LENGTH,
    MaskedText,
    pre_training_loss,
)
from nlm_jax.tasks.mlm.spans import JoinedSpans, Spans, tokenised
from nlm_jax.training.tracking import Work

CHARACTERS_FOR_A_TOKEN = 500  # of a new vocabulary, so that most tokens are seen often enough
SMALLEST_VOCABULARY = 1000


class PreTrainingJob(PackedJob):
    mixture: Mixture

    def __init__(self, task: Task, config: RunConfig, begun: Begun) -> None:
        self.task = task
        corpora = read_corpora(task, config.data)
        self.fingerprints, self.columns = corpora.fingerprints, corpora.columns
        characters = sum(len(part.span) for part in corpora.trained_on)
        most = max(SMALLEST_VOCABULARY, characters // CHARACTERS_FOR_A_TOKEN)
        self.start = start = open_start(task, config, corpora.texts(), "both", begun, most)
        self.fingerprints["model.name"] = start.fingerprint()
        positions = start.config.network.max_positions
        self.max_length = config.data.max_length or min(positions, USUAL_LENGTH)
        start.check_masking(self.max_length)

        asked, could = config.train.next_sentence, start.config.can_tell_next_sentences
        if asked and not could:
            raise NlmError(
                f"{start.name}'s architecture has no next-sentence head.\n"
                "Leave out train.next_sentence."
            )
        words, share = config.train.whole_words, config.train.mask_share
        self.texts, held_out = (
            [tokenised(*part, start.tokenizer, words) for part in parts] for parts in corpora[:2]
        )
        spans_of = partial(Spans, tokenizer=start.tokenizer, max_length=self.max_length)
        self.pairs = (
            (start.tells_next_sentences if start.is_trained else could) if asked is None else asked
        )
        if self.pairs and not any(spans_of(text, pairs=True).is_pair.any() for text in self.texts):
            if asked:
                raise NlmError(
                    f"{config.data.train} has no document of two sentences.\n"
                    "Give longer documents, or leave out train.next_sentence."
                )
            self.pairs = False
        self.spans, self.held_out_spans = (
            [spans_of(text, pairs=self.pairs) for text in texts] for texts in (self.texts, held_out)
        )
        for (corpus, _), spans in zip(corpora.trained_on, self.spans, strict=True):
            if not spans.sizes.size:
                raise NlmError(f"{corpus.source} has no tokens to learn from.\nGive more text.")
        self.mixture = Mixture(corpora, [spans.sizes for spans in self.spans], config, begun)
        self.train = MaskedText(JoinedSpans(self.spans), start, share)
        self.held_out = [MaskedText(spans, start, share) for spans in self.held_out_spans]
        self.sizes = self.train.spans.sizes
        scored_pairs = any(spans.is_pair.any() for spans in self.held_out_spans)
        self.metric_names = (*METRICS, *[NEXT_SENTENCE] * scored_pairs)
        # A trained head that is not used is kept all the same: a classifier starts from it.
        self.has_next_head = self.pairs or start.tells_next_sentences
        self.new = start.lacks("mlm", ["word_head"])
        if self.pairs and start.is_trained and not start.tells_next_sentences:
            self.new += [*start.lacks("mlm", ["head.hidden"]), "head.output"]

    def describe(self) -> list[str]:
        def line(name: str, sources: list[Spans]) -> str:
            counts = np.sum([[s.tokens, len(s.sizes), s.is_pair.sum()] for s in sources], axis=0)
            return (
                f"{name} on {counts[0]:,} tokens, in {counts[1]:,} example(s) of up to "
                f"{self.max_length}; {counts[2]:,} are next-sentence pairs"
            )

        lines = [*describe_new(self.new), line("Training", self.spans), *self.mixture.describe()]
        is_scored = any(text.can_be_scored for text in self.held_out)
        return [*lines, line("Evaluation", self.held_out_spans) if is_scored else NOTHING_HELD_OUT]

    def advice(self, config: RunConfig) -> Defaults:
        width = max(self.start.config.network.width, 128)
        settings = {
            "train.batch_size": min(max(4, round(2048 / self.mixture.mean_size)), len(self.sizes)),
            "train.next_sentence": self.pairs,
            "train.patience": 0,
            "optim.beta2": 0.99,
            "optim.lr": (0.04 if self.start.is_trained else 0.2) / width,
        }
        if self.start.is_trained:
            return Defaults(settings, fewest_steps=100, epochs=(3, 20))
        return Defaults(settings, fewest_steps=5000, epochs=(1, 100))

    def work(self) -> Work:
        tokens, share = self.mixture.mean_size, self.train.masking.share
        return Work(tokens, training_flops(self.start.config.network, tokens, 0, share))

    def initial_model(self) -> MaskedLanguageModel:
        seed = self.config.train.seed
        return hub.build_masked_model(
            self.start, self.network, self.mesh, self.has_next_head, self.new, seed
        )

    def batch(self, step: int) -> tuple[dict, int]:
        """Every host lays out the whole batch, since the masks are drawn in its order."""
        placement, shape = self.plan.placement(step)
        batch, examples = self.fill(placement, shape.length, step), int((placement != EMPTY).sum())
        return self.with_layout(batch, shape, examples), examples

    def fill(self, placement: Placement, length: int, step: int = 0) -> dict[str, Any]:
        return self.train.fill(placement, length, [self.config.train.seed, step, 1])

    def loss(self, model: Any, batch: dict, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        return pre_training_loss(for_the_layout(model, batch), batch, key)

    def evaluate(self, model: MaskedLanguageModel) -> dict[str, float]:
        return self._over_sources(lambda text: text.metrics(model, self.mesh))

    def _over_sources(self, score: Callable[[MaskedText], dict[str, float]]) -> dict[str, float]:
        scores = [score(text) if text.can_be_scored else {} for text in self.held_out]
        return self.mixture.combined(scores, [spans.tokens for spans in self.held_out_spans])

    def save(self, path: Path, model: MaskedLanguageModel) -> None:
        details = {"task": "mlm", "text": self.columns.text, "max_length": self.max_length}
        masking = {"mask_share": self.train.masking.share, "next_sentence": self.pairs}
        whole_words = self.texts[0].word_starts is not None
        self.export(path, model, details | masking | {"whole_words": whole_words})

    def score(self, saved: MaskedLanguageModel, examples: int) -> EvalResults:
        drawn = self.mixture.results(self.order(self.config), examples)
        if not (results := self.evaluate(saved)):
            return EvalResults(drawn, {})
        size = self.start.tokenizer.vocab_size
        counts = self.mixture.token_counts([text.tokens.counts(size) for text in self.texts])
        guess = "ignores the context, and goes by how common each token is in training"
        note = (
            "These are of the positions that show [MASK]. The training loss is of all the chosen "
            f"positions{', plus the next-sentence loss' * self.pairs}."
        )
        baseline = self._over_sources(lambda text: text.baseline(counts))
        return EvalResults(
            results | {"baseline": baseline} | drawn, {"baseline": guess, "note": note}
        )
