"""What the tasks with one target for each text or pair share: their rows, and their explanations.

As in `heads`, a function whose first argument is the task serves as a method.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Shaped

from nlm_jax import console
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import BadText, NlmError, suggestion
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.linear import LinearProblem
from nlm_jax.hub import ModelSpec
from nlm_jax.inference import explanation
from nlm_jax.inference.forward import features_for, outputs_for
from nlm_jax.tasks import heads
from nlm_jax.tasks.head_rows import (
    CopyKey,
    Indices,
    Outputs,
    cut_keys,
    encoded_subset,
    is_labelled,
    parts_of,
    picked,
    uncut_keys,
)
from nlm_jax.tasks.heads import HeadTask
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction, Summary
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded, Located
from nlm_jax.training.interface import Batch

Targets = Shaped[np.ndarray, "examples *classes"]
SETTINGS = (*heads.SETTINGS, "data.windows", "data.truncation_side", "data.group")
PROBE_TOKENS = 2_000_000


class PerTextTask(HeadTask, Protocol):
    """What the functions below need of their task."""

    def targets(self, examples: Sequence[Example]) -> Targets:
        """Turn the labels into an array, and refuse one that is not known."""

    def scores(self, outputs: Outputs, targets: Targets) -> Metrics:
        """Compute the metrics."""

    def constant_output(self, targets: Targets) -> Float[np.ndarray, " outputs"]:
        """Return the output of the baseline, which ignores the text."""

    def prediction(self, output: Float[np.ndarray, " outputs"]) -> Prediction:
        """Turn one example's output into what the model answers."""


@dataclass(eq=False)
class TextRows:
    """Texts or pairs, each as one item or, if they are read whole, as several windows.

    Each window learns its text's target, and counts by its share of the text's tokens.
    """

    examples: Sequence[Example]
    encoded: Encoded
    owners: Int[np.ndarray, " items"]
    located: Sequence[Located]  # for each example that is read in windows
    targets: Targets
    weights: Float[np.ndarray, " examples"]

    def __post_init__(self) -> None:
        self.sizes = self.encoded.lengths
        totals = np.bincount(self.owners, self.sizes)
        self._shares = (self.sizes / totals[self.owners]).astype(np.float32)
        self._firsts = np.searchsorted(self.owners, np.arange(len(self.examples)))
        self.truncated = self.encoded.truncated[self._firsts]

    def fill(self, placement: Placement, length: int) -> Batch:
        owners = self.owners[placement]
        return {
            "inputs": fill(self.encoded, placement, length),
            "targets": self.targets[owners],
            "weights": self.weights[owners] * self._shares[placement] * (placement != EMPTY),
        }

    def subset(self, examples: Indices) -> Self:
        counts = np.bincount(self.owners)
        return replace(
            self,
            examples=picked(self.examples, examples),
            encoded=encoded_subset(self.encoded, parts_of(counts, examples)),
            owners=np.repeat(np.arange(len(examples)), counts[examples]),
            located=picked(self.located, examples) if self.located else (),
            targets=self.targets[examples],
            weights=self.weights[examples],
        )

    def copy_keys(self, tokenizer: Tokenizer, max_length: int) -> list[CopyKey]:
        if self.located:
            return uncut_keys(self.located)
        return cut_keys([e.texts for e in self.examples], self.encoded, tokenizer, max_length)

    def outputs(self, module: Any, mesh: Mesh) -> Outputs:
        return self._by_example(outputs_for(module, self.encoded, mesh))

    def features(self, module: Any, mesh: Mesh) -> Float[np.ndarray, "examples width"]:
        """Return what the head reads of each example."""
        return self._by_example(features_for(module, self.encoded, mesh))

    def linear_problem(self, losses: Callable[[Array, Array], Array], width: int) -> LinearProblem:
        owners = np.arange(len(self.examples))
        return LinearProblem(losses, width, self.targets, self.weights, owners)

    def _by_example(
        self, values: Float[np.ndarray, "items some"]
    ) -> Float[np.ndarray, "examples some"]:
        if not self.located:
            return values
        return np.add.reduceat(values * self._shares[:, None], self._firsts)


