"""One of several choices: each is scored as a pair with the prompt, and a softmax compares them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.arguments import with_choices
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.formats.table import Row, Table
from nlm_jax.data.layouts import choices
from nlm_jax.data.layouts.columns import Columns, as_trained
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import InputLayout, Texts, TextsOf
from nlm_jax.data.reading import Reading
from nlm_jax.errors import NlmError, excerpt, listing
from nlm_jax.evaluation.calibration import (
    Calibration,
    Decisions,
    temperature_scaling,
    top_choices,
)
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.mistakes import (
    Mistake,
    most_confident,
)
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import outputs_for
from nlm_jax.models import SequenceClassifier
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.tasks.fine_tuning.task import (
    EncoderTask,
    format_top_label,
    read_as_trained,
)

Logits = Float[np.ndarray, "examples choices"]
ABSENT = -1e9  # the logit of a choice that an example does not have


class ChoiceRows(InputLayout):
    headings: ClassVar = choices.HEADINGS
    needs_columns: ClassVar = True

    def texts_of(
        self, reading: Reading, table: Table, config: DataConfig, usual: Columns
    ) -> TextsOf:
        find = partial(choices.find_layout, table, labelled=False)
        layout = as_trained(find, config, Columns(usual.text))
        reading.notes.append(layout.describe(table))

        def texts_of(row: Row) -> Texts | str:
            found = layout.choices_of(table, row)
            return layout.texts(row, found) if len(found) > 1 else choices.TOO_FEW

        return texts_of


@dataclass(frozen=True)
class Choose(EncoderTask):
    labels: tuple[str, ...] = ()

    can_abstain: ClassVar = True
    name: ClassVar = "choose"
    guess: ClassVar = "ignores the text, and picks the place that is most often right in training"
    kept_together: ClassVar = slice(1)
    input_layout: ClassVar = ChoiceRows()

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Dataset:
        return read_as_trained(choices.read_choices, source, config, usual)

    def classes_in(self, example: Example) -> Sequence[str]:
        return [str(example.label)]

    def summary_row(self, example: Example) -> dict[str, Any]:
        text, *options = example.texts
        return {"text": text, "choices": options, "label": str(example.label)}

    def format_label(self, row: dict[str, Any]) -> str:
        return f"{row['label']}, {excerpt(row['choices'][int(row['label'])])}"

    @classmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        return cls()

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "accuracy", "loss"

    @property
    def outputs(self) -> int:
        return 1

    def split(
        self, examples: Sequence[Example], model: ModelSpec, max_length: int, config: RunConfig
    ) -> "Choices":
        return Choices(examples, model, max_length)

    def examples(self, texts: Iterable[str], pair: Any) -> list[Texts]:
        return with_choices(texts, pair)

    def typed(self, texts: Sequence[str], pairs: Sequence[str]) -> tuple[list[Texts], list[str]]:
        return with_choices(texts, pairs), [f"choice{number}" for number in range(len(pairs))]

    def any_texts(self) -> tuple[str, ...]:
        return "a", "b", "c"

    def check_texts(self, folder: ModelSpec, count: int) -> None:
        if count < 3:
            raise NlmError(
                f"{folder.name} picks one of several choices.\nGive --pair for each of them."
            )

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return format_top_label((texts[0], prediction["choice"] or ""), prediction)


class Choices(Split):
    """All the pairs of an example share a row, so no device or micro-batch gets just some."""

    def __init__(self, examples: Sequence[Example], model: ModelSpec, max_length: int) -> None:
        self.examples = examples
        pairs = [(e.texts[0], choice) for e in examples for choice in e.texts[1:]]
        self._encoded = encoded = model.encode(pairs, max_length)
        counts = np.array([len(example.texts) - 1 for example in examples], int)
        self._present = np.arange(counts.max(initial=1)) < counts[:, None]
        self._pairs = np.full(self._present.shape, EMPTY)
        self._pairs[self._present] = np.arange(len(pairs))
        self.sizes = (encoded.lengths[self._pairs] * self._present).sum(1)
        self.truncated = (encoded.truncated[self._pairs] & self._present).any(1)

    @cached_property
    def targets(self) -> Int[np.ndarray, " examples"]:
        return np.array([example.label for example in self.examples], np.int32)

    def describe(self) -> str:
        shares = np.bincount(self.targets) / len(self.targets)
        return "the right choice is " + listing(f"{n} in {s:.0%}" for n, s in enumerate(shares))

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        pairs = np.where(placement[..., None] == EMPTY, EMPTY, self._pairs[placement])
        return {
            "inputs": fill(self._encoded, pairs.reshape(len(pairs), -1), length),
            "present": pairs != EMPTY,
            "targets": self.targets[placement],
            "weights": (placement != EMPTY).astype(np.float32),
        }

    def losses(
        self, outputs: Float[Array, "rows pairs 1"], batch: dict
    ) -> Float[Array, "rows slots"]:
        logits = jnp.where(batch["present"], outputs.reshape(batch["present"].shape), ABSENT)
        return ops.cross_entropy(logits, batch["targets"])

    def outputs(self, model: SequenceClassifier, mesh: Mesh) -> Logits:
        scores = outputs_for(model, self._encoded, mesh)[:, 0].astype(np.float64)
        return np.where(self._present, scores[self._pairs], ABSENT)

    def metrics(self, outputs: Logits) -> dict[str, float]:
        right = scipy.special.log_softmax(outputs, axis=1)[np.arange(len(outputs)), self.targets]
        accuracy = np.mean(outputs.argmax(1) == self.targets)
        return {"accuracy": float(accuracy), "loss": float(-right.mean())}

    def scorer(self, outputs: Logits) -> Scorer:
        right = outputs.argmax(1) == self.targets
        return lambda rows: {"accuracy": float(right[rows].mean())}

    def joined(self, parts: Sequence[Logits]) -> Logits:
        most = self._present.shape[1]
        return np.concatenate(
            [np.pad(p, ((0, 0), (0, most - p.shape[1])), constant_values=ABSENT) for p in parts]
        )

    def calibration(self, outputs: Logits) -> Calibration:
        return temperature_scaling(outputs, self.targets)

    def decisions(self, outputs: Logits) -> Decisions:
        return top_choices(outputs, self.targets)

    def predictions(self, outputs: Logits) -> list[dict[str, Any]]:
        def prediction(options: Sequence[str], logits: np.ndarray) -> dict[str, Any]:
            scores = scipy.special.softmax(logits[: len(options)]).tolist()
            return {
                "label": str(logits.argmax()),
                "choice": options[int(logits.argmax())],
                "scores": {str(number): score for number, score in enumerate(scores)},
            }

        return [prediction(e.texts[1:], row) for e, row in zip(self.examples, outputs, strict=True)]

    def mistakes(self, outputs: Logits) -> dict[str, Any]:
        return most_confident(
            Mistake(
                example._replace(texts=example.texts[:1]),
                example.texts[1 + example.label],
                guess["choice"],
                guess["scores"][guess["label"]],
            )
            for example, guess in zip(self.examples, self.predictions(outputs), strict=True)
            if guess["label"] != str(example.label)
        )

    def baseline(self, train: Self) -> dict[str, float]:
        most = self._present.shape[1]
        counts = np.bincount(train.targets, minlength=most)[:most] + 1
        return self.metrics(np.where(self._present, np.log(counts), ABSENT))


TASK = Choose()
