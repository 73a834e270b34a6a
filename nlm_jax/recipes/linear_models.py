"""Linear models: the probe that a new head starts from, and the baselines that a run must beat.

A random head sends noise into the encoder, and a small file has too few steps to recover from it.
So the head is first fitted to the frozen encoder's vectors (LP-FT, Kumar et al. 2022).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self, cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float

from nlm_jax import console
from nlm_jax.config.run import RunConfig
from nlm_jax.evaluation.calibration import cross_calibrated
from nlm_jax.evaluation.linear import Features, LinearProblem, with_round_rows
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.parameters import Parameters, join_parameters, split_parameters
from nlm_jax.planning.resolved import ResolvedRun
from nlm_jax.recipes.adaptive_data import AdaptiveData, Chosen
from nlm_jax.runtime.sharding import put
from nlm_jax.tasks.head_rows import Indices, TextRows
from nlm_jax.tasks.heads import SMALL_FILE
from nlm_jax.tasks.task import Metrics
from nlm_jax.tokenizers.scripts import WORD

BASELINE_C = 10.0
MOST_WEIGHTS = 2_000_000  # of the word-count model, whose optimizer keeps some twenty copies
MOST_LINEAR_ROWS = 20_000  # that the probe and the baselines learn from
# A probe with a weaker penalty fits the rows outright, and leaves the encoder nothing to learn.
# The more classes there are, the larger the logits that it takes to tell them apart.
C_FOR_EACH_CLASS = 0.1
HIDDEN_DEVIATION = 0.5  # of the hidden layer's inputs, at which tanh is still nearly a line


def sample_of(data: AdaptiveData, config: RunConfig) -> tuple[Indices, Any]:
    """Choose the examples that linear models learn from, with their rows. A brief run has fewer."""
    count, train = len(data.train.examples), config.train
    trained_on = max(SMALL_FILE, (train.steps or 0) * (train.batch_size or 0))
    trained_on = count if config.is_open_ended else trained_on
    affordable = data.task.probe_tokens * count // int(data.train.sizes.sum())
    shuffled = np.random.RandomState(0).permutation(count)
    sample = np.sort(shuffled[: max(1, min(trained_on, affordable, MOST_LINEAR_ROWS))])
    return sample, data.train if len(sample) == count else data.train.subset(sample)


@dataclass(frozen=True)
class Probe:
    sample: Indices  # of the training examples
    features: Float[np.ndarray, "items width"]  # what the head reads from the frozen encoder
    problem: LinearProblem

    @classmethod
    def of(cls, data: AdaptiveData, frozen: Any, config: RunConfig, mesh: Mesh) -> Self:
        """Read a sample of the training examples with the frozen encoder."""
        sample, rows = sample_of(data, config)
        with console.spinner("Reading the texts with the frozen encoder"):
            return cls(sample, rows.features(frozen, mesh), data.task.linear_problem(rows))

    def started(self, model: Any, learns: Bool[np.ndarray, " examples"]) -> Any:
        """Return the model with a head that is fitted to these training examples alone."""
        used, features = learns[self.sample][self.problem.owners], self.features
        if not used.any():
            return model
        if isinstance(model.head, SequenceHead):
            model = _with(model, _centring(model.head, features[used]))
            features = np.asarray(model.head.transform(with_round_rows(features)))[: len(features)]
        c = C_FOR_EACH_CLASS * max(2, self.problem.outputs)
        kernel, bias = self.problem.fit(features, used, c)
        return _with(model, {"head.output.kernel": kernel, "head.output.bias": bias})


def _centring(head: SequenceHead, features: Float[np.ndarray, "items width"]) -> Parameters:
    """Return a hidden layer that only centres these features, and scales them."""
    gain = HIDDEN_DEVIATION / max(float(features.std(0).mean()), 1e-3)
    mean = features.mean(0)
    layer = {"head.hidden.kernel": gain * np.eye(len(mean)), "head.hidden.bias": -gain * mean}
    if not head.config.hidden_bias:  # Then it takes out the mean's direction.
        along = np.outer(mean, mean) / max(mean @ mean, 1e-12)
        layer = {"head.hidden.kernel": gain * (np.eye(len(mean)) - along)}
    return layer | ({"head.norm.scale": np.full(len(mean), HIDDEN_DEVIATION)} if head.norm else {})


def _with(model: Any, changes: Parameters) -> Any:
    graph, parameters = split_parameters(model)
    for name, values in changes.items():
        parameters[name] = put(values.astype(np.float32), parameters[name].sharding)
    return join_parameters(graph, parameters)


def linear_baselines(plan: ResolvedRun, probe: Probe | None, scored: Any) -> dict[str, Metrics]:
    """Score each linear model, with the model's own loss, class weights, splits and calibration."""
    data = cast(AdaptiveData, plan.data)
    task = data.task
    sample, train = sample_of(data, plan.config)
    problem = task.linear_problem(train)
    # Each fit learns from some of the sample, and answers the next of the scored rows.
    learns, counts = [np.ones(len(sample), bool)], [len(scored.examples)]
    if not data.held_out:
        learns = [~fold[sample] for fold in data.folds]
        counts = [fold.sum() for fold in data.folds]
    answers = np.split(np.arange(len(scored.examples)), np.cumsum(counts)[:-1])

    def metrics(features: Sequence[tuple[Features, Features]]) -> Metrics:
        each = zip(features, learns, answers, strict=True)
        parts = [problem.fit(x, used, BASELINE_C)(asked[some]) for (x, asked), used, some in each]
        outputs = task.units(np.concatenate(parts).astype(np.float32))
        return task.metrics(cross_calibrated(task.calibration, outputs, scored.targets), scored)

    with console.spinner("Fitting the baselines"):
        words = [_word_counts(train, scored, used, problem.outputs) for used in learns]
        found = {"word_counts": metrics(words)}
        if data.spec.is_trained:
            vectors = _frozen_vectors(plan, probe, train, scored)
            found["frozen_encoder"] = metrics([vectors] * len(learns))
    return found


def _frozen_vectors(
    plan: ResolvedRun, probe: Probe | None, train: TextRows, scored: TextRows
) -> tuple[Features, Features]:
    """Return the frozen encoder's vectors of both sets of rows, reading only those it has not."""
    data, mesh = cast(AdaptiveData, plan.data), cast(Mesh, plan.mesh)
    if probe and train is data.train and not data.held_out:
        return probe.features, np.concatenate([probe.features[fold] for fold in data.folds])
    frozen = plan.module()
    return probe.features if probe else train.features(frozen, mesh), scored.features(frozen, mesh)


def _word_counts(
    train: TextRows, scored: TextRows, learns: Chosen, outputs: int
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
    learnt, asked = ([" | ".join(e.texts) for e in rows.examples] for rows in (train, scored))
    counter.fit(compress(learnt, learns))
    return counter.transform(learnt), counter.transform(asked)
