"""Pre-training an encoder on plain text: from random weights, or on from a trained one."""

from typing import Any

from jaxtyping import PRNGKeyArray

from nlm_jax.config.run import RunConfig
from nlm_jax.data.packing import EMPTY, Placement
from nlm_jax.errors import NlmError
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.models.cost import block_activation_bytes, training_flops
from nlm_jax.tasks.base.job import (
    NOTHING_HELD_OUT,
    Advice,
    Findings,
    PackedJob,
    describe_new,
)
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
from nlm_jax.tasks.mlm.spans import Spans, tokenised
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.tracking import Work

CHARACTERS_FOR_A_TOKEN = 500  # of a new vocabulary, so that most tokens are seen often enough
SMALLEST_VOCABULARY = 1000


class PreTrainingJob(PackedJob):
    def __init__(self, task: Task, config: RunConfig, begun: Begun) -> None:
        self.task = task
        trained_on, held_out, self.fingerprints = read_corpora(task, config.data)
        self.corpus = corpus = trained_on.corpus
        texts = (passage.text for passage in corpus.passages(trained_on.span))
        most = max(SMALLEST_VOCABULARY, len(trained_on.span) // CHARACTERS_FOR_A_TOKEN)
        self.start = start = open_start(task, config, texts, "both", begun, most)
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
        self.sizes = self.train.spans.sizes
        if not self.sizes.size:
            raise NlmError(f"{corpus.source} has no tokens to learn from.\nGive more text.")
        scored_pairs = bool(self.held_out.spans.is_pair.any())
        self.metric_names = (*METRICS, *[NEXT_SENTENCE] * scored_pairs)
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

    def activation_bytes(self) -> float:
        config, sizes = self.start.config.network, self.train.spans.sizes
        blocks = config.layers * block_activation_bytes(config, int(sizes.max()))
        return (blocks + 8 * config.vocab_size * self.train.masking.share) * sizes.mean()

    def work(self) -> Work:
        tokens, share = float(self.train.spans.sizes.mean()), self.train.masking.share
        return Work(tokens, training_flops(self.start.config.network, tokens, 0, share))

    def initial_model(self) -> MaskedLanguageModel:
        seed = self.config.train.seed
        return self.start.masked_model(self.network, self.has_next_head, self.mesh, self.new, seed)

    def batch(self, step: int) -> tuple[dict, int]:
        """Every host lays out the whole batch, since the masks are drawn in its order."""
        placement, shape = self.plan.placement(step)
        return self.fill(placement, shape.length, step), int((placement != EMPTY).sum())

    def fill(self, placement: Placement, length: int, step: int = 0) -> dict[str, Any]:
        return self.train.fill(placement, length, [self.config.train.seed, step, 1])

    def loss(self, model: Any, batch: dict, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        return pre_training_loss(model, batch, key)

    def evaluate(self, model: MaskedLanguageModel) -> dict[str, float]:
        return self.held_out.metrics(model, self.mesh) if self.held_out.can_be_scored else {}

    def save(self, run: RunFolder, model: MaskedLanguageModel) -> None:
        details = {"task": "mlm", "text": self.corpus.columns.text, "max_length": self.max_length}
        masking = {"mask_share": self.train.masking.share, "next_sentence": self.pairs}
        whole_words = self.train.spans.text.word_starts is not None
        self.export(run, model, details | masking | {"whole_words": whole_words})

    def score(self, saved: MaskedLanguageModel, examples: int) -> Findings:
        if not self.held_out.can_be_scored:
            return Findings({}, {})
        counts = self.train.spans.text.tokens.counts(self.start.tokenizer.vocab_size)
        guess = "ignores the context, and goes by how common each token is in training"
        note = (
            "These are of the positions that show [MASK]. The training loss is of all the chosen "
            f"positions{', plus the next-sentence loss' * self.pairs}."
        )
        results = self.evaluate(saved) | {"baseline": self.held_out.baseline(counts)}
        return Findings(results, {"baseline": guess, "note": note})
