"""Any number of classes for each text or pair: a yes or no for each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Float

from nlm_jax.config.run import TrainConfig
from nlm_jax.data.formats.values import sorted_labels
from nlm_jax.data.layouts.examples import Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError, excerpts, listing
from nlm_jax.evaluation import metrics
from nlm_jax.evaluation.calibration import Calibration, Decisions, platt_scaling
from nlm_jax.evaluation.mistakes import Mistake, worst, worst_classes_first
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.classify.labels import ClassTask, places_by_name, unknown_label
from nlm_jax.tasks.fine_tuning.sequence import Outputs
from nlm_jax.tasks.fine_tuning.task import UNSURE

Flags = Bool[np.ndarray, "examples classes"]


@dataclass(frozen=True)
class MultiLabel(ClassTask):
    labels: tuple[str, ...] = ()

    guess: ClassVar = "ignores the text, and always gives the training data's commonest labels"
    multi_label: ClassVar = True

    @classmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        if config.class_weights not in (None, "none"):
            raise NlmError("train.class_weights is for texts with one label each.\nLeave it out.")
        labels = sorted_labels(label for example in train for label in example.label)
        if len(labels) < 2:
            raise NlmError(
                f"{source}: the lists hold {len(labels)} class(es), and that is not enough.\n"
                "Choose the labels' column with --label, or give each row one class, such as yes."
            )
        return cls(tuple(labels))

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "f1", "macro_f1", "accuracy", "loss"

    def continuing(self, labels: Sequence[str]) -> Self | None:
        places = places_by_name(self.labels, labels)
        same = len(places) == len(labels) == len(self.labels)
        return type(self)(tuple(sorted(places, key=places.__getitem__))) if same else None

    def targets(self, examples: Sequence[Example]) -> Flags:
        sets = [e.label if isinstance(e.label, tuple) else (e.label,) for e in examples]
        places = places_by_name(set().union(*sets), self.labels)
        flags = np.zeros((len(examples), len(self.labels)), bool)
        for example, labels, row in zip(examples, sets, flags, strict=True):
            for label in labels:
                if label not in places:
                    raise unknown_label(example, label, self.labels)
                row[places[label]] = True
        return flags

    def losses(
        self, outputs: Float[Array, "*batch classes"], targets: Bool[Array, "*batch classes"]
    ) -> Float[Array, "*batch"]:
        """-log sigmoid(z) where the class is there, and -log sigmoid(-z) where it is not."""
        return (jax.nn.softplus(outputs) - targets * outputs).mean(-1)

    def summed_losses(
        self, outputs: Float[Array, "*batch classes"], targets: Bool[Array, "*batch classes"]
    ) -> Float[Array, "*batch"]:
        return self.outputs * self.losses(outputs, targets)

    def calibration(self, outputs: Outputs, targets: Flags) -> Calibration:
        return platt_scaling(outputs, targets)

    def decisions(self, outputs: Outputs, targets: Flags) -> Decisions:
        """A yes or no for each class of each example."""
        right = (outputs > 0) == targets
        return Decisions(scipy.special.expit(np.abs(outputs)).ravel(), right.ravel())

    def class_scores(self, outputs: Outputs, targets: Flags) -> metrics.ClassScores:
        chosen = outputs > 0
        return metrics.scores_of((chosen & targets).sum(0), targets.sum(0), chosen.sum(0))

    def metrics(self, outputs: Outputs, targets: Flags) -> dict[str, float]:
        chosen = outputs > 0
        return {
            "f1": float(
                metrics.scores_of((chosen & targets).sum(), targets.sum(), chosen.sum()).f1
            ),
            "macro_f1": _mean(self.class_scores(outputs, targets).f1[(chosen | targets).any(0)]),
            "accuracy": _mean((chosen == targets).all(1)),
            "loss": _mean(np.logaddexp(0, outputs.astype(np.float64)) - targets * outputs),
        }

    def baseline(self, train_targets: Flags) -> Float[np.ndarray, " classes"]:
        """Each class's frequency, but over a half for those of the commonest set with any."""
        sets = Counter(tuple(row) for row in train_targets.tolist() if any(row))
        logits = scipy.special.logit((train_targets.sum(0) + 1) / (len(train_targets) + 2))
        return np.where(sets.most_common(1)[0][0], np.maximum(logits, 1e-6), np.minimum(logits, 0))

    def prediction(self, output: Float[np.ndarray, " classes"]) -> dict[str, Any]:
        scores = scipy.special.expit(output.astype(np.float64)).tolist()
        return {
            "labels": [self.labels[place] for place in np.flatnonzero(output > 0)],
            "scores": dict(zip(self.labels, scores, strict=True)),
        }

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        if prediction["labels"] is None:
            return f"{UNSURE}  {excerpts(texts)}"
        labels = [f"{name} {prediction['scores'][name]:.0%}" for name in prediction["labels"]]
        return f"{', '.join(labels) or '(none)'}  {excerpts(texts)}"

    def mistakes(
        self, examples: Sequence[Example], outputs: Outputs, targets: Flags
    ) -> dict[str, Any]:
        def named(flags: np.ndarray) -> str:
            return ", ".join(np.compress(flags, self.labels))

        wrong = (
            Mistake(example, named(true), named(chosen), (true != chosen).sum())
            for example, true, chosen in zip(examples, targets, outputs > 0, strict=True)
            if (true != chosen).any()
        )
        classes = zip(self.labels, *self.class_scores(outputs, targets), strict=True)
        found = worst("The worst mistakes", "wrong labels", "{}", wrong)
        return found | worst_classes_first(classes)

    def describe(self, targets: Flags) -> str:
        counts = zip(self.labels, targets.sum(0), strict=True)
        return listing((f"{name!r} {n:,} ({n / len(targets):.0%})" for name, n in counts), 30)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else 0.0
