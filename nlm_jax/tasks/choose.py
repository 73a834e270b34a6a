"""One of several choices: each is scored as a pair with the prompt, and a softmax compares them."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.arguments import with_choices
from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.layouts import choices
from nlm_jax.data.layouts.columns import as_trained
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import InputLayout, Texts, TextsOf
from nlm_jax.data.reading import Columns, Reading, Row, Table
from nlm_jax.errors import NlmError, excerpt, listing
from nlm_jax.evaluation.calibration import Calibration, Decisions, temperature_scaling, top_choices
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.metrics import Mistake, most_confident
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import outputs_for
from nlm_jax.tasks import heads
from nlm_jax.tasks.head_rows import CopyKey, Indices, cut_keys, encoded_subset, picked
from nlm_jax.tasks.heads import ABSENT, HeadTask, Sums
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction, refuse_options
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.training.interface import Batch

Logits = Float[np.ndarray, "examples choices"]


class ChoiceLayout(InputLayout):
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


class ChoiceRows:
    """All the pairs of an example are one item, so no device or micro-batch gets just some."""

    def __init__(self, examples: Sequence[Example], encoded: Encoded) -> None:
        self.examples, self.encoded = examples, encoded
        self.owners = np.arange(len(examples))
        counts = np.array([len(example.texts) - 1 for example in examples], int)
        self.present = np.arange(counts.max(initial=1)) < counts[:, None]
        self._pairs = np.full(self.present.shape, EMPTY)
        self._pairs[self.present] = np.arange(len(encoded))
        self.sizes = (encoded.lengths[self._pairs] * self.present).sum(1)
        self.truncated = (encoded.truncated[self._pairs] & self.present).any(1)

    @cached_property
    def targets(self) -> Int[np.ndarray, " examples"]:
        return np.array([example.label for example in self.examples], np.int32)

    def fill(self, placement: Placement, length: int) -> Batch:
        pairs = np.where(placement[..., None] == EMPTY, EMPTY, self._pairs[placement])
        return {
            "inputs": fill(self.encoded, pairs.reshape(len(pairs), -1), length),
            "present": pairs != EMPTY,
            "targets": self.targets[placement],
            "weights": (placement != EMPTY).astype(np.float32),
        }

    def subset(self, examples: Indices) -> Self:
        pairs = self._pairs[examples][self.present[examples]]
        return type(self)(picked(self.examples, examples), encoded_subset(self.encoded, pairs))

    def copy_keys(self, tokenizer: Tokenizer, max_length: int) -> list[CopyKey]:
        keys = cut_keys(_pairs_of(self.examples), self.encoded, tokenizer, max_length)
        return [
            (keys[pairs[0]][0], *(keys[pair][1] for pair in pairs if pair != EMPTY))
            for pairs in self._pairs.tolist()
        ]

    def outputs(self, module: Any, mesh: Mesh) -> Logits:
        scores = outputs_for(module, self.encoded, mesh)[:, 0].astype(np.float64)
        return np.where(self.present, scores[self._pairs], ABSENT)


class Choose(HeadTask):
    name: ClassVar = "choose"
    settings: ClassVar = heads.SETTINGS
    exported_output: ClassVar = None
    input_layout: ClassVar = ChoiceLayout()
    metric_names: ClassVar = ("accuracy", "loss")
    guess: ClassVar = "ignores the text, and picks the place that is most often right in training"
    output_count: ClassVar = 1
    probe_tokens: ClassVar = 0
    fewest_texts: ClassVar = 3
    kept_together: ClassVar = slice(1)

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        return heads.read_as_trained(choices.read_choices, source, options, usual)

    def classes_in(self, example: Example) -> Sequence[str]:
        return [str(example.label)]

    def summary_row(self, example: Example) -> dict[str, Any]:
        text, *options = example.texts
        return {"text": text, "choices": options, "label": str(example.label)}

    def format_label(self, row: dict[str, Any]) -> str:
        return f"{row['label']}, {excerpt(row['choices'][int(row['label'])])}"

    def encode(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> ChoiceRows:
        return ChoiceRows(examples, spec.encode(_pairs_of(examples), max_length))

    def describe(self, rows: ChoiceRows) -> str:
        shares = np.bincount(rows.targets) / len(rows.targets)
        return "the right choice is " + listing(f"{n} in {s:.0%}" for n, s in enumerate(shares))

    def loss(self, module: Any, batch: Batch, key: PRNGKeyArray | None) -> Sums:
        scores = module(**batch["inputs"], key=key).reshape(batch["present"].shape)
        logits = jnp.where(batch["present"], scores, ABSENT)
        return heads.weighted(ops.cross_entropy(logits, batch["targets"]), batch)

    def metrics(self, outputs: Logits, rows: ChoiceRows) -> Metrics:
        everyone = np.arange(len(outputs))
        right = scipy.special.log_softmax(outputs, axis=1)[everyone, rows.targets]
        return self.scorer(outputs, rows)(everyone) | {"loss": float(-right.mean())}

    def scorer(self, outputs: Logits, rows: ChoiceRows) -> Scorer:
        right = outputs.argmax(1) == rows.targets
        return lambda some: {"accuracy": float(right[some].mean())}

    def baseline(self, rows: ChoiceRows, train: ChoiceRows) -> Metrics:
        most = rows.present.shape[1]
        counts = np.bincount(train.targets, minlength=most)[:most] + 1
        return self.metrics(np.where(rows.present, np.log(counts), ABSENT), rows)

    def calibration(self, outputs: Logits, targets: Int[np.ndarray, " examples"]) -> Calibration:
        return temperature_scaling(outputs, targets)

    def decisions(self, outputs: Logits, targets: Int[np.ndarray, " examples"]) -> Decisions:
        return top_choices(outputs, targets)

    def mistakes(self, outputs: Logits, rows: ChoiceRows) -> dict[str, Any]:
        return most_confident(
            Mistake(
                example._replace(texts=example.texts[:1]),
                example.texts[1 + example.label],
                guess["choice"],
                guess["scores"][guess["label"]],
            )
            for example, guess in zip(rows.examples, self.predictions(outputs, rows), strict=True)
            if guess["label"] != str(example.label)
        )

    def for_call(self, config: RunConfig) -> Self:
        refuse_options(config, abstains=True)
        return self

    def examples(self, texts: Iterable[str], pair: Any) -> list[Texts]:
        return with_choices(texts, pair)

    def typed(self, texts: Sequence[str], pairs: Sequence[str]) -> tuple[list[Texts], list[str]]:
        return with_choices(texts, pairs), [f"choice{number}" for number in range(len(pairs))]

    def check_texts(self, model: LoadedModel, fewest: int) -> None:
        if fewest < self.fewest_texts:
            raise NlmError(
                f"{model.spec.name} picks one of several choices.\nGive --pair for each of them."
            )

    def predictions(self, outputs: Logits, rows: ChoiceRows) -> list[Prediction]:
        def prediction(example: Example, logits: Float[np.ndarray, " choices"]) -> Prediction:
            options = example.texts[1:]
            scores = scipy.special.softmax(logits[: len(options)]).tolist()
            return {
                "label": str(logits.argmax()),
                "choice": options[int(logits.argmax())],
                "scores": {str(number): score for number, score in enumerate(scores)},
            }

        return list(map(prediction, rows.examples, outputs))

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return heads.format_top_label((texts[0], prediction["choice"] or ""), prediction)


def _pairs_of(examples: Sequence[Example]) -> list[Texts]:
    return [(example.texts[0], choice) for example in examples for choice in example.texts[1:]]


TASK = Choose()
