"""Pages with nothing to fetch: how a run went and where its model errs, or how several differ."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from nlm_jax.config.run import RunConfig
from nlm_jax.report import plots
from nlm_jax.report.pages import render


def render_report(
    config: RunConfig,
    settings: dict[str, Any],
    results: dict[str, Any],
    log: plots.Log,
    details: dict[str, Any],
) -> str:
    """Render a run's page. `details` has `warnings`, `about_data` and the task's own findings."""
    best = results["best_step"]
    metric = str(config.train.metric)
    figures = [plots.loss_curves(log, best)]
    if metric in results.get("baseline", {}) and sum(f"eval_{metric}" in line for line in log) > 1:
        figures.append(plots.metric_curve(log, metric, results["baseline"][metric], best))
    details = details | {"explained": details.get("explained", dict)()}
    return render(
        "report",
        plots=_about_predictions(details),
        config=config,
        settings=settings,
        results=results,
        curves=figures,
        **details,
    )


def _about_predictions(details: dict[str, Any]) -> list[str]:
    found = [plots.scatter(*details["scatter"])] if "scatter" in details else []
    if decisions := details.get("decisions"):
        by_row = details["decisions_by_row"]
        found += [plots.reliability(decisions), plots.accuracy_by_coverage(by_row)]
    return found


def render_comparison(
    rows: Sequence[dict[str, Any]], figures: Sequence[Figure], finding: str | None
) -> str:
    return render("comparison", rows=rows, figures=map(plots.svg, figures), finding=finding)
