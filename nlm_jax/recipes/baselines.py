"""What a fine-tuned encoder must beat to be worth its cost: two linear models."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nlm_jax.data.layouts.examples import Example
from nlm_jax.evaluation.calibration import cross_calibrated
from nlm_jax.evaluation.linear import Features
from nlm_jax.tasks.head_rows import TextRows
from nlm_jax.tasks.heads import HeadTask
from nlm_jax.tokenizers.scripts import WORD

BASELINE_C = 10.0
MOST_WEIGHTS = 2_000_000  # of the word-count model, whose optimizer keeps some twenty copies


class Trial(NamedTuple):
    """One fit: the training examples that it learns from, and the scored ones that it answers."""

    learns: Bool[np.ndarray, " train"]
    answers: Bool[np.ndarray, " scored"]


def linear_baselines(
    task: HeadTask,
    train: TextRows,
    scored: TextRows,
    trials: Sequence[Trial],
    frozen: tuple[Float[np.ndarray, "train width"], Float[np.ndarray, "scored width"]] | None,
) -> dict[str, dict[str, float]]:
    """Score each linear model, with the model's own loss, class weights, rows and calibration."""

    def metrics(features: Sequence[tuple[Features, Features]]) -> dict[str, float]:
        outputs = np.zeros((len(scored.examples), problem.outputs), np.float32)
        for (learnt, asked), (learns, answers) in zip(features, trials, strict=True):
            outputs[answers] = problem.fit(learnt, learns, BASELINE_C)(asked[answers])
        outputs = cross_calibrated(task.calibration, task.units(outputs), scored.targets)
        return task.metrics(outputs, scored)

    problem = task.linear_problem(train)
    counts = [_word_counts(train, scored, trial, problem.outputs) for trial in trials]
    found = {"word_counts": metrics(counts)}
    return found | ({"frozen_encoder": metrics([frozen] * len(trials))} if frozen else {})


def _word_counts(
    train: TextRows, scored: TextRows, trial: Trial, outputs: int
) -> tuple[Features, Features]:
    """Return the TF-IDF of words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    counter = TfidfVectorizer(
        token_pattern=WORD,
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=MOST_WEIGHTS // outputs,
        dtype=np.float32,
    )
    learnt, asked = _whole_texts(train.examples), _whole_texts(scored.examples)
    counter.fit(learnt[trial.learns])
    return counter.transform(learnt), counter.transform(asked)


def _whole_texts(examples: Sequence[Example]) -> np.ndarray:
    return np.array([" | ".join(example.texts) for example in examples], object)
