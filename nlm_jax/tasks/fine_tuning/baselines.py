"""What a fine-tuned encoder must beat to be worth its cost: two linear models."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nlm_jax.data.layouts.examples import Example
from nlm_jax.tasks.fine_tuning.linear import Features
from nlm_jax.tasks.fine_tuning.sequence import Sequences
from nlm_jax.tokenizers.scripts import WORD

BASELINE_C = 10.0
MOST_WEIGHTS = 2_000_000  # of the word-count model, whose optimizer keeps some twenty copies


class Trial(NamedTuple):
    """One fit: the training examples that it learns from, and the scored ones that it answers."""

    learns: Bool[np.ndarray, " train"]
    answers: Bool[np.ndarray, " scored"]


def linear_baselines(
    train: Sequences,
    scored: Sequences,
    trials: Sequence[Trial],
    frozen: tuple[Float[np.ndarray, "train width"], Float[np.ndarray, "scored width"]] | None,
) -> dict[str, dict[str, float]]:
    """Each one's metrics, with the model's own loss, class weights, rows and calibration."""

    def metrics(features: Sequence[tuple[Features, Features]]) -> dict[str, float]:
        outputs = np.zeros((len(scored.examples), task.outputs), np.float32)
        for (learnt, asked), (learns, answers) in zip(features, trials, strict=True):
            outputs[answers] = train.problem.fit(learnt, learns, BASELINE_C)(asked[answers])
        return scored.metrics(scored.cross_calibrated(outputs * task.scale + task.shift))

    task = train.task
    counts = [_word_counts(train, scored, trial) for trial in trials]
    found = {"word_counts": metrics(counts)}
    return found | ({"frozen_encoder": metrics([frozen] * len(trials))} if frozen else {})


def _word_counts(train: Sequences, scored: Sequences, trial: Trial) -> tuple[Features, Features]:
    """The TF-IDF of words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    counter = TfidfVectorizer(
        token_pattern=WORD,
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=MOST_WEIGHTS // train.task.outputs,
        dtype=np.float32,
    )
    learnt, asked = _whole_texts(train.examples), _whole_texts(scored.examples)
    counter.fit(learnt[trial.learns])
    return counter.transform(learnt), counter.transform(asked)


def _whole_texts(examples: Sequence[Example]) -> np.ndarray:
    return np.array([" | ".join(example.texts) for example in examples], object)
