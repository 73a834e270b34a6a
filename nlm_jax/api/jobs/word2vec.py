"""Training word vectors on plain text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from nlm_jax.api.jobs.history import training_order
from nlm_jax.api.jobs.job import NOTHING_HELD_OUT, Advice, Findings, read_corpora
from nlm_jax.api.jobs.start import Begun, open_start
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.lines import tokenised_lines
from nlm_jax.data.order import Order
from nlm_jax.errors import NlmError
from nlm_jax.models.word2vec import Word2Vec
from nlm_jax.sharding import AnyMesh
from nlm_jax.tasks import word2vec
from nlm_jax.tasks.word2vec import ROW, ContextPrediction, Lines, Objective, Sampling
from nlm_jax.tasks.word_space import WordSpace
from nlm_jax.training.tracking import Work

SAMPLES = 12


class Word2VecJob:
    metric_names: Sequence[str] = word2vec.METRICS
    max_length = word2vec.LONGEST_LINE

    def __init__(self, config: RunConfig, begun: Begun) -> None:
        if config.train.precision == "bfloat16":
            raise NlmError("word2vec trains in float32.\nLeave out train.precision.")
        trained_on, held_out, self.fingerprints = read_corpora(config)
        self.corpus = corpus = trained_on.corpus
        texts = (passage.text for passage in corpus.passages(trained_on.span))
        self.start = start = open_start(config, "encoder", texts, "start", begun)
        self.fingerprints["model.name"] = start.fingerprint()
        if start.is_trained and not start.holds("predicted"):
            raise NlmError(
                f"{start.name} has word vectors, but not the second table that training needs.\n"
                "Start from a run of nlm train word2vec, or from skip-gram or cbow."
            )
        self.train, self.held_out = (
            Lines(tokenised_lines(*part, start.tokenizer, framed=False))
            for part in (trained_on, held_out)
        )
        if not self.train.sizes.size:
            raise NlmError(
                f"No line of {corpus.source} has two known words.\nGive running text, a sentence "
                "or more on each line."
            )
        network, counts = start.config.network, self.train.tokens.counts(start.tokenizer.vocab_size)
        assert isinstance(network, Word2VecConfig)
        self.objective = Objective(network, config.train.negatives)
        self.sampling = Sampling(counts, config.train.subsample, network.window)

    def describe(self) -> list[str]:
        lines = [
            f"Training on {self.train.sizes.sum():,} known words, of which subsampling keeps "
            f"{self.sampling.share_kept:.0%} in each epoch"
        ]
        held_out = self.held_out.sizes.sum()
        return [*lines, f"Evaluation on {held_out:,} known words" if held_out else NOTHING_HELD_OUT]

    def advice(self, config: RunConfig) -> Advice:
        settings = {
            "train.batch_tokens": int(np.clip(self.train.sizes.sum() // 100, 256, 8192)),
            "train.precision": "float32",
            "optim.beta2": 0.0,  # which plain descent does not have
            "optim.lr": 0.025 if self.objective.config.objective == "skip-gram" else 0.05,
        }
        return Advice(settings, fewest_steps=1500, epochs=(5, 100))

    def order(self, config: RunConfig) -> Order:
        return training_order(self, self.train.sizes, config)

    def activation_bytes(self) -> float:
        return 32 * (self.objective.config.width + ROW) * self.train.sizes.mean()

    def work(self) -> Work:
        words, config = float(self.train.sizes.mean()), self.objective.config
        products = 2 * (ROW + config.window) * config.width
        return Work(words, 6 * products * words * self.sampling.share_kept)

    def set_up(self, config: RunConfig, mesh: AnyMesh) -> tuple[Word2Vec, ContextPrediction]:
        data: Any = self.train, self.held_out, self.order(config), mesh
        task = ContextPrediction(self.objective, self.sampling, *data)
        return self.start.whole(Word2Vec, self.objective.config, mesh, config.train.seed), task

    def save(self, path: Path, model: Word2Vec, task: Any) -> None:
        self.start.save(path, model, {"task": "word2vec", "text": self.corpus.columns.text})

    def score(self, config: RunConfig, saved: Word2Vec, mesh: Mesh, examples: int) -> Findings:
        results: dict[str, Any] = word2vec.held_out_loss(
            self.objective, self.sampling, self.held_out, mesh, saved
        )
        if results:
            results["baseline"] = {"loss": self.objective.baseline()}
        space = WordSpace(*self.start.word_vectors(saved.encoder.words[...]))
        ranks = np.geomspace(1, len(space.words), SAMPLES).astype(int) - 1
        words = [word for word in dict.fromkeys(space.words[r] for r in ranks) if word.isalnum()]
        near = (", ".join(found["word"] for found in space.neighbours(word)) for word in words)
        details = {
            "sample_columns": ("word", "nearest"),
            "samples": list(zip(words, near, strict=True)),
        }
        return Findings(results, details | {"baseline": "gives every pair of words one score"})
