"""report.html: one page, with nothing to fetch, on how a run went and where its model errs."""

from collections.abc import Sequence
from typing import Any

import jinja2

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import as_settings
from nlm_jax.figures import plots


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
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html.jinja").render(
        config=config,
        settings=as_settings(config),
        results=results,
        figures=[*figures, *details.get("plots", [])],
        about_data=about_data,
        **details,
    )
