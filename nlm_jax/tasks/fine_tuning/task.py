"""What the tasks that fine-tune an encoder have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.layouts.columns import Columns, as_trained
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.base.task import COMMON_SETTINGS, Sketch, Summary, Task
from nlm_jax.tasks.fine_tuning.job import FineTuningJob
from nlm_jax.tasks.fine_tuning.predictor import FineTunedPredictor
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.tokenizers import Tokenizer, adapting

UNSURE = "(unsure)"
FINE_TUNING_SETTINGS = (
    *COMMON_SETTINGS,
    *("data.label", "train.recipe", "train.folds", "train.freeze"),
)


class EncoderTask(Task, ABC):
    """A task for a head on an encoder. The registry's instance has no labels yet."""

    settings: ClassVar[tuple[str, ...]] = FINE_TUNING_SETTINGS
    exported_output: ClassVar[str | None] = None
    guess: ClassVar[str]  # what the baseline does
    multi_label: ClassVar[bool] = False
    baseline_reads_texts: ClassVar[bool] = False  # and so must not learn from the rows it answers
    reads_in_windows: ClassVar[bool] = False  # always, so that no text is cut
    probe_tokens: ClassVar[int] = 0  # the most that its probe reads; 0 if it has no probe
    usual_length: ClassVar[int | None] = None  # where that is less than the model's positions
    kept_together: ClassVar[slice] = slice(None)  # examples with these texts alike share a split
    weighs_rare_classes: ClassVar[bool] = False  # by default
    is_calibrated_on_rows: ClassVar[bool] = False  # in a way that can change its predictions
    what_is_cut: ClassVar[str] = "text"
    labels: tuple[str, ...]
    shift: float = 0.0  # the head learns (output - shift) / scale
    scale: float = 1.0

    @classmethod
    @abstractmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self: ...

    def reading_config(self, asked: DataConfig) -> DataConfig:
        """How its training files are read."""
        return asked

    def suited(self, tokenizer: Tokenizer, examples: Sequence[Example]) -> Tokenizer:
        """Return a published tokenizer with any changes that these examples need."""
        texts = (text for example in examples for text in example.texts)
        # Several tokens for one character would blur the offsets of a span.
        if self.reads_in_windows or not (symbols := adapting.unknown_symbols(tokenizer, texts)):
            return tokenizer
        console.say(
            f"{len(symbols):,} symbol(s) that are not in the vocabulary, such as {symbols[0]}, are "
            "read as their names."
        )
        return adapting.naming(tokenizer, symbols)

    def unweighted(self) -> Self:
        return self

    def without_bias(self) -> Self:
        """For a head that has no bias to fold a shift into."""
        return self

    def with_several_labels(self) -> "EncoderTask":
        """The task for a file or a model that has several labels for a text."""
        return self

    def for_model(self, folder: ModelSpec) -> "EncoderTask":
        task: Any = self.with_several_labels() if folder.config.multi_label else self
        return type(task)(folder.config.labels)

    def summary(self, reading: Dataset) -> Summary:
        classes = (name for example in reading.examples for name in self.classes_in(example))
        return Summary(map(self.summary_row, reading.examples), classes)

    def classes_in(self, example: Example) -> Sequence[str]:
        return ()

    def summary_row(self, example: Example) -> dict[str, Any]:
        texts = dict(zip(("text", "pair"), example.texts, strict=False))
        return texts | {"label": example.label}

    def job(self, config: RunConfig, begun: Begun) -> FineTuningJob:
        return FineTuningJob(self, config, begun)

    def sketch(
        self,
        start: ModelSpec,
        network: NetworkConfig,
        mesh: AnyMesh,
        ids: Int[np.ndarray, "rows length"],
        train: TrainConfig,
    ) -> Sketch:
        head = start.config.head(self.name, self.outputs or 2)  # The classes are not known.
        model = hub.build_classifier(start, network, mesh, self.name, head)
        return Sketch(model, {"inputs": {"ids": ids, "segments": ids}})

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> FineTunedPredictor:
        return FineTunedPredictor(self, folder, precision, mesh)

    @property
    @abstractmethod
    def metric_names(self) -> tuple[str, ...]:
        """Starting with the usual one."""

    @abstractmethod
    def split(
        self, examples: Sequence[Example], model: ModelSpec, max_length: int, config: RunConfig
    ) -> Split:
        """The examples need labels only for training and scoring."""

    def evidence(self, train: Sequence[Example]) -> int:
        """How many rows these are worth, for scoring and calibrating."""
        return len(train)

    @property
    def usual_metric(self) -> str:
        return self.metric_names[0]

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @staticmethod
    def strata(examples: Sequence[Example]) -> list[Hashable]:
        """The groups of which an equal share is held out."""
        return [None] * len(examples)

    def continuing(self, labels: Sequence[str]) -> Self | None:
        """This task, if a head that was trained for its kind with these labels can go on."""
        return self

    def adopt_labels(self, dataset: Dataset, order_is_given: bool) -> list[Example]:
        """A file's examples, with their labels as the head knows them."""
        return dataset.examples

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse a label that training lacks."""

    def check_kind_of_labels(self, dataset: Dataset) -> None:
        if dataset.multi_label and not self.multi_label:
            raise NlmError(
                f"{dataset.source} has lists of labels, but the model is trained to give one class."
                "\nGive each row one label."
            )

    def any_texts(self) -> tuple[str, ...]:
        """An example to warm up on."""
        return ("a",)

    def check_texts(self, folder: ModelSpec, count: int) -> None:
        """Refuse to predict for examples of so many texts."""
        check_count(folder.name, len(folder.columns.text) or count, count)

    def details(self) -> dict[str, Any]:
        """What a saved model's nlm.json says of the task."""
        return {"task": self.name}


def check_count(model: str, trained_on: int, count: int) -> None:
    if trained_on != count:
        trained, remedy = ("pairs", "Give") if trained_on == 2 else ("single texts", "Leave out")
        raise NlmError(f"{model} was trained on {trained}.\n{remedy} --pair.")


def read_as_trained(
    read: Callable[[Source, DataConfig], Dataset],
    source: Source,
    config: DataConfig,
    usual: Columns | None,
) -> Dataset:
    """Of a reader that finds its own columns, only those that the user named are remembered."""
    dataset = as_trained(partial(read, source), config, usual or Columns())
    dataset.columns = Columns(config.text, config.label)
    return dataset


def format_top_label(texts: Sequence[str], prediction: dict[str, Any]) -> str:
    label, width = prediction["label"], max(map(len, prediction["scores"]))
    shown, score = UNSURE if label is None else label, max(prediction["scores"].values())
    return f"{shown:<{width}}  {score:6.1%}  {excerpts(texts)}"
