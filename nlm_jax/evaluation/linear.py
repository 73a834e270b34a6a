"""Linear models under a task's own loss: the probe that starts a head, and the baselines."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int
from threadpoolctl import threadpool_limits

from nlm_jax.data.batching.packing import power_of_two

Features: TypeAlias = Float[np.ndarray, "items features"] | scipy.sparse.csr_matrix
ITERATIONS = 100
# The biases are all but free. This keeps that of a class with no rows finite.
BIAS_PENALTY = 0.01


def with_round_rows(array: np.ndarray) -> np.ndarray:
    """Add rows of zeros up to a power of two, so that files of like size share a program."""
    more = power_of_two(len(array)) - len(array)
    return np.concatenate([array, np.zeros((more, *array.shape[1:]), array.dtype)])


class Linear(NamedTuple):
    kernel: Float[np.ndarray, "features outputs"]
    bias: Float[np.ndarray, " outputs"]

    def __call__(self, features: Features) -> Float[np.ndarray, "items outputs"]:
        return features @ self.kernel + self.bias


class LinearProblem(NamedTuple):
    """Targets to fit from any features. Cross-entropy makes it a logistic regression."""

    losses: Callable[[Array, Array], Float[Array, " items"]]
    outputs: int
    targets: np.ndarray  # of each item
    weights: Float[np.ndarray, " items"]
    owners: Int[np.ndarray, " items"]  # the example that each item is of

    def fit(self, features: Features, used: Bool[np.ndarray, " items"], c: float) -> Linear:
        """Minimise the summed loss of the `used` items plus |W|^2 / 2c, by L-BFGS.

        Dense features are centred and scaled to a length of about 1 first, which TF-IDF's rows
        have already. So one `c` suits every encoder.
        """
        from scipy.optimize import minimize  # slow to import

        centre, length = np.zeros(features.shape[1]), 1.0
        if isinstance(features, np.ndarray):
            centre = features[used].mean(0)
            length = float(np.sqrt(features[used].var(0).sum())) or 1.0
            features = (features - centre) / length
        # Unused items weigh nothing, so that every fold runs the same compiled loss.
        weights = with_round_rows((self.weights * used).astype(np.float32))
        targets = with_round_rows(self.targets)

        def unpacked(flat: np.ndarray) -> Linear:
            table = flat.reshape(-1, self.outputs).astype(np.float32)
            return Linear(table[:-1], table[-1])

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            kernel, bias = model = unpacked(flat)
            outputs = with_round_rows(model(features).astype(np.float32))
            loss, slopes = jax.device_get(_total_and_slopes(self.losses, outputs, targets, weights))
            slopes = slopes[: len(used)]
            penalty = np.square(kernel).sum() / c + BIAS_PENALTY * bias @ bias
            gradient = features.T @ slopes + kernel / c, slopes.sum(0) + BIAS_PENALTY * bias
            return float(loss + penalty / 2), np.vstack(gradient).ravel().astype(np.float64)

        start = np.zeros((features.shape[1] + 1) * self.outputs)
        options = {"maxiter": ITERATIONS, "ftol": 1e-5}
        # NumPy and SciPy each have a pool of threads, whose waiting would starve the other's.
        with threadpool_limits(1, "blas"):
            best = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        kernel, bias = unpacked(best.x)
        return Linear(kernel / length, bias - centre @ kernel / length)


@partial(jax.jit, static_argnums=0)
def _total_and_slopes(
    losses: Callable[[Array, Array], Array], outputs: Array, targets: Array, weights: Array
) -> tuple[Float[Array, ""], Float[Array, "items outputs"]]:
    return jax.value_and_grad(lambda x: (losses(x, targets) * weights).sum())(outputs)
