"""Training word vectors on plain text."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nlm_jax import hub
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.packing import round_up
from nlm_jax.data.layouts.lines import tokenised_lines
from nlm_jax.errors import NlmError
from nlm_jax.models.word2vec import Word2Vec
from nlm_jax.parameters import Parameters
from nlm_jax.runtime.sharding import row_devices
from nlm_jax.tasks.base.job import NOTHING_HELD_OUT, Defaults, EvalResults, Job
from nlm_jax.tasks.base.plain_text import read_corpora
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import Task
from nlm_jax.tasks.word2vec.objective import (
    LONGEST_LINE,
    METRICS,
    ROW,
    Lines,
    Objective,
    Sampling,
    held_out_loss,
)
from nlm_jax.tasks.word2vec.word_space import WordSpace
from nlm_jax.training.tracking import Work

SAMPLES = 12


class Word2VecJob(Job):
    """The trainer takes it as a `SparseTask`, and so updates only the rows that a batch reads."""

    metric_names: Sequence[str] = METRICS
    max_length = LONGEST_LINE

    def __init__(self, task: Task, config: RunConfig, begun: Begun) -> None:
        self.task = task
        corpora = read_corpora(task, config.data)
        (trained_on,), (held_out,), self.fingerprints = corpora
        self.corpus = corpus = trained_on.corpus
        self.start = start = open_start(task, config, corpora.texts(), "start", begun)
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
        self.sizes = self.train.sizes
        if not self.sizes.size:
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

    def advice(self, config: RunConfig) -> Defaults:
        settings = {
            "train.batch_tokens": int(np.clip(self.train.sizes.sum() // 100, 256, 8192)),
            "train.precision": "float32",
            "train.patience": 0,
            "optim.beta2": 0.0,  # which plain descent does not have
            "optim.lr": 0.025 if self.objective.config.objective == "skip-gram" else 0.05,
        }
        return Defaults(settings, fewest_steps=1500, epochs=(5, 100))

    def work(self) -> Work:
        words, config = float(self.train.sizes.mean()), self.objective.config
        products = 2 * (ROW + config.window) * config.width
        return Work(words, 6 * products * words * self.sampling.share_kept)

    def plan_batches(self) -> None:
        """Nearly every batch fits in these rows. One that keeps more words gets twice as many."""
        self._order = self.order(self.config)
        words = self.sizes.sum() / self._order.steps_per_epoch
        usual = words * self.sampling.share_kept + 3 * math.sqrt(words) + self.sizes.max() / 2
        self._rows = round_up(usual / ROW, row_devices(self.mesh))

    def initial_model(self) -> Word2Vec:
        return hub.build(
            self.start, self.objective.config, self.mesh, Word2Vec, self.config.train.seed
        )

    def batch(self, step: int) -> tuple[dict, int]:
        chosen, draws = self._order.batch(step), np.random.RandomState([self._order.seed, step, 1])
        return self.sampling.batch(self.train, chosen, draws, self._rows), len(chosen)

    def example_batches(self) -> list[dict]:
        return [self.batch(0)[0]]

    def rows_read(self, batch: dict) -> dict[str, Array]:
        return self.objective.rows_read(batch)

    def loss_of_rows(self, rows: Parameters, batch: dict) -> tuple[Array, Array]:
        return self.objective.loss_of_rows(rows, batch)

    def loss(self, model: Word2Vec, batch: dict, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        return self.objective(model, batch)

    def evaluate(self, model: Word2Vec) -> dict[str, float]:
        return held_out_loss(self.objective, self.sampling, self.held_out, self.mesh, model)

    def save(self, path: Path, model: Word2Vec) -> None:
        self.export(path, model, {"task": "word2vec", "text": self.corpus.columns.text})

    def score(self, saved: Word2Vec, examples: int) -> EvalResults:
        results: dict[str, Any] = self.evaluate(saved)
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
        return EvalResults(results, details | {"baseline": "gives every pair of words one score"})
