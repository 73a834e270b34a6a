"""Pages with nothing to fetch: how a run went and where its model errs, or how several differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import as_settings
from nlm_jax.figures import plots
from nlm_jax.figures.pages import render


def render_report(
    config: RunConfig,
    results: dict[str, Any],
    log: plots.Log,
    about_data: Sequence[str],
    details: dict[str, Any],
) -> str:
    """`details` are the task's own: what its `baseline` does, and its mistakes or samples."""
    best, metric = results["best_step"], str(config.train.metric)
    figures = [plots.loss_curves(log, best)]
    if metric in results.get("baseline", {}):
        figures.append(plots.metric_curve(log, metric, results["baseline"][metric], best))
    return render(
        "report",
        config=config,
        settings=as_settings(config),
        results=results,
        figures=[*figures, *details.get("plots", [])],
        about_data=about_data,
        **details,
    )


def render_comparison(
    rows: Sequence[dict[str, Any]], logs: Mapping[str, plots.Log], metrics: Sequence[str]
) -> str:
    titles = {"loss": "Training loss"} | {f"eval_{name}": f"Evaluation {name}" for name in metrics}
    figures = [
        plots.overlaid(logs, key, title)
        for key, title in titles.items()
        if any(key in line for log in logs.values() for line in log)
    ]
    return render("comparison", rows=rows, figures=figures)
