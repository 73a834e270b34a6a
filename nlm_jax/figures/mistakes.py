"""Where a classifier or a regressor errs, for the report."""

from typing import Any

import numpy as np
from jaxtyping import Float

from nlm_jax.figures import plots
from nlm_jax.tasks import Classify, SequenceTask, metrics
from nlm_jax.tasks.fine_tuning import Split

Outputs = Float[np.ndarray, "examples outputs"]
MISTAKES = 20
MOST_CLASSES_IN_A_MATRIX = 30


def sequence_details(task: SequenceTask, held_out: Split, outputs: Outputs) -> dict[str, Any]:
    guess = "ignores the text, and always gives the training data's"
    if isinstance(task, Classify):
        return _class_details(task, held_out, outputs) | {"baseline": f"{guess} commonest class"}
    scatter = plots.scatter(held_out.targets, outputs[:, 0])
    return _score_details(held_out, outputs) | {
        "baseline": f"{guess} mean score",
        "plots": [scatter],
    }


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
