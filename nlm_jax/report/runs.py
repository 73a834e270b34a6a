"""A run's report, as a page with nothing to fetch: how it went, and where its model errs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nlm_jax.config.run import RunConfig
from nlm_jax.evaluation.calibration import Decisions
from nlm_jax.evaluation.intervals import wilson
from nlm_jax.report.layers import layers_figure
from nlm_jax.report.pages import render
from nlm_jax.report.style import BLUE, GREY, ORANGE, svg, titled_axes

MOST_POINTS = 1500
Log = Sequence[dict[str, Any]]


def render_report(
    config: RunConfig,
    settings: dict[str, Any],
    results: dict[str, Any],
    log: Log,
    details: dict[str, Any],
    layers: Log = (),
) -> str:
    """Render a run's page. `details` has `warnings`, `about_data` and the task's own findings."""
    best = results["best_step"]
    metric = str(config.train.metric)
    curves = [_loss_curves(log, best)]
    if metric in results.get("baseline", {}) and sum(f"eval_{metric}" in line for line in log) > 1:
        curves.append(_metric_curve(log, metric, results["baseline"][metric], best))
    plots = [_scatter(*details["scatter"])] if "scatter" in details else []
    if decisions := details.get("decisions"):
        plots += [_reliability(decisions), _accuracy_by_coverage(details["decisions_by_row"])]
    run: dict[str, Any] = {"config": config, "settings": settings, "results": results}
    run["layers"] = svg(layers_figure(layers)) if layers else None
    details = details | {"explained": details.get("explained", dict)()}
    return render("report", curves=curves, plots=plots, **run, **details)


def _loss_curves(log: Log, best_step: int) -> str:
    axes = titled_axes("Loss", "step", "loss")
    axes.plot(*_series(log, "loss"), color=BLUE, label="training")
    if (held_out := _series(log, "eval_loss"))[0]:
        axes.plot(*held_out, "o-", color=ORANGE, label="evaluation")
    return _with_best_step(axes, best_step)


def _metric_curve(log: Log, metric: str, baseline: float, best_step: int) -> str:
    axes = titled_axes(f"Evaluation {metric} against the baseline", "step", metric)
    axes.plot(*_series(log, f"eval_{metric}"), "o-", color=ORANGE, label="evaluation")
    axes.axhline(baseline, color=GREY, linestyle="--", label="baseline")
    return _with_best_step(axes, best_step)


def _scatter(true: Float[np.ndarray, " rows"], predicted: Float[np.ndarray, " rows"]) -> str:
    axes = titled_axes("A perfect model would lie on the line", "true score", "predicted score")
    shown = slice(None, None, len(true) // MOST_POINTS + 1)
    axes.plot(true[shown], predicted[shown], ".", color=BLUE, alpha=0.4)
    ends = [true.min(), true.max()]
    axes.plot(ends, ends, color=GREY, linestyle="--")
    return svg(axes.figure.figure)


def _reliability(decisions: Decisions) -> str:
    title = f"Confidence and accuracy differ by {100 * decisions.calibration_error():.1f} points"
    axes = titled_axes(title, "confidence", "share that is right")
    counts, confidence, accuracy = decisions.binned()
    bounds = np.array([wilson(*one) for one in zip(accuracy, counts, strict=True)]).T
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", label="perfectly calibrated")
    label = "answers, with 95% intervals"
    axes.errorbar(confidence, accuracy, abs(bounds - accuracy), fmt="o", color=BLUE, label=label)
    axes.legend(frameon=False, loc="upper left")
    return _in_percent(axes)


def _accuracy_by_coverage(decisions: Decisions) -> str:
    right = decisions.right[np.argsort(-decisions.confidence, kind="stable")]
    answered = np.arange(1, len(right) + 1)
    accuracy = right.cumsum() / answered
    title = f"On its surest half, the model is {accuracy[(len(right) - 1) // 2]:.0%} right"
    axes = titled_axes(title, "share of rows answered, surest first", "accuracy on those rows")
    # The first few answers are too few to give an accuracy.
    shown = np.unique(np.linspace(len(right) // 20, len(right) - 1, 200).astype(int))
    axes.plot(answered[shown] / len(right), accuracy[shown], color=BLUE)
    axes.set(xlim=(0, 1.02), ylim=(min(accuracy[shown].min() - 0.02, 0.9), 1.005))
    return _in_percent(axes)


def _in_percent(axes: Axes) -> str:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return svg(axes.figure.figure)


def _series(log: Log, key: str) -> tuple[list[int], list[float]]:
    lines = [line for line in log if key in line]
    return [line["step"] for line in lines], [line[key] for line in lines]


def _with_best_step(axes: Axes, step: int) -> str:
    axes.axvline(step, color=GREY, linestyle=":", label="model kept")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend(frameon=False)
    return svg(axes.figure.figure)
