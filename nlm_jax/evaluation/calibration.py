"""Making probabilities mean what they say, from logits of rows that were not trained on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Bool, Float, Int

from nlm_jax.config.run import FOLDS
from nlm_jax.evaluation.intervals import wilson
from nlm_jax.parameters import ModuleType, join_parameters, split_parameters

BINS = 10
SCALES = (0.02, 20)  # a scale above 0 keeps the classes in their order
THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # of the confidence that is asked for
FEWEST_ANSWERED = 20  # rows, whose accuracy is worth telling


class Calibration(NamedTuple):
    """A line that logits go through. It folds into the output layer, so it costs nothing."""

    scale: float = 1.0
    shift: float | Float[np.ndarray, " classes"] = 0.0

    def __call__(self, logits: Float[np.ndarray, "*any"]) -> Float[np.ndarray, "*any"]:
        return logits * self.scale + self.shift


class Decisions(NamedTuple):
    """How sure the model was of each of its answers, and which of them were right."""

    confidence: Float[np.ndarray, " decisions"]
    right: Bool[np.ndarray, " decisions"]

    def binned(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the count, mean confidence and accuracy of each bin that is not empty."""
        bins = np.minimum(self.confidence * BINS, BINS - 1).astype(int)
        counts, sure, right = (np.bincount(bins, of) for of in (None, *self))
        some = counts > 0
        return counts[some], sure[some] / counts[some], right[some] / counts[some]

    def by_row(self, rows: int) -> "Decisions":
        """Join a row's decisions: it is as sure as the least sure, and right if all are."""
        confidence, right = (values.reshape(rows, -1) for values in self)
        return Decisions(confidence.min(1), np.asarray(right.all(1)))

    def calibration_error(self) -> float:
        """Return the expected calibration error: the mean gap of confidence and accuracy."""
        counts, confidence, accuracy = self.binned()
        return float(np.average(np.abs(confidence - accuracy), weights=counts))


def top_choices(
    logits: Float[np.ndarray, "rows classes"], targets: Int[np.ndarray, " rows"]
) -> Decisions:
    return Decisions(scipy.special.softmax(logits, axis=-1).max(-1), logits.argmax(-1) == targets)


def temperature_scaling(
    logits: Float[np.ndarray, "rows classes"],
    targets: Int[np.ndarray, " rows"],
    lean: Float[np.ndarray, " classes"] | None = None,
    weights: Float[np.ndarray, " rows"] | None = None,
) -> Calibration:
    """Fit the scale with the least cross-entropy (Guo et al. 2017), which changes no prediction.

    With a `lean`, some multiple of it is added too. That does change predictions: it makes up for
    a model that favours or neglects the small classes.
    """
    from scipy.optimize import minimize  # slow to import

    if not len(logits):
        return Calibration()
    logits, rows = logits.astype(np.float64), np.arange(len(logits))
    direction = np.zeros(logits.shape[1]) if lean is None else lean - lean.mean()
    weights = np.ones(len(rows)) if weights is None else weights / weights.mean()
    others = logits.copy()
    others[rows, targets] = -np.inf
    # As if one more row had gone to its runner-up, so that a few right ones give no certainty.
    wanted, doubt = np.zeros_like(logits), 1 / (len(rows) + 2)
    wanted[rows, targets] += 1 - doubt
    wanted[rows, others.argmax(-1)] += doubt

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        scale, amount = line
        logs = scipy.special.log_softmax(scale * logits + amount * direction, axis=-1)
        slopes = weights[:, None] * (np.exp(logs) - wanted)
        # The penalty keeps a slight lean from being stretched to fit chance.
        total = amount**2 / 2 - weights @ (wanted * logs).sum(-1)
        return total, np.array([(slopes * logits).sum(), amount + slopes.sum(0) @ direction])

    scale, amount = minimize(loss, [1, 0], jac=True, bounds=[SCALES, (None, None)]).x
    return Calibration(float(scale), 0.0 if lean is None else amount * direction)


