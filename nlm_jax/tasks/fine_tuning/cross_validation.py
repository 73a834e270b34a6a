"""Scoring a small file without giving up any of its rows.

The model that is kept learns from every row. The same recipe is then run again without one fold of
the rows, and that model's outputs on the fold give the score and the calibration.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from zipfile import BadZipFile

import numpy as np
from jaxtyping import Bool, Int

from nlm_jax.config.run import FOLDS, TrainConfig
from nlm_jax.data.batching.order import FoldRun
from nlm_jax.data.split import stratified_folds
from nlm_jax.files import atomically
from nlm_jax.runtime import hosts
from nlm_jax.tasks.base.history import order_for
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.training.run_folder import RunFolder

ENOUGH_ROWS = 200  # to score and calibrate on: their accuracy is within 7 points, 95% of the time
TOKENS_FOR_FOLDS = 60_000  # in an epoch of all the folds together, so long texts run fewer


def usual_folds(train: Split, evidence: int) -> int:
    """How many to run. Each costs most of a training run."""
    needed = math.ceil(ENOUGH_ROWS * FOLDS / max(evidence, 1))
    return max(1, min(FOLDS, needed, TOKENS_FOR_FOLDS // int(train.sizes.sum())))


def held_out_folds(
    keys: Sequence[Hashable], strata: Sequence[Hashable], count: int
) -> list[Bool[np.ndarray, " examples"]]:
    """The examples of each. A file of very few distinct texts has fewer folds."""
    fold_of = stratified_folds(keys, strata, FOLDS)
    folds = (fold_of == number for number in range(count))
    return [fold for fold in folds if fold.any() and not fold.all()]


def leg_without(fold: Bool[np.ndarray, " examples"], train: Split, config: TrainConfig) -> FoldRun:
    """As many epochs as the whole run has, over the other folds."""
    items = np.flatnonzero(~fold[train.owners])
    steps = math.ceil((config.steps or 0) * len(items) / len(train.sizes))
    return FoldRun(items, order_for(train.sizes[items], config), steps)


def schedule_steps(leg: FoldRun, steps: int) -> Int[np.ndarray, " leg"]:
    """A fold goes through the whole run's schedule of learning rates, a little faster."""
    return np.arange(leg.steps) * steps // leg.steps


def resumably(
    run: RunFolder, count: int, outputs_of: Callable[[int], np.ndarray]
) -> list[np.ndarray]:
    """Each fold's outputs, which the folder keeps so that a resumed run need not repeat it."""
    finished, path = [], run.folds
    # If the file is missing or damaged, the folds run again.
    with suppress(FileNotFoundError, EOFError, ValueError, BadZipFile), np.load(path) as stored:
        finished = [stored[name] for name in stored.files]
    for number in range(len(finished), count):
        finished.append(outputs_of(number))
        if hosts.is_first():
            with atomically(path) as draft, draft.open("wb") as file:
                np.savez(file, *finished)
            run.publish()
    return finished
