"""Pre-training an encoder on plain text: from random weights, or on from a trained one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from nlm_jax.api.jobs.history import training_order
from nlm_jax.api.jobs.job import (
    NOTHING_HELD_OUT,
    Advice,
    Findings,
    describe_new,
    read_corpora,
    training_config,
)
from nlm_jax.api.jobs.start import Begun, open_start
from nlm_jax.config.run import RunConfig
from nlm_jax.data.order import Order
from nlm_jax.errors import NlmError
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.models.cost import block_activation_bytes, training_flops
from nlm_jax.sharding import row_devices
from nlm_jax.tasks import mlm
from nlm_jax.tasks.fine_tuning import plan_batches
from nlm_jax.tasks.mlm import MaskedText, PreTraining
from nlm_jax.tasks.spans import Spans, tokenised
from nlm_jax.training.tracking import Work

CHARACTERS_FOR_A_TOKEN = 500  # of a new vocabulary, so that most tokens are seen often enough
SMALLEST_VOCABULARY = 1000


class PreTrainingJob:
    def __init__(self, config: RunConfig, begun: Begun) -> None:
        trained_on, held_out, self.fingerprints = read_corpora(config)
        self.corpus = corpus = trained_on.corpus
        texts = (passage.text for passage in corpus.passages(trained_on.span))
        most = max(SMALLEST_VOCABULARY, len(trained_on.span) // CHARACTERS_FOR_A_TOKEN)
        self.start = start = open_start(config, "encoder", texts, "both", begun, most)
        self.fingerprints["model.name"] = start.fingerprint()
        positions = start.config.network.max_positions
        self.max_length = config.data.max_length or min(positions, mlm.USUAL_LENGTH)
        start.check_masking(self.max_length)

        asked, could = config.train.next_sentence, start.config.can_tell_next_sentences
        if asked and not could:
            raise NlmError(
                f"{start.name}'s architecture has no next-sentence head.\n"
                "Leave out train.next_sentence."
            )
        words, share = config.train.whole_words, config.train.mask_share
        both = [tokenised(*part, start.tokenizer, words) for part in (trained_on, held_out)]
        self.pairs = (
            (start.tells_next_sentences or not start.is_trained) if asked is None else asked
        )
        if self.pairs and not Spans(both[0], start.tokenizer, self.max_length, True).is_pair.any():
            if asked:
                raise NlmError(
                    f"{corpus.source} has no document of two sentences.\n"
                    "Give longer documents, or leave out train.next_sentence."
                )
            self.pairs = False
        self.train, self.held_out = (
            MaskedText(Spans(text, start.tokenizer, self.max_length, self.pairs), start, share)
            for text in both
        )
        if not self.train.spans.sizes.size:
            raise NlmError(f"{corpus.source} has no tokens to learn from.\nGive more text.")
        scored_pairs = bool(self.held_out.spans.is_pair.any())
        self.metric_names: Sequence[str] = (*mlm.METRICS, *[mlm.NEXT_SENTENCE] * scored_pairs)
        # A trained head that is not used is kept all the same: a classifier starts from it.
        self.has_next_head = self.pairs or start.tells_next_sentences
        self.new = start.lacks("mlm", ["word_head"])
        if self.pairs and start.is_trained and not start.tells_next_sentences:
            self.new += [*start.lacks("mlm", ["head.hidden"]), "head.output"]

    def describe(self) -> list[str]:
        lines = describe_new(self.new) + [
            f"{name} on {spans.tokens:,} tokens, in {len(spans.sizes):,} example(s) of up to "
            f"{self.max_length}; {spans.is_pair.sum():,} are next-sentence pairs"
            for name, spans in (("Training", self.train.spans), ("Evaluation", self.held_out.spans))
            if spans.sizes.size
        ]
        return lines if self.held_out.can_be_scored else [*lines, NOTHING_HELD_OUT]

    def advice(self, config: RunConfig) -> Advice:
        width, sizes = max(self.start.config.network.width, 128), self.train.spans.sizes
        settings = {
            "train.batch_size": min(max(4, round(2048 / sizes.mean())), len(sizes)),
            "train.next_sentence": self.pairs,
            "optim.beta2": 0.99,
            "optim.lr": (0.04 if self.start.is_trained else 0.2) / width,
        }
        if self.start.is_trained:
            return Advice(settings, fewest_steps=100, epochs=(3, 20))
        return Advice(settings, fewest_steps=5000, epochs=(1, 100))

    def order(self, config: RunConfig) -> Order:
        return training_order(self, self.train.spans.sizes, config)

    def activation_bytes(self) -> float:
        config, sizes = self.start.config.network, self.train.spans.sizes
        blocks = config.layers * block_activation_bytes(config, int(sizes.max()))
        return (blocks + 8 * config.vocab_size * self.train.masking.share) * sizes.mean()

    def work(self) -> Work:
        tokens, share = float(self.train.spans.sizes.mean()), self.train.masking.share
        return Work(tokens, training_flops(self.start.config.network, tokens, 0, share))

    def set_up(self, config: RunConfig, mesh: Any) -> tuple[MaskedLanguageModel, PreTraining]:
        train, encoder = config.train, training_config(self.start, config)
        assert train.steps and train.accumulate and train.metric
        multiple, sizes = row_devices(mesh) * train.accumulate, self.train.spans.sizes
        plan = plan_batches(sizes, self.order(config), train.steps, multiple, encoder)
        task = PreTraining(self.train, self.held_out, plan, train.seed, train.metric, mesh)
        return self.start.masked_model(
            encoder, self.has_next_head, mesh, self.new, train.seed
        ), task

    def save(self, path: Path, model: MaskedLanguageModel, task: Any) -> None:
        details = {"task": "mlm", "text": self.corpus.columns.text, "max_length": self.max_length}
        masking = {"mask_share": self.train.masking.share, "next_sentence": self.pairs}
        whole_words = self.train.spans.text.word_starts is not None
        self.start.save(path, model, details | masking | {"whole_words": whole_words})

    def score(
        self, config: RunConfig, saved: MaskedLanguageModel, mesh: Mesh, examples: int
    ) -> Findings:
        if not self.held_out.can_be_scored:
            return Findings({}, {})
        counts = self.train.spans.text.tokens.counts(self.start.tokenizer.vocab_size)
        return Findings(
            self.held_out.metrics(saved, mesh) | {"baseline": self.held_out.baseline(counts)},
            {"baseline": "ignores the context, and goes by how common each token is in training"},
        )
