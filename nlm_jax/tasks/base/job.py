"""What `train` needs of a task for one run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig, Precision, TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.batches import (
    COMPILATION_FLOPS,
    ON_AN_ACCELERATOR,
    SAMPLED_STEPS,
    BatchPlan,
)
from nlm_jax.data.batching.order import Order
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement, Shape, tightest_shape
from nlm_jax.data.reading import Reading
from nlm_jax.evaluation.metrics import selection_score
from nlm_jax.hub import ModelSpec
from nlm_jax.layers.stack import configured
from nlm_jax.models.cost import training_flops
from nlm_jax.runtime.sharding import local_rows, platform, row_devices
from nlm_jax.tasks.base.history import training_order
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.step import TrainStep
from nlm_jax.training.task import Batch
from nlm_jax.training.tracking import Work

if TYPE_CHECKING:
    from nlm_jax.tasks.base.mixture import Mixture
    from nlm_jax.tasks.base.task import Task

NOTHING_HELD_OUT = "Nothing is held out, so the last model is kept, without a score."
OPEN_ENDED_STEPS = 1000  # that batches are planned for, in a run that may be extended
ReadingType = TypeVar("ReadingType", bound=Reading)


class Defaults(NamedTuple):
    """What suits a task, its model and its data, where the user has not said."""

    settings: dict[str, Any]
    fewest_steps: int
    epochs: tuple[int, int]  # the usual number, and the most that are spent on reaching those steps
    most_growth: int = 1  # of the batch on accelerators, as far as an experiment has backed it


class Load(NamedTuple):
    """What a step's batch holds, as far as its memory goes."""

    rows: int
    length: int  # of each, which is that of the longest example
    logit_share: float = 0.0  # of the tokens, which get logits over the vocabulary
    has_source: bool = False  # of about as many tokens again, for an encoder
    texts: int = 1  # in a row, at most
    models_kept: int = 0  # while another is trained, as in cross-validation


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What a batch promises a fused kernel about its rows. It is known when compiling."""

    packed: bool
    most_texts: int


class EvalResults(NamedTuple):
    results: dict[str, Any]
    for_report: dict[str, Any]
    warnings: Sequence[str] = ()


class Job(ABC):
    """One run of a task: its data and its starting model. Making one checks them.

    After `set_up` it has the methods of `training.task.Task`, and is handed to the trainer.
    """

    task: "Task"
    start: ModelSpec
    max_length: int
    sizes: Lengths  # of the training examples, in tokens
    metric_names: Sequence[str]
    fingerprints: dict[str, str | None]  # of what each of these settings pointed to
    mixture: "Mixture | None" = None
    loss_unit = 1.0
    new_parameters = frozenset[str]()  # that a user's class has added to a trained model
    rereads_weights = False  # of its starting model after training, for folds or a baseline

    @abstractmethod
    def describe(self) -> list[str]: ...

    def warnings(self) -> list[str]:
        """About the data."""
        return []

    @abstractmethod
    def advice(self, config: RunConfig) -> Defaults: ...

    def order(self, config: RunConfig) -> Order:
        if self.mixture and self.mixture.is_mixed:
            return self.mixture.order(config, len(self.start.history))
        examples = [self.fingerprints["data.train"], self.max_length, config.data.held_out_share]
        return training_order(self.sizes, config.train, examples, self.start.history)

    def load(self, config: RunConfig) -> Load:
        """Describe the heaviest of the first batches, were it also to hold the longest example."""
        order, length = self.order(config), int(self.sizes.max())
        steps = range(min(config.train.steps or 1, SAMPLED_STEPS))
        heaviest = np.sort(max((self.sizes[order.batch(step)] for step in steps), key=np.sum))
        heaviest[-1] = length
        rows, _, slots = tightest_shape(heaviest, length, 1, len(heaviest))
        has_source = self.start.config.family == "encoder-decoder"
        texts = 1 if len(heaviest) <= rows else slots
        return Load(rows, length, self.task.logit_share(config.train), has_source, texts)

    def work(self) -> Work:
        tokens = float(self.sizes.mean())
        return Work(tokens, training_flops(self.start.config.network, tokens, with_logits=0))

    def set_up(self, config: RunConfig, mesh: Any) -> Any:
        """Plan the batches of a resolved config, and build the model that training starts from."""
        self.config, self.mesh = config, mesh
        self.network = training_config(self.start, config)
        self.plan_batches()
        model = self.initial_model()
        self.new_parameters = hub.new_parameters(self.start, model, self.task.name)
        return model

    def schedule(self) -> TrainerConfig:
        return TrainerConfig.of(self.config, self.new_parameters)

    @abstractmethod
    def plan_batches(self) -> None: ...

    @abstractmethod
    def initial_model(self) -> Any: ...

    @abstractmethod
    def batch(self, step: int) -> tuple[Batch, int]: ...

    @abstractmethod
    def example_batches(self) -> list[Batch]: ...

    @abstractmethod
    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> tuple[Any, ...]: ...

    @abstractmethod
    def evaluate(self, model: Any) -> dict[str, float]: ...

    def selection_score(self, metrics: dict[str, float]) -> list[float]:
        metric = str(self.config.train.metric)
        return [
            selection_score(metric, metrics, self.task.lower_is_better),
            selection_score("loss", metrics),
        ]

    def finish(self, run: RunFolder, model: Any, step: TrainStep) -> tuple[Any, dict[str, float]]:
        """The model to keep, and any metrics that are to close the log. It may train others."""
        return model, {}

    def record_examples(self, run: RunFolder) -> None:  # noqa: B027
        """Note in the run's folder what a later run, from one of its models, must know of them."""

    @abstractmethod
    def save(self, path: Path, model: Any) -> None: ...

    def export(self, path: Path, model: Any, details: dict[str, Any], **more: Any) -> None:
        hub.save(self.start, model, path, details, dtype=self.config.train.export_dtype, **more)

    @abstractmethod
    def score(self, saved: Any, examples: int) -> EvalResults:
        """Of the saved model, which has been trained on so many examples."""