def toward_macro_f1(line: Calibration, logits: Float[np.ndarray, "rows classes"]) -> Calibration:
    """Shift the line toward the small classes, as far as raises the macro-F1 that it expects.

    A rare class that is hard to tell is seldom the likeliest, so it would hardly ever be predicted.
    """
    if not len(logits):
        return line
    calibrated = line(logits.astype(np.float64))
    probabilities = scipy.special.softmax(calibrated, axis=-1)
    sizes = probabilities.sum(0) + 1e-9
    to_balance = np.log(sizes.max() / sizes)

    def expected_f1(shift: np.ndarray) -> float:
        chosen = (calibrated + shift).argmax(-1)[:, None] == np.arange(len(sizes))
        return (2 * (probabilities * chosen).sum(0) / (chosen.sum(0) + sizes)).mean()

    shift = max(np.outer(np.linspace(0, 1, 21), to_balance), key=expected_f1)
    return Calibration(line.scale, line.shift + shift)


def platt_scaling(
    logits: Float[np.ndarray, "rows classes"], flags: Bool[np.ndarray, "rows classes"]
) -> Calibration:
    """Fit one line for all classes (Platt 1999), moved so that the best threshold is a half."""
    from scipy.optimize import minimize  # slow to import

    if flags.all() or not flags.any():
        return Calibration()
    logits, yes = logits.astype(np.float64).ravel(), flags.sum()
    wanted = np.where(flags.ravel(), (yes + 1) / (yes + 2), 1 / (flags.size - yes + 2))

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = line[0] * logits + line[1]
        slopes = scipy.special.expit(scaled) - wanted
        total = (np.logaddexp(0, scaled) - wanted * scaled).sum()
        return total, np.array([slopes @ logits, slopes.sum()])

    scale, shift = minimize(loss, [1, 0], jac=True, bounds=[SCALES, (None, None)]).x
    # The F1 that the probabilities expect is smoother than the one that these rows happen to have.
    likeliest = np.sort(scipy.special.expit(scale * logits + shift))[::-1]
    expected_f1 = 2 * likeliest.cumsum() / (np.arange(1, len(likeliest) + 1) + likeliest.sum())
    threshold = expected_f1.max() / 2  # which is the best one (Lipton et al. 2014)
    return Calibration(float(scale), float(shift - scipy.special.logit(threshold)))


def cross_calibrated(
    fit: Callable[[np.ndarray, np.ndarray], Calibration],
    logits: Float[np.ndarray, "rows classes"],
    targets: np.ndarray,
) -> Float[np.ndarray, "rows classes"]:
    """Calibrate each fifth of the rows by a line that is fitted to the others."""
    calibrated, parts = logits.copy(), np.arange(len(logits)) % FOLDS
    for in_part in (parts == part for part in range(FOLDS)):
        calibrated[in_part] = fit(logits[~in_part], targets[~in_part])(logits[in_part])
    return calibrated


def rescaled(model: ModuleType, scale: float, shift: float | np.ndarray) -> ModuleType:
    """Return the model whose outputs are scale * output + shift."""
    if scale == 1 and not np.any(shift):
        return model
    graph, parameters = split_parameters(model)
    parameters["head.output.kernel"] = parameters["head.output.kernel"] * scale
    if np.any(shift) or "head.output.bias" in parameters:
        parameters["head.output.bias"] = parameters["head.output.bias"] * scale + shift
    return join_parameters(graph, parameters)


def at_threshold(decisions: Decisions, threshold: float) -> dict[str, float]:
    """Score the answers that are left, when the less confident ones go to a person."""
    right = decisions.right[decisions.confidence >= threshold]
    accuracy = float(right.mean()) if len(right) else float("nan")
    return {"coverage": len(right) / len(decisions.right), "answered_accuracy": accuracy}


def abstention_advice(decisions: Decisions) -> dict[str, Any]:
    """List each threshold that changes something, and the lowest to halve the errors."""
    rows, count, errors = list[dict[str, Any]](), len(decisions.right), 1 - decisions.right.mean()
    for threshold in THRESHOLDS:
        found = at_threshold(decisions, threshold)
        answered, accuracy = round(found["coverage"] * count), found["answered_accuracy"]
        if FEWEST_ANSWERED <= answered < (rows[-1]["answered"] if rows else count):
            caught = 1 - (1 - accuracy) * answered / (errors * count) if errors else 0.0
            found |= {"answered": answered, "threshold": threshold, "caught": caught}
            rows.append(found | {"interval": wilson(accuracy, answered)})
    halving = (row for row in rows if errors and 1 - row["answered_accuracy"] <= errors / 2)
    return {"rows": rows, "accuracy": 1 - errors, "advised": next(halving, None)}
