"""Training an encoder-decoder to turn one text into another."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax.config.networks import Seq2SeqConfig
from nlm_jax.config.run import DecodeConfig, RunConfig
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.models import EncoderDecoder
from nlm_jax.tasks.base.job import NOTHING_HELD_OUT, Defaults, EvalResults, announced
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import Task
from nlm_jax.tasks.generative.job import GenerativeJob
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.translate.translations import METRICS, Translations, metrics, tokenised

SAMPLES = 20


class TranslationJob(GenerativeJob):
    metric_names: Sequence[str] = METRICS
    train: Translations

    def __init__(self, task: Task, config: RunConfig, begun: Begun) -> None:
        self.task = task
        data = config.data
        pairs = other = announced(task.read(data.train or "", data))
        self.fingerprints = {"data.train": pairs.fingerprint, "data.eval": None}
        held_out = pairs.held_out(data.held_out_share)
        trained_on = ~held_out
        if data.eval is not None:
            other = announced(task.read(data.eval, data, pairs.columns))
            held_out, self.fingerprints["data.eval"] = np.ones(other.rows, bool), other.fingerprint
        self.columns, self.references = (
            pairs.columns,
            list(itertools.compress(other.read(), held_out)),
        )

        texts = itertools.chain.from_iterable(itertools.compress(pairs.read(), trained_on))
        super().__init__(config, open_start(task, config, texts, "end", begun))
        self.fingerprints["model.name"] = self.start.fingerprint()
        self.prefix = self.start.prefix(data.prefix)
        train = test = tokenised(pairs, self.start, self.prefix, self.max_length)
        if other is not pairs:
            test = tokenised(other, self.start, self.prefix, self.max_length)
        self.train = Translations(train, trained_on)
        self.sizes = self.train.sizes
        self.warn_of_unknowns([train])
        self.held_out = Translations(test, held_out) if self.references else None

    def describe(self) -> list[str]:
        lines = []
        for name, split in (("Training", self.train), ("Evaluation", self.held_out)):
            if split:
                source, target = split.lengths.mean(0)
                lines += [
                    f"{name} on {len(split.sizes):,} pairs, of {source:.1f} and {target:.1f} "
                    "tokens on average",
                    f"  {split.at_limit(self.max_length):,} reach the limit of {self.max_length} "
                    "tokens, and are cut there",
                ]
        return lines if self.held_out else [*lines, NOTHING_HELD_OUT]

    def advice(self, config: RunConfig) -> Defaults:
        width = max(self.start.config.network.width, 128)
        settings = {
            "train.batch_tokens": 512 if self.start.is_trained else 1024,
            "train.label_smoothing": 0.1,
            "optim.beta2": 0.98,
            "optim.lr": (0.15 if self.start.is_trained else 0.3) / width,
        }
        if isinstance(self.start.config.network, Seq2SeqConfig):
            settings["optim.lr"] = (0.2 if self.start.is_trained else 0.8) / max(width, 256)
        if self.start.is_trained:
            return Defaults(settings, fewest_steps=150, epochs=(1, 10))
        return Defaults(settings, fewest_steps=3000, epochs=(3, 100))

    def evaluate(self, model: EncoderDecoder) -> dict[str, float]:
        """Greedy, whatever the final score is decoded with, since this is done again and again."""
        greedy = DecodeConfig(max_new_tokens=self.config.decode.max_new_tokens)
        scores = self._translate(greedy, model)[0]
        return {name: scores[name] for name in METRICS if scores}

    def _translate(
        self, decode: DecodeConfig, model: EncoderDecoder
    ) -> tuple[dict[str, Any], list[str]]:
        if self.held_out is None:
            return {}, []
        positions = max(self.max_length, self.start.config.network.max_positions)
        writer, sources = (
            TextGenerator(self.start, model, positions, self.train.length_ratio),
            self.held_out.sources(),
        )
        outputs = writer.texts(sources, writer.results(sources, decode))
        references = [target for _, target in self.references]
        scores = metrics(outputs, references, **vars(self.config.eval))
        return scores | {"loss": mean_loss(model, self.held_out, self.mesh)}, outputs

    def save(self, path: Path, model: EncoderDecoder) -> None:
        details = {
            "task": "translate",
            "text": self.columns.text,
            "label": self.columns.label,
            "max_length": self.max_length,
            "prefix": self.prefix,
            "length_ratio": self.train.length_ratio,
        }
        self.export(path, model, details)

    def score(self, saved: EncoderDecoder, examples: int) -> EvalResults:
        results, outputs = self._translate(self.config.decode, saved)
        if not results:
            return EvalResults(self.cost(saved, examples), {})
        sources, targets = zip(*self.references, strict=True)
        copied = metrics(sources, targets, **vars(self.config.eval))
        results["baseline"] = {name: copied[name] for name in ("bleu", "chrf")}
        note = (
            f"BLEU is {results['bleu_signature']}, with {self.config.decode.beams} beam(s). The "
            "curve is of greedy decoding. The training loss has label smoothing, and the "
            "evaluation loss has none."
        )
        rows = list(zip(sources, targets, outputs, strict=True))
        return EvalResults(
            results | self.cost(saved, examples),
            {
                "baseline": "copies the source",
                "note": note,
                "sample_columns": ("source", "reference", "the model's translation"),
                "samples": rows[:: -(-len(rows) // SAMPLES)],
            },
        )
