"""word2vec's objectives: predict the words around each word, or each word from those around it."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.data.batching.packing import round_up
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.inference.forward import summed
from nlm_jax.ops.linear import matmul
from nlm_jax.parameters import Parameters, split_parameters
from nlm_jax.runtime.sharding import row_devices

METRICS = ("loss",)
ROW = 32  # words, which share as many negative samples
LONGEST_LINE = 256  # words; a longer one is several examples
SCORED_AT_ONCE = 8192  # words
WORDS, PREDICTED = "encoder.words", "predicted"


class Lines:
    """The examples: each line's known words."""

    def __init__(self, tokens: TokenFile) -> None:
        self.tokens, counts = tokens, -(-tokens.lengths // LONGEST_LINE) * (tokens.lengths > 1)
        within = LONGEST_LINE * _counting(counts)
        self.starts = tokens.starts.repeat(counts) + within
        self.sizes = np.minimum(tokens.lengths.repeat(counts) - within, LONGEST_LINE)


def _counting(counts: Int[np.ndarray, " groups"]) -> Int[np.ndarray, " total"]:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


class Sampling:
    """The random choices of Mikolov et al. (2013), from how often each word occurs."""

    def __init__(self, counts: Float[np.ndarray, " words"], subsample: float, window: int) -> None:
        self.window, shares = window, np.maximum(counts, 1e-9) / counts.sum()
        rarity = subsample / shares if subsample else np.ones(len(counts))
        self.kept = np.minimum(np.sqrt(rarity) + rarity, 1)  # as their program has it
        self.share_kept = float(shares @ self.kept)
        self._noise = np.cumsum(counts**0.75)

    def batch(
        self, lines: Lines, chosen: np.ndarray, draws: np.random.RandomState, rows: int
    ) -> dict[str, np.ndarray]:
        """The kept words end to end, cut into a multiple of so many rows.

        Each row also holds a window's length of its neighbours, so that a cut loses no pair.
        """
        sizes, window = lines.sizes[chosen], self.window
        ids = lines.tokens.ids[lines.starts[chosen].repeat(sizes) + _counting(sizes)]
        kept = draws.random_sample(len(ids)) < self.kept[ids]
        ids, segments = ids[kept], np.arange(1, len(chosen) + 1).repeat(sizes)[kept]
        reach = draws.randint(1, window + 1, len(ids))  # so near words count for more
        rows = round_up(max(len(ids), 1) / ROW, rows)
        places = ROW * np.arange(rows)[:, None] + np.arange(ROW + 2 * window)
        batch = {
            name: np.pad(values, (window, rows * ROW + window - len(ids)))[places].astype(np.int32)
            for name, values in {"ids": ids, "segments": segments, "reach": reach}.items()
        }
        noise = self._noise.searchsorted(
            self._noise[-1] * draws.random_sample((rows, ROW)), "right"
        )
        return batch | {"noise": noise.astype(np.int32)}


@dataclass(frozen=True)
class Objective:
    config: Word2VecConfig
    negatives: int

    def rows_read(self, batch: dict) -> dict[str, Int[Array, "rows some"]]:
        window, around = self.config.window, batch["ids"]
        centres = around[:, window:-window]
        given, wanted = (around, centres) if self.config.objective == "cbow" else (centres, around)
        return {WORDS: given, PREDICTED: jnp.concatenate([wanted, batch["noise"]], axis=1)}

    def loss_of_rows(self, rows: Parameters, batch: dict) -> tuple[Array, Array]:
        """The sum of the losses of the predictions, and how many there are."""
        window, segments = self.config.window, batch["segments"]
        distances = jnp.abs(window + jnp.arange(ROW)[:, None] - jnp.arange(ROW + 2 * window))
        near = (distances > 0) & (distances <= batch["reach"][:, window:-window, None])
        pairs = near & ops.segment_mask(segments[:, window:-window], segments)
        vectors, true, noise = rows[WORDS], rows[PREDICTED][:, :-ROW], rows[PREDICTED][:, -ROW:]
        if self.config.objective == "cbow":  # the mean of the context predicts its own centre
            counts = pairs.sum(-1, keepdims=True)
            vectors = matmul(pairs / jnp.maximum(counts, 1), vectors, "float32")
            pairs = jnp.eye(ROW, dtype=bool) & (counts > 0)
        loss = ops.negative_sampling_loss(vectors, true, pairs, noise, self.negatives)
        return loss, pairs.sum(dtype=jnp.float32)

    def __call__(self, model: Any, batch: dict) -> tuple[Array, Array]:
        tables, ids = split_parameters(model)[1], self.rows_read(batch)
        return self.loss_of_rows({name: tables[name][ids[name]] for name in ids}, batch)

    def baseline(self) -> float:
        """The loss of the best constant score."""
        k = self.negatives
        return math.log(1 + k) + k * math.log(1 + 1 / k)


def held_out_loss(
    objective: Objective, sampling: Sampling, lines: Lines, mesh: Mesh, model: Any
) -> dict[str, float]:
    """With the same draws each time. Empty if they leave no pair."""
    rows, ends = round_up(SCORED_AT_ONCE / ROW, row_devices(mesh)), lines.sizes.cumsum()
    parts = ends // (SCORED_AT_ONCE - LONGEST_LINE)
    work = (
        sampling.batch(lines, np.flatnonzero(parts == part), np.random.RandomState(part), rows)
        for part in np.unique(parts)
    )
    sums = summed(model, mesh, objective, work) + np.zeros(2)
    return {"loss": float(sums[0] / sums[1])} if sums[1] else {}
