"""Starting a new head from a linear probe of the frozen encoder (LP-FT, Kumar et al. 2022).

A random head sends noise into the encoder, and a small file has too few steps to recover from it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from nlm_jax.models.classifier import SequenceHead
from nlm_jax.parameters import Parameters, join_parameters, split_parameters
from nlm_jax.runtime.sharding import put
from nlm_jax.tasks.fine_tuning.linear import LinearProblem, with_round_rows

# A probe with a weaker penalty fits the rows outright, and leaves the encoder nothing to learn.
# The more classes there are, the larger the logits that it takes to tell them apart.
C_FOR_EACH_CLASS = 0.1
HIDDEN_DEVIATION = 0.5  # of the hidden layer's inputs, at which tanh is still nearly a line


@dataclass(frozen=True)
class Probe:
    features: Float[np.ndarray, "items width"]  # what the head reads from the frozen encoder
    problem: LinearProblem

    def started(self, model: Any, examples: Bool[np.ndarray, " examples"]) -> Any:
        """The model with a head that is fitted to those examples alone."""
        used, features = examples[self.problem.owners], self.features
        if not used.any():
            return model
        if isinstance(model.head, SequenceHead):
            model = _with(model, _centring(model.head, features[used]))
            features = np.asarray(model.head.transform(with_round_rows(features)))[: len(features)]
        c = C_FOR_EACH_CLASS * max(2, self.problem.outputs)
        kernel, bias = self.problem.fit(features, used, c)
        return _with(model, {"head.output.kernel": kernel, "head.output.bias": bias})


def _centring(head: SequenceHead, features: Float[np.ndarray, "items width"]) -> Parameters:
    """A hidden layer that only centres these features, and scales them."""
    gain, mean = HIDDEN_DEVIATION / max(float(features.std(0).mean()), 1e-3), features.mean(0)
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
