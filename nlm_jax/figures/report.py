"""report.html: one page, with nothing to fetch, on how a run went and where its model errs."""

from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Float

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import as_settings
from nlm_jax.figures import plots
from nlm_jax.tasks import Classify, SequenceTask, metrics
from nlm_jax.tasks.fine_tuning import Split

Outputs = Float[np.ndarray, "examples outputs"]
MISTAKES = 20
MOST_CLASSES_IN_A_MATRIX = 30


def render_report(
    config: RunConfig,
    task: SequenceTask,
    held_out: Split,
    outputs: Outputs,
    results: dict[str, Any],
    log: plots.Log,
    about_data: Sequence[str],
) -> str:
    best, metric = results["best_step"], str(config.train.metric)
    figures, details = [plots.loss_curves(log, best)], {}
    if held_out.examples:
        figures.append(plots.metric_curve(log, metric, results["baseline"][metric], best))
        if isinstance(task, Classify):
            details = _class_details(task, held_out, outputs)
        else:
            figures.append(plots.scatter(held_out.targets, outputs[:, 0]))
            details = _score_details(held_out, outputs)
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html.jinja").render(
        config=config,
        settings=as_settings(config),
        results=results,
        figures=figures,
        about_data=about_data,
        **details,
    )


def _class_details(task: Classify, held_out: Split, outputs: Outputs) -> dict[str, Any]:
    labels, predicted = task.labels, outputs.argmax(-1)
    confusion = metrics.confusion_matrix(held_out.targets, predicted, len(labels))
    wrong = [
        (held_out.examples[index], task.prediction(outputs[index]))
        for index in np.flatnonzero(predicted != held_out.targets)
    ]
    wrong.sort(key=lambda mistake: -max(mistake[1]["scores"].values()))
    mixed_up = [
        (labels[true], labels[guess], confusion[true, guess])
        for true, guess in np.argwhere(confusion)
        if true != guess
    ]
    return {
        "labels": labels,
        "confusion": confusion.tolist() if len(labels) <= MOST_CLASSES_IN_A_MATRIX else None,
        "mixed_up": sorted(mixed_up, key=lambda pair: -pair[2])[:MISTAKES],
        "classes": list(zip(labels, *metrics.class_scores(confusion), strict=True)),
        "mistakes": [
            (example, example.label, guess["label"], f"{max(guess['scores'].values()):.1%}")
            for example, guess in wrong[:MISTAKES]
        ],
    }


def _score_details(held_out: Split, outputs: Outputs) -> dict[str, Any]:
    errors = outputs[:, 0] - held_out.targets
    return {
        "mistakes": [
            (
                held_out.examples[i],
                f"{held_out.targets[i]:g}",
                f"{outputs[i, 0]:.4g}",
                f"{errors[i]:+.4g}",
            )
            for i in np.argsort(-np.abs(errors))[:MISTAKES]
        ]
    }
