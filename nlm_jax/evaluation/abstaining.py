"""Leaving the least confident rows to a person: what that costs, and what it gains."""

from typing import Any

from nlm_jax.evaluation.calibration import Decisions
from nlm_jax.evaluation.intervals import wilson

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
FEWEST_ANSWERED = 20  # rows, whose accuracy is worth telling


def at_threshold(decisions: Decisions, threshold: float) -> dict[str, float]:
    right = decisions.right[decisions.confidence >= threshold]
    accuracy = float(right.mean()) if len(right) else float("nan")
    return {"coverage": len(right) / len(decisions.right), "answered_accuracy": accuracy}


def advice(decisions: Decisions) -> dict[str, Any]:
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