def check_settings(task: PerTextTask, config: RunConfig) -> None:
    if config.data.windows and config.data.truncation_side:
        raise NlmError("With data.windows no text is cut.\nLeave out data.truncation_side.")


def summary(task: PerTextTask, reading: Dataset) -> Summary:
    return heads.summary(task, reading, lambda e: heads.texts_by_name(e) | {"label": e.label})


def check(task: PerTextTask, examples: Sequence[Example]) -> None:
    task.targets(examples)


def encode(
    task: PerTextTask,
    examples: Sequence[Example],
    spec: ModelSpec,
    max_length: int,
    config: RunConfig,
) -> TextRows:
    """Tokenise the examples, and give them equal weights."""
    texts = [example.texts for example in examples]
    targets = task.targets(examples) if is_labelled(examples) else np.zeros(len(texts), np.int32)
    weights = np.ones(len(texts), np.float32)
    if config.data.windows:
        whole = spec.windows(texts, max_length, overlap=0)
        return TextRows(examples, whole.encoded, whole.owners, whole.located, targets, weights)
    encoded = spec.encode(texts, max_length)
    if not encoded.lengths.all():  # A decoder's tokenizer may put nothing around a text.
        empty = int(encoded.lengths.argmin())
        raise BadText(empty, texts[empty][0], "has no tokens.\nFill it in, or remove it.")
    return TextRows(examples, encoded, np.arange(len(texts)), (), targets, weights)


def metrics(task: PerTextTask, outputs: Outputs, rows: TextRows) -> Metrics:
    return task.scores(outputs, rows.targets)


def scorer(task: PerTextTask, outputs: Outputs, rows: TextRows) -> Scorer:
    return lambda some: task.scores(outputs[some], rows.targets[some])


def baseline(task: PerTextTask, rows: TextRows, train: TextRows) -> Metrics:
    outputs = np.tile(task.constant_output(train.targets), (len(rows.examples), 1))
    return task.scores(outputs, rows.targets)


def predict(task: PerTextTask, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
    if not examples:
        return []
    outputs = _outputs(task, model, examples)
    predictions = list(map(task.prediction, outputs))
    if model.config.decode.explain:
        for texts, prediction, output in zip(examples, predictions, outputs, strict=True):
            prediction |= _attribution(model, texts, int(output.argmax()))
    return heads.with_abstentions(predictions, model.config)


def explain(task: PerTextTask, model: LoadedModel, texts: Texts, label: str | None) -> Prediction:
    """Return the prediction, with each word's share in a class or in the likeliest one."""
    predictions = list(map(task.prediction, _outputs(task, model, [texts])))
    (prediction,) = heads.with_abstentions(predictions, model.config)
    scores = prediction.get("scores", {})
    if label is not None and str(label) not in scores:
        raise NlmError(f"{label} is not a class of the model. {suggestion(str(label), scores)}")
    label = max(scores, key=scores.get, default=None) if label is None else str(label)
    output = [*scores].index(label) if scores else 0
    return prediction | {"label": label} | _attribution(model, texts, output)


def refuse_to_explain(spec: ModelSpec) -> NoReturn:
    raise NlmError(
        f"{spec.name} cannot be explained in this use.\n"
        "That needs one stack of Transformer blocks, under a head for its own labels."
    )


def _outputs(task: PerTextTask, model: LoadedModel, examples: Sequence[Texts]) -> Outputs:
    if trained_on := len(model.spec.columns.text):
        heads.check_count(model.spec, trained_on, examples)
    return heads.outputs_on(task, model, heads.unlabelled(examples))[0]


def _attribution(model: LoadedModel, texts: Texts, output: int) -> dict[str, Any]:
    if model.config.decode.labels or not explanation.can_explain(model.module):
        refuse_to_explain(model.spec)
    explainer = explanation.Explainer(
        model.spec, model.module, model.mesh, model.max_length(), heads.reads_in_windows(model)
    )
    found = explainer.explain(texts, output)
    is_rough = found.error > 2 * explanation.TOLERANCE
    console.warn_of(is_rough, "explanation(s) do not add up to the logit's change within 2%.")
    return explanation.as_fields(found)