class PackedJob(Job):
    """A job whose examples are packed into rows."""

    @abstractmethod
    def fill(self, placement: Placement, length: int) -> Batch:
        """The batch that has these training examples in its rows."""

    def plan_batches(self) -> None:
        self.plan = self.plan_for(self.order(self.config), self.config.train.steps or 0)

    def plan_for(self, order: Order, steps: int) -> BatchPlan:
        multiple = row_devices(self.mesh) * (self.config.train.accumulate or 1)
        compilation = COMPILATION_FLOPS if platform(self.mesh) == "cpu" else ON_AN_ACCELERATOR
        sampled = order
        if self.config.is_open_ended:  # Other shapes would give other rounding and dropout.
            sampled, steps = self.order(self.config), OPEN_ENDED_STEPS
        plan = BatchPlan(self.sizes, order, steps, multiple, self.step_flops, compilation, sampled)
        if self.config.train.round_shapes:
            plan.use_one_round_shape()
        return plan

    def step_flops(self, shape: Shape) -> float:
        """Roughly. Attention counts double, for its softmax and its small matmuls."""
        config = self.network
        if not isinstance(config, TransformerConfig):
            return shape.rows * training_flops(config, shape.length, with_logits=0)
        per_token = 4 * config.width + 2 * config.feed_forward_width + 4 * shape.length
        return 6.0 * config.layers * config.width * per_token * shape.rows * shape.length

    def batch(self, step: int) -> tuple[Batch, int]:
        placement, shape = self.plan.placement(step)
        of_this_host = local_rows(placement, self.mesh, EMPTY)
        examples = int((placement != EMPTY).sum())
        return self._marked(of_this_host, shape, examples), examples

    def example_batches(self) -> list[Batch]:
        return [self._marked(np.full((s.rows, s.slots), EMPTY), s, 0) for s in self.plan.shapes]

    def _marked(self, placement: Placement, shape: Shape, examples: int) -> Batch:
        return self.with_layout(self.fill(placement, shape.length), shape, examples)

    def with_layout(self, batch: Batch, shape: Shape, examples: int) -> Batch:
        """Tell cuDNN how many texts a row may hold, so that it needs no mask."""
        if not str(self.config.train.attention_kernel).startswith("cudnn"):
            return batch
        starts = batch["inputs"].get("starts")
        texts = shape.slots if starts is None else starts.shape[1]  # An example may have several.
        has_own_rows = max(examples, self.plan.batch_size) <= shape.rows and texts == shape.slots
        return batch | {"layout": Layout(not has_own_rows, texts)}


def for_the_layout(model: Any, batch: Batch) -> Any:
    """Pass a batch's promises about its rows on to a step's copy of the model."""
    return configured(model, **vars(batch["layout"])) if "layout" in batch else model


def announced(reading: ReadingType) -> ReadingType:
    console.say(reading.describe())
    return reading


def fine_tuning_rate(width: int) -> float:
    """A power law through the learning rates that suit BERT-tiny, 3e-4, and BERT-large, 2e-5."""
    return 3e-4 * (128 / max(width, 32)) ** 1.3


def describe_new(layers: Sequence[str]) -> list[str]:
    parts = ["the masked-token head"] if "word_head" in layers else []
    if of_head := [name.removeprefix("head.") for name in layers if name != "word_head"]:
        parts.append(f"the head's {' and '.join(of_head)} layer")
    return [f"New, with random weights: {', and '.join(parts)}."] if parts else []


def training_config(start: ModelSpec, config: RunConfig) -> NetworkConfig:
    dropout, attention_dropout = config.model.dropout, config.model.attention_dropout
    # A preset has no dropout of attention weights, unless that is asked for by name.
    if attention_dropout is None and start.is_trained:
        attention_dropout = dropout
    return start.network_config(
        dropout=dropout,
        attention_dropout=attention_dropout,
        balancing_weight=config.model.balancing_weight,
        precision=config.train.precision,
        rematerialize=config.train.rematerialize,
        attention_kernel=config.train.attention_kernel,
        matrix_dtype=matrix_dtype(start, config),
    )


def matrix_dtype(start: ModelSpec, config: RunConfig) -> Precision:
    """Under LoRA, a base that is stored in bfloat16 stays so, which loses nothing."""
    return "bfloat16" if config.train.lora_rank and start.is_in_bfloat16 else "float32"
