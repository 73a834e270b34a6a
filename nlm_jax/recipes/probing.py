"""Starting a new head from a linear probe of the frozen encoder (LP-FT, Kumar et al. 2022).

A random head sends noise into the encoder, and a small file has too few steps to recover from it.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float

from nlm_jax import console
from nlm_jax.config.run import RunConfig
from nlm_jax.evaluation.linear import LinearProblem, with_round_rows
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.parameters import Parameters, join_parameters, split_parameters
from nlm_jax.recipes.adaptive_data import AdaptiveData
from nlm_jax.runtime.sharding import put
from nlm_jax.tasks.head_rows import Indices
from nlm_jax.tasks.heads import SMALL_FILE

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
