"""Sources and their targets, laid out in rows that an encoder-decoder reads side by side."""

import math

import numpy as np
from jaxtyping import Int

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.data.batching.packing import Placement, Shape, lay_out
from nlm_jax.models.cost import training_flops
from nlm_jax.training.interface import Batch

BySide = Int[np.ndarray, "pairs 2"]  # a number for each pair's source, and one for its target


class PairLayout:
    """The sizes of pairs of these lengths. A target's length leaves out its start token."""

    def __init__(self, lengths: BySide) -> None:
        # The two sides' rows are as long as they need to be on average, so one size for each pair
        # says whether it fits in both. The floor keeps one lopsided pair from stretching every row.
        totals, longest = lengths.sum(0), lengths.max(0, initial=1)
        self.shares = np.maximum(totals / totals.max(initial=1), longest / (2 * longest.max()))
        self.sizes = np.ceil(lengths / self.shares).max(1).astype(np.int32)

    def fill(
        self,
        stored: Int[np.ndarray, " tokens"],
        starts: BySide,
        lengths: BySide,
        placement: Placement,
        length: int,
    ) -> Batch:
        """Lay out the pairs that lie at `starts` in `stored`, each target after its start token."""

        def side(values: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
            row = math.ceil(length * self.shares[at])
            return lay_out(values, starts[:, at], lengths[:, at], placement, row)

        names = "source_ids", "source_segments", "ids", "segments"
        inputs = dict(zip(names, (*side(stored, 0), *side(stored, 1)), strict=True))
        targets, segments = side(stored[1:], 1)
        return {"inputs": inputs, "targets": targets, "weights": (segments != 0).astype(np.float32)}

    def step_flops(self, network: NetworkConfig, shape: Shape) -> float:
        """Return the FLOPs of training on a batch of this shape."""
        source, target = self.shares * shape.length
        return shape.rows * float(training_flops(network, target, source))
