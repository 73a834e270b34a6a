"""The order of examples for a model that earlier runs have trained: what it has not seen is first.

An order is a pure function of a few settings, so those runs' batches can be worked out again.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Int

from nlm_jax.config.run import TrainConfig
from nlm_jax.data.batching.order import EvenOrder, Order, TokenOrder
from nlm_jax.data.batching.packing import Lengths
from nlm_jax.files import read_json
from nlm_jax.hub import ModelSpec
from nlm_jax.training.run_folder import RunFolder

Examples = Int[np.ndarray, " some"]


def history_of(spec: ModelSpec, task: str) -> list[dict[str, Any]]:
    """List a model's runs, oldest first. Nothing is known of one that has left its run folder."""
    if spec.path is None or spec.details.get("task") != task:
        return []
    run, step = RunFolder.around(spec.path) or (None, None)
    if not (run and (step or run.results.exists()) and (stored := run.stored_config())):
        return [{}]
    data, train = stored["data"], stored["train"]
    share = 0 if data["eval"] else data["eval_share"]
    latest = {
        "examples": [stored["fingerprints"]["data.train"], data["max_length"], share],
        "order": {key: train[key] for key in ("seed", "batch_size", "batch_tokens")},
        "steps": step or read_json(run.results)["best_step"],
    }
    return [*stored.get("history", []), latest]


def order_for(sizes: Lengths, train: TrainConfig) -> Order:
    if train.batch_tokens:
        return TokenOrder(sizes, train.batch_tokens, train.seed)
    return EvenOrder(sizes, train.batch_size or 0, train.seed)


def training_order(
    sizes: Lengths, train: TrainConfig, examples: list[Any], history: list[dict[str, Any]]
) -> Order:
    """Put unseen examples first. `examples` identifies them, as the history does."""
    unseen = np.arange(len(sizes))
    for number, run in enumerate(history):
        if run.get("examples") == examples:
            earlier = UnseenFirst(sizes, unseen, TrainConfig(**run["order"]), number)
            unseen = earlier.unseen_after(run["steps"])
    return UnseenFirst(sizes, unseen, train, len(history))


def later_seed(seed: int, earlier_runs: int) -> int:
    return (seed + 1_000_003 * earlier_runs) % 2**31


class UnseenFirst(Order):
    """An order that finishes an earlier run's epoch, and then has shuffles of its own."""

    def __init__(self, sizes: Lengths, unseen: Examples, train: TrainConfig, earlier: int) -> None:
        train = replace(train, seed=later_seed(train.seed, earlier))
        self._unseen, self._whole = unseen, order_for(sizes, train)
        is_begun = len(unseen) < len(sizes)
        self._first = order_for(sizes[unseen], train) if is_begun else self._whole
        self._lead = self._first.steps_per_epoch if is_begun else 0
        super().__init__(len(sizes), self._whole.batch_size, train.seed)

    @property
    def steps_per_epoch(self) -> int:
        return self._whole.steps_per_epoch

    def batch(self, step: int) -> Examples:
        if step < self._lead:
            return self._unseen[self._first.batch(step)]
        return self._whole.batch(step - self._lead)

    def unseen_after(self, steps: int) -> Examples:
        """Return the examples that are left of the epoch that is then under way."""
        left, first = self._unseen, 0
        if steps >= self._lead:
            left = np.arange(self.examples)
            first = steps - (steps - self._lead) % self.steps_per_epoch
        return np.setdiff1d(left, np.concatenate([left[:0], *map(self.batch, range(first, steps))]))
