"""Training an encoder-decoder to turn one text into another."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from nlm_jax.api.jobs.generative import GenerativeJob
from nlm_jax.api.jobs.job import NOTHING_HELD_OUT, Advice, Findings, announced
from nlm_jax.api.jobs.start import Begun, open_start
from nlm_jax.config.networks import Seq2SeqConfig
from nlm_jax.config.run import DecodeConfig, RunConfig
from nlm_jax.data.pairs import read_pairs
from nlm_jax.models import EncoderDecoder
from nlm_jax.tasks import translate
from nlm_jax.tasks.next_token import mean_loss
from nlm_jax.tasks.translate import Translations
from nlm_jax.tasks.writing import Writer

SAMPLES = 20


class TranslationJob(GenerativeJob):
    metric_names: Sequence[str] = translate.METRICS
    train: Translations

    def __init__(self, config: RunConfig, begun: Begun) -> None:
        data = config.data
        pairs = other = announced(read_pairs(data.train or "", data))
        self.fingerprints = {"data.train": pairs.fingerprint, "data.eval": None}
        held_out = pairs.held_out(data.held_out_share)
        trained_on = ~held_out
        if data.eval is not None:
            other = announced(read_pairs(data.eval, data, pairs.columns))
            held_out, self.fingerprints["data.eval"] = np.ones(other.rows, bool), other.fingerprint
        self.columns, self.references = (
            pairs.columns,
            list(itertools.compress(other.read(), held_out)),
        )

        texts = itertools.chain.from_iterable(itertools.compress(pairs.read(), trained_on))
        super().__init__(config, open_start(config, "encoder-decoder", texts, "end", begun))
        self.fingerprints["model.name"] = self.start.fingerprint()
        self.prefix = self.start.prefix(data.prefix)
        train = test = translate.tokenised(pairs, self.start, self.prefix, self.max_length)
        if other is not pairs:
            test = translate.tokenised(other, self.start, self.prefix, self.max_length)
        self.train = Translations(train, trained_on)
        self.warn_of_unknowns(train)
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

    def advice(self, config: RunConfig) -> Advice:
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
            return Advice(settings, fewest_steps=150, epochs=(1, 10))
        return Advice(settings, fewest_steps=3000, epochs=(3, 100))

    def evaluate(self, config: RunConfig, mesh: Mesh, model: EncoderDecoder) -> dict[str, float]:
        """Greedy, whatever the final score is decoded with, since this is done again and again."""
        greedy = DecodeConfig(max_new_tokens=config.decode.max_new_tokens)
        scores = self._translate(config, greedy, mesh, model)[0]
        return {name: scores[name] for name in translate.METRICS if scores}

    def _translate(
        self, config: RunConfig, decode: DecodeConfig, mesh: Mesh, model: EncoderDecoder
    ) -> tuple[dict[str, Any], list[str]]:
        if self.held_out is None:
            return {}, []
        positions = max(self.max_length, self.start.config.network.max_positions)
        writer, sources = (
            Writer(self.start, model, positions, self.train.length_ratio),
            self.held_out.sources(),
        )
        outputs = writer.texts(sources, writer.results(sources, decode))
        references = [target for _, target in self.references]
        scores = translate.metrics(outputs, references, **vars(config.eval))
        return scores | {"loss": mean_loss(model, self.held_out, mesh)}, outputs

    def save(self, path: Path, model: EncoderDecoder, task: Any) -> None:
        details = {
            "task": "translate",
            "text": self.columns.text,
            "label": self.columns.label,
            "max_length": self.max_length,
            "prefix": self.prefix,
            "length_ratio": self.train.length_ratio,
        }
        self.start.save(path, model, details)

    def score(
        self, config: RunConfig, saved: EncoderDecoder, mesh: Mesh, examples: int
    ) -> Findings:
        results, outputs = self._translate(config, config.decode, mesh, saved)
        if not results:
            return Findings(self.cost(saved, examples), {})
        sources, targets = zip(*self.references, strict=True)
        copied = translate.metrics(sources, targets, **vars(config.eval))
        results["baseline"] = {name: copied[name] for name in ("bleu", "chrf")}
        rows = list(zip(sources, targets, outputs, strict=True))
        return Findings(
            results | self.cost(saved, examples),
            {
                "baseline": "copies the source",
                "sample_columns": ("source", "reference", "the model's translation"),
                "samples": rows[:: -(-len(rows) // SAMPLES)],
            },
        )
