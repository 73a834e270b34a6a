"""What the tasks that put a head on an encoder share.

A function here whose first argument is the task serves as a method, as in `build = heads.build`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import EVAL_SHARE, DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.settings import apply
from nlm_jax.data.batching.packing import fill, fill_tokens
from nlm_jax.data.layouts.columns import as_trained
from nlm_jax.data.layouts.examples import OF_LABELS, Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, excerpts, listing, suggestion
from nlm_jax.evaluation import abstaining
from nlm_jax.evaluation.calibration import Calibration, Decisions, rescaled
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.architectures.heads import ENCODER_HEADS
from nlm_jax.inference import forward
from nlm_jax.models import TokenClassifier
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.head_rows import HeadRows, Outputs
from nlm_jax.tasks.task import (
    COMMON_SETTINGS,
    Defaults,
    LoadedModel,
    Metrics,
    Prediction,
    Summary,
    TrainingData,
    announced,
    fine_tuning_rate,
)
from nlm_jax.tokenizers import adapting
from nlm_jax.training.interface import Batch

SETTINGS = (*COMMON_SETTINGS, "data.label", "train.recipe", "train.folds", "train.freeze")
# A model remembers these data settings, and uses a group of them unless one in it is stated.
REMEMBERED = (OF_LABELS, ("offsets",))
ENOUGH_ROWS = 200  # to score and calibrate on: their accuracy is within 7 points, 95% of the time
SMALL_FILE = round(ENOUGH_ROWS / EVAL_SHARE)
BEFORE_BERT_LR = 2e-3
ABSENT = -1e9  # a logit that a softmax leaves out
SCORE = ("score",)  # the labels of a regressor
UNSURE = "(unsure)"
Sums = tuple[Float[Array, ""], Float[Array, ""]]


class Traits(NamedTuple):
    """The constants in which the tasks differ."""

    guess: str  # what the baseline does
    guess_reads_texts: bool = False  # and so must not learn from the rows that it answers
    outputs: int = 0  # of the head, where it has no labels to count
    fewest_texts: int = 1  # in an example
    kept_together: slice = slice(None)  # Examples with these texts alike share a split.
    usual_length: int | None = None  # where that is less than the model's positions
    what_is_cut: str = "text"
    probe_tokens: int = 0  # the most that a probe reads, for a task with a `linear_problem`


@runtime_checkable
class HeadTask(Protocol):
    """What the adaptive recipe needs beyond `Task`. The registry's instance has no labels yet."""

    name: ClassVar[str]
    has_classes: ClassVar[bool]
    traits: ClassVar[Traits]

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the head's outputs."""

    @property
    def units(self) -> Calibration:
        """The line from what the head learns to the units of the labels."""

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The names of the metrics, starting with the usual one."""

    def from_examples(self, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        """Return the task with what its training examples settle, such as the classes."""

    def continuing(self, labels: Sequence[str]) -> Self | None:
        """Return the task for going on with a trained head that has these labels, if it can."""

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse or warn of a label that training lacks."""

    def strata(self, examples: Sequence[Example]) -> list[Hashable]:
        """Name each example's stratum. An equal share of each is held out."""

    def classes_in(self, example: Example) -> Sequence[str]:
        """Name the classes that an example teaches."""

    def encode(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> HeadRows:
        """Tokenise the examples."""

    def encode_adapting(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> tuple[HeadRows, ModelSpec]:
        """Tokenise a training file, with any changes that it needs in a published tokenizer."""

    def describe(self, rows: Any) -> str:
        """Describe the labels in a few words."""

    def metrics(self, outputs: Outputs, rows: Any) -> Metrics:
        """Score a module's outputs on the rows."""

    def scorer(self, outputs: Outputs, rows: Any) -> Scorer:
        """Return a function that scores a resample of the examples. It may leave out the loss."""

    def baseline(self, rows: Any, train: Any) -> Metrics:
        """Score the task's guess, which learns from `train`, on the rows."""

    def calibration(self, outputs: Outputs, targets: Any) -> Calibration:
        """Fit the line that makes the outputs' probabilities mean what they say."""

    def decisions(self, outputs: Outputs, targets: Any) -> Decisions | None:
        """Return each answer's confidence, if the outputs are probabilities for whole examples."""

    def mistakes(self, outputs: Outputs, rows: Any) -> dict[str, Any]:
        """Show where the model errs, for the report."""


@dataclass(frozen=True, kw_only=True)
class HeadData(TrainingData):
    """A run's data, with what the defaults need to know of its recipe."""

    task: HeadTask  # type: ignore[assignment]
    train: HeadRows
    is_plain: bool
    probes: bool  # whether the head starts from a linear probe
    in_windows: bool  # as `data.windows` asks


def output_count(task: HeadTask) -> int:
    return task.traits.outputs or len(task.labels)


def has_one_target(task: HeadTask) -> bool:
    """Say whether the head reads one vector for a whole example."""
    return task.name in ("classify", "regress")


def read_as_trained(
    read: Callable[[Source, DataConfig], Dataset],
    source: Source,
    options: DataConfig,
    usual: Columns | None,
) -> Dataset:
    """Call a reader that finds its own columns, and remember only those that the user named."""
    dataset = as_trained(partial(read, source), options, usual or Columns())
    return replace(dataset, columns=Columns(options.text, options.label))


def texts_by_name(example: Example) -> dict[str, Any]:
    return dict(zip(("text", "pair"), example.texts, strict=False))


def summary(task: HeadTask, dataset: Dataset, row: Callable[[Example], dict[str, Any]]) -> Summary:
    classes = (name for example in dataset.examples for name in task.classes_in(example))
    return Summary(map(row, dataset.examples), classes)


def one_stratum(task: HeadTask, examples: Sequence[Example]) -> list[Hashable]:
    return [None] * len(examples)


def no_classes(task: HeadTask, example: Example) -> Sequence[str]:
    return ()


def no_check(task: HeadTask, examples: Sequence[Example]) -> None:
    """Accept any label."""


def no_calibration(task: HeadTask, outputs: Outputs, targets: Any) -> Calibration:
    return Calibration()


def no_decisions(task: HeadTask, outputs: Outputs, targets: Any) -> None:
    """Give no confidences."""


def encode_naming_symbols(
    task: HeadTask, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
) -> tuple[HeadRows, ModelSpec]:
    """Tokenise a training file, and read each symbol that the vocabulary lacks as its name."""
    texts = (text for example in examples for text in example.texts)
    if symbols := adapting.unknown_symbols(spec.tokenizer, texts):
        console.say(
            f"{len(symbols):,} symbol(s) that are not in the vocabulary, such as {symbols[0]}, are "
            "read as their names."
        )
        spec = replace(spec, tokenizer=adapting.naming(spec.tokenizer, symbols))
    return task.encode(examples, spec, max_length, config), spec


def defaults(task: HeadTask, data: HeadData, config: RunConfig) -> Defaults:
    """Choose the batch, the learning rate and the length of a fine-tuning."""
    network, rows = data.spec.network, len(data.train.examples)
    is_transformer = isinstance(network, TransformerConfig)
    lr = fine_tuning_rate(network.width)
    # A small file has few steps to make its progress in, so each step goes further. Still
    # longer steps help a few rows of many classes, but they overfit two classes.
    if data.probes and rows < SMALL_FILE:
        classes = output_count(task) if has_one_target(task) else 1
        lr *= 1.4 * np.clip(min(math.sqrt(384 / rows), classes / 3), 1, 2)
    settings = {
        "train.batch_size": 16 if rows < SMALL_FILE else 32,
        "optim.lr": lr if is_transformer else BEFORE_BERT_LR,
        "optim.beta2": 0.999,
    }
    # Each window of a text shows its label again, so an epoch of them counts for several.
    epochs = max(1, round(3 * rows / len(data.train.sizes))) if data.in_windows else 3
    # A random head needs many steps to settle. After a probe few will do, though a wide
    # encoder needs more of them, because its rate is lower.
    after_probe = 3.6 * math.sqrt(rows) * max(1, network.width / 384)
    fewest = math.ceil(after_probe) if data.probes else 150
    # experiments/hardware_defaults.py backs a larger batch for classes of whole texts.
    is_whole = task.has_classes and has_one_target(task) and not data.in_windows
    is_partial = config.train.freeze or config.train.lora_rank
    grows = data.probes and is_whole and is_transformer and not is_partial
    return Defaults(settings, fewest, (epochs, 20), most_growth=4 if grows else 1)


def build(
    task: HeadTask, spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0
) -> Any:
    """Build the encoder under the task's head. A plan without data takes it to have two classes."""
    head = spec.config.head(task.name, output_count(task) or 2, **spec.head_options)
    return hub.build_classifier(spec, network, mesh, task.name, head, spec.new_layers, seed)


def weighted(losses: Float[Array, "rows some"], batch: Batch) -> Sums:
    """Return the weighted sum of a batch's losses, and the sum of the weights."""
    return (losses * batch["weights"]).sum(), batch["weights"].sum()


def evaluate(task: HeadTask, model: LoadedModel, rows: HeadRows) -> Metrics:
    """Score a module that is in training."""
    return task.metrics(rows.outputs(rescaled(model.module, *task.units), model.mesh), rows)


def save(
    task: HeadTask,
    spec: ModelSpec,
    module: nnx.Module,
    path: Path,
    details: Mapping,
    dtype: str,
    multi_label: bool = False,
) -> None:
    """Save a module that is in training, with the labels' units folded into its last layer."""
    module, details = rescaled(module, *task.units), {"task": task.name, **details}
    hub.save(spec, module, path, details, task.labels, multi_label, dtype=dtype)


def check_count(spec: ModelSpec, trained_on: int, examples: Sequence[Texts]) -> None:
    """Refuse pairs for a model of single texts, and the reverse."""
    if trained_on != min(map(len, examples)):
        trained, remedy = ("pairs", "Give") if trained_on == 2 else ("single texts", "Leave out")
        raise NlmError(f"{spec.name} was trained on {trained}.\n{remedy} --pair.")


def unlabelled(examples: Sequence[Texts]) -> list[Example]:
    return [Example(texts, None, "", 0) for texts in examples]


def reads_in_windows(model: LoadedModel) -> bool:
    stated = model.config.data.windows
    return bool(model.spec.details.get("windows") if stated is None else stated)


def check_truncation_side(model: LoadedModel) -> None:
    if model.config.data.truncation_side not in (None, model.spec.tokenizer.truncation_side):
        raise NlmError("data.truncation_side is chosen in training.\nLeave it out here.")


def outputs_on(
    task: HeadTask, model: LoadedModel, examples: Sequence[Example]
) -> tuple[Outputs, Any]:
    """Tokenise examples as the model was trained to read them. Return its outputs, and the rows."""
    check_truncation_side(model)
    config, max_length = model.config, model.max_length(task.traits.usual_length)
    config = replace(config, data=replace(config.data, windows=reads_in_windows(model)))
    rows = task.encode(examples, model.spec, max_length, config)
    cut = f"{task.traits.what_is_cut}(s) were cut to fit {max_length} tokens."
    console.warn_of(rows.truncated.sum(), cut)
    return rows.outputs(model.module, model.mesh), rows


def warm_up(task: HeadTask, model: LoadedModel) -> None:
    """Compile every shape that `predict` can need."""
    outputs_on(task, model, unlabelled([("a",) * task.traits.fewest_texts]))  # It checks the call.
    lay_out = fill_tokens if isinstance(model.module, TokenClassifier) else fill
    forward.warm_up(model.module, model.mesh, model.max_length(task.traits.usual_length), lay_out)


def with_abstentions(predictions: list[Prediction], config: RunConfig) -> list[Prediction]:
    """Blank the answers under the least confidence. A text is as sure as its least sure label."""
    if not (least := config.decode.min_confidence):
        return predictions

    def kept(prediction: Prediction) -> Prediction:
        scores, is_several = prediction["scores"].values(), "labels" in prediction
        confidence = min(max(p, 1 - p) for p in scores) if is_several else max(scores)
        answers = prediction.keys() & {"label", "labels", "choice"} if confidence < least else ()
        return prediction | dict.fromkeys(answers)

    return list(map(kept, predictions))


def read_to_score(task: Any, model: LoadedModel, source: Source) -> Dataset:
    """Read a file with the columns and the options that the model was trained with."""
    options, details = model.config.data, model.spec.details
    for keys in REMEMBERED:
        if not any(getattr(options, key) for key in keys):
            stored = {key: details[key] for key in keys if key in details}
            options = apply(replace(model.config, data=options), {"data": stored}).data
    return announced(task.read(source, options, task.columns_of(model.spec)))


def evaluate_file(task: HeadTask, model: LoadedModel, source: Source) -> dict[str, Any]:
    """Return what `nlm eval` prints for a file."""
    return evaluate_examples(task, model, read_to_score(task, model, source).examples)


def evaluate_examples(
    task: HeadTask, model: LoadedModel, examples: Sequence[Example]
) -> dict[str, Any]:
    task.check(examples)
    outputs, rows = outputs_on(task, model, examples)
    decisions = task.decisions(outputs, rows.targets)
    return task.metrics(outputs, rows) | coverage(decisions, len(examples), model.config)


def coverage(decisions: Decisions | None, rows: int, config: RunConfig) -> dict[str, Any]:
    """Count the rows and, under a least confidence, score the ones that are answered."""
    if not (decisions and (least := config.decode.min_confidence)):
        return {"rows": rows}
    found = abstaining.at_threshold(decisions.by_row(rows), least)
    if not found["coverage"]:
        console.warn(f"No row has a confidence of {least}, so none is answered.")
    return found | {"rows": rows}


def format_top_label(texts: Sequence[str], prediction: Prediction) -> str:
    label, width = prediction["label"], max(map(len, prediction["scores"]))
    shown, score = UNSURE if label is None else label, max(prediction["scores"].values())
    return f"{shown:<{width}}  {score:6.1%}  {excerpts(texts)}"


def put_head(spec: ModelSpec, task: str, labels: Iterable[object] | None) -> ModelSpec:
    """Put a task's head on an encoder. A trained one is kept, unless other labels are given."""
    if task not in ENCODER_HEADS:
        raise NlmError(f"{task} is not a head. {suggestion(task, ENCODER_HEADS)}")
    if task not in spec.config.architecture.heads:
        raise NlmError(f"{spec.name} takes no head for {task}.\nChoose an encoder, such as BERT.")
    if isinstance(labels, Set | Mapping):
        raise NlmError(
            f"The labels are a {type(labels).__name__}.\nList them in the logits' order."
        )
    names = None if labels is None else tuple(map(str, labels))
    if spec.config.task == task and names in (None, spec.config.labels):
        return spec
    if task == "regress" or not ENCODER_HEADS[task].has_labels:
        if names is not None:
            raise NlmError(f"A head for {task} has no classes.\nLeave out labels.")
        names = SCORE if task == "regress" else ()
    elif isinstance(labels, str) or not names or not 1 < len(names) == len({*names}):
        raise NlmError(
            f"The labels are {labels!r}, but a head for {task} needs two or more, each once.\n"
            'Give them in the order of the logits, as in labels=["no", "yes"].'
        )
    spec = spec.with_new_head(task, names)
    console.say(f"New, with random weights: {listing(spec.new_layers)}.")
    return spec
