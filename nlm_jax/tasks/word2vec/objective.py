"""word2vec's objectives: predict the words around each word, or each word from those around it."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import Word2VecConfig
from nlm_jax.data.batching.order import Order
from nlm_jax.data.batching.packing import EMPTY, Placement, counting, round_up
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.inference.forward import summed
from nlm_jax.ops.linear import matmul
from nlm_jax.parameters import Parameters, split_parameters
from nlm_jax.runtime.sharding import row_devices
from nlm_jax.training.interface import Batch, Work

ROW = 32  # words, which share as many negative samples
LONGEST_LINE = 256  # words; a longer one is several examples
SCORED_AT_ONCE = 8192  # words
WORDS, PREDICTED = "encoder.words", "predicted"


class Sampling:
    """The random choices of Mikolov et al. (2013), from how often each word occurs."""

    def __init__(self, counts: Float[np.ndarray, " words"], subsample: float, window: int) -> None:
        self.window = window
        shares = np.maximum(counts, 1e-9) / counts.sum()
        rarity = subsample / shares if subsample else np.ones(len(counts))
        self.kept = np.minimum(np.sqrt(rarity) + rarity, 1)  # as their program has it
        self.share_kept = float(shares @ self.kept)
        self._noise = np.cumsum(counts**0.75)

    def noise(self, draws: np.random.RandomState, rows: int) -> Int[np.ndarray, "rows words"]:
        """Draw the negative samples, each word by its count to the power of 3/4."""
        found = self._noise.searchsorted(
            self._noise[-1] * draws.random_sample((rows, ROW)), "right"
        )
        return found.astype(np.int32)


class Lines:
    """The examples: each line's known words."""

    def __init__(self, tokens: TokenFile, sampling: Sampling) -> None:
        self._ids = tokens.ids
        self.sampling = sampling
        counts = -(-tokens.lengths // LONGEST_LINE) * (tokens.lengths > 1)
        within = LONGEST_LINE * counting(counts)
        self._starts = tokens.starts.repeat(counts) + within
        self.sizes = np.minimum(tokens.lengths.repeat(counts) - within, LONGEST_LINE)

    def fill(self, placement: Placement, length: int) -> Batch:
        """Lay out these lines with fixed draws. A row has ROW words, whatever the length."""
        return self.batch(placement[placement != EMPTY], np.random.RandomState(0), len(placement))

    def batch(
        self, chosen: Int[np.ndarray, " lines"], draws: np.random.RandomState, rows: int
    ) -> Batch:
        """Lay the kept words end to end, and cut them into a multiple of so many rows.

        Each row also holds a window's length of its neighbours, so that a cut loses no pair.
        """
        sizes = self.sizes[chosen]
        window = self.sampling.window
        ids = self._ids[self._starts[chosen].repeat(sizes) + counting(sizes)]
        kept = draws.random_sample(len(ids)) < self.sampling.kept[ids]
        ids, segments = ids[kept], np.arange(1, len(chosen) + 1).repeat(sizes)[kept]
        reach = draws.randint(1, window + 1, len(ids))  # Near words thus count for more.
        rows = round_up(max(len(ids), 1) / ROW, rows)
        places = ROW * np.arange(rows)[:, None] + np.arange(ROW + 2 * window)
        batch = {
            name: np.pad(values, (window, rows * ROW + window - len(ids)))[places].astype(np.int32)
            for name, values in {"ids": ids, "segments": segments, "reach": reach}.items()
        }
        return batch | {"noise": self.sampling.noise(draws, rows)}


class WordBatches:
    """A run's batches, with new draws at each step."""

    def __init__(self, lines: Lines, order: Order, row_multiple: int, work: Work) -> None:
        self._lines = lines
        self._order = order
        self.work = work
        # Nearly every batch fits in these rows. One that keeps more words gets twice as many.
        words = lines.sizes.sum() / order.steps_per_epoch
        usual = words * lines.sampling.share_kept + 3 * math.sqrt(words) + lines.sizes.max() / 2
        self._rows = round_up(usual / ROW, row_multiple)

    def __call__(self, step: int) -> Batch:
        draws = np.random.RandomState([self._order.seed, step, 1])
        return self._lines.batch(self._order.batch(step), draws, self._rows)

    def examples(self, step: int) -> int:
        return len(self._order.batch(step))

    def shapes(self) -> list[Batch]:
        return [self(0)]


@dataclass(frozen=True)
class Objective:
    """The loss of negative sampling, from only those rows of the tables that a batch reads."""

    config: Word2VecConfig
    negatives: int

    def rows_read(self, batch: Batch) -> dict[str, Int[Array, "rows some"]]:
        window = self.config.window
        around = batch["ids"]
        centres = around[:, window:-window]
        given, wanted = (around, centres) if self.config.objective == "cbow" else (centres, around)
        return {WORDS: given, PREDICTED: jnp.concatenate([wanted, batch["noise"]], axis=1)}

    def loss_of_rows(self, rows: Parameters, batch: Batch) -> tuple[Array, Array]:
        """Return the sum of the losses of the predictions, and how many there are."""
        window = self.config.window
        segments = batch["segments"]
        distances = jnp.abs(window + jnp.arange(ROW)[:, None] - jnp.arange(ROW + 2 * window))
        near = (distances > 0) & (distances <= batch["reach"][:, window:-window, None])
        pairs = near & ops.segment_mask(segments[:, window:-window], segments)
        vectors = rows[WORDS]
        true, noise = rows[PREDICTED][:, :-ROW], rows[PREDICTED][:, -ROW:]
        if self.config.objective == "cbow":  # The mean of the context predicts its own centre.
            counts = pairs.sum(-1, keepdims=True)
            vectors = matmul(pairs / jnp.maximum(counts, 1), vectors, "float32")
            pairs = jnp.eye(ROW, dtype=bool) & (counts > 0)
        loss = ops.negative_sampling_loss(vectors, true, pairs, noise, self.negatives)
        return loss, pairs.sum(dtype=jnp.float32)

    def __call__(self, module: Any, batch: Batch) -> tuple[Array, Array]:
        tables = split_parameters(module)[1]
        ids = self.rows_read(batch)
        return self.loss_of_rows({name: tables[name][ids[name]] for name in ids}, batch)

    def baseline(self) -> float:
        """Return the loss of the best constant score."""
        k = self.negatives
        return math.log(1 + k) + k * math.log(1 + 1 / k)

    def held_out_loss(self, module: Any, lines: Lines, mesh: Mesh) -> dict[str, float]:
        """Score with the same draws each time. There is no score if they leave no pair."""
        rows = round_up(SCORED_AT_ONCE / ROW, row_devices(mesh))
        parts = lines.sizes.cumsum() // (SCORED_AT_ONCE - LONGEST_LINE)
        work = (
            lines.batch(np.flatnonzero(parts == part), np.random.RandomState(part), rows)
            for part in np.unique(parts)
        )
        loss, pairs = summed(module, mesh, self, work) + np.zeros(2)
        return {"loss": float(loss / pairs)} if pairs else {}
