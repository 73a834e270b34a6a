"""A run's batches as a function of the step: the order of its examples, and their packing.

A model that earlier runs have trained gets what it has not seen first. An order is a pure function
of a few settings, so those runs' batches can be worked out again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import jax
import numpy as np
from flax import nnx
from jaxtyping import Int

from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.data.batching.batches import COMPILATION_FLOPS, ON_AN_ACCELERATOR, BatchPlan
from nlm_jax.data.batching.order import ChainedOrder, EvenOrder, FoldRun, Order, TokenOrder
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement, Shape
from nlm_jax.decoding.uncached import reads_source
from nlm_jax.errors import NlmError
from nlm_jax.files import read_json
from nlm_jax.hub import ModelSpec
from nlm_jax.models.cost import training_flops
from nlm_jax.runtime.sharding import AnyMesh, local_rows, platform, row_devices
from nlm_jax.training.interface import Batch, Work
from nlm_jax.training.run_folder import RunFolder

Items = Int[np.ndarray, " some"]
OPEN_ENDED_STEPS = 1000  # that batches are planned for, in a run that may be extended


class Rows(Protocol):
    """Examples in tokens. What is packed is an item: an example, or a window of one."""

    @property
    def sizes(self) -> Lengths:
        """How much of a row each item takes."""

    def fill(self, placement: Placement, length: int) -> Batch:
        """Lay out these items as the module's `inputs`, the `targets`, and their `weights`."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What a batch promises a fused kernel about its rows. `fit` passes it on to the layers."""

    packed: bool
    most_texts: int


@dataclass(frozen=True)
class PackedBatches:
    plan: BatchPlan
    runs: Sequence[FoldRun]  # the run itself, and then one without each fold
    fill: Callable[[Placement, int, int], Batch]  # also of the step, for a task that draws masks
    work: Work
    has_layout: bool
    host_mesh: AnyMesh | None  # With it, each host lays out only the rows of its own devices.
    labels: tuple[str, ...]  # the classes that the targets number
    start_id: int | None  # with which each of a translator's targets begins
    run: int = 0  # whose batches these are

    def __call__(self, step: int) -> Batch:
        placement, shape = self.plan.placement(self.runs[self.run].batch(step))
        examples = self.examples(step)
        if self.host_mesh is not None:
            placement = local_rows(placement, self.host_mesh, EMPTY)
        return self._with_layout(self.fill(placement, shape.length, step), shape, examples)

    def examples(self, step: int) -> int:
        return len(self.runs[self.run].batch(step))

    def shapes(self) -> list[Batch]:
        return [
            self._with_layout(self.fill(np.full((s.rows, s.slots), EMPTY), s.length, 0), s, 0)
            for s in self.plan.shapes
        ]

    def check(self, module: nnx.Module) -> None:
        """Refuse a translator that would decode from another token than it is taught to."""
        parts = (part for _, part in nnx.iter_modules(module))
        own = next((part.config.start_id for part in parts if reads_source(part)), None)
        if None not in (own, self.start_id) and own != self.start_id:
            raise NlmError(
                f"The module's targets start with the token {own}, but those of the batches start "
                f"with {self.start_id}.\nFor a trained model, leave out the tokenizer in batches "
                f"and set model.name. For a new one, give its config start_id={self.start_id}."
            )

    def without_fold(self, number: int) -> tuple[Self, int]:
        """Return the batches of a cross-validation's run, and the number of its steps."""
        return replace(self, run=number + 1), self.runs[number + 1].steps

    def _with_layout(self, batch: Batch, shape: Shape, examples: int) -> Batch:
        """Tell cuDNN how many texts a row may hold, so that it needs no mask."""
        if not self.has_layout:
            return batch
        starts = batch["inputs"].get("starts", batch.get("starts"))
        texts = shape.slots if starts is None else starts.shape[1]  # An example may have several.
        has_own_rows = max(examples, self.plan.batch_size) <= shape.rows and texts == shape.slots
        return batch | {"layout": Layout(not has_own_rows, texts)}


def encoder_flops(config: NetworkConfig, shape: Shape) -> float:
    """Estimate a step's cost. Attention counts double, for its softmax and its small matmuls."""
    if not isinstance(config, TransformerConfig):
        return shape.rows * training_flops(config, shape.length, with_logits=0)
    per_token = 4 * config.width + 2 * config.feed_forward_width + 4 * shape.length
    return 6.0 * config.layers * config.width * per_token * shape.rows * shape.length


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """A run's data in tokens, with the task and the base model as that data has settled them."""

    task: Any
    spec: ModelSpec
    max_length: int
    train: Rows
    held_out: Any  # what `Task.evaluate` takes, or None
    metric_names: Sequence[str]  # starting with the usual one
    work: Work
    fingerprints: Mapping[str, str | None]  # of data.train and data.eval, and perhaps model.name
    details: Mapping[str, Any]  # for the saved model's nlm.json
    notes: Sequence[str]  # which describe the data
    warnings: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # automatic ones that it has settled
    without_folds: Sequence[Items] = ()  # what each run of a cross-validation trains on
    rereads_weights: bool = False  # of the base model after training, for folds or a baseline
    step_flops: Callable[[NetworkConfig, Shape], float] = encoder_flops

    def order(self, config: RunConfig) -> Order:
        """Return the order in which a run takes the examples, with the unseen ones first."""
        sizes, history = self.train.sizes, self.spec.history
        examples = [self.fingerprints["data.train"], self.max_length, config.data.held_out_share]
        unseen = np.arange(len(sizes))
        for number, run in enumerate(history):
            if run.get("examples") == examples:
                earlier = UnseenFirst(sizes, unseen, TrainConfig(**run["order"]), number)
                unseen = earlier.unseen_after(run["steps"])
        return UnseenFirst(sizes, unseen, config.train, len(history))


def packed_batches(
    data: TrainingData, config: RunConfig, network: NetworkConfig, mesh: AnyMesh
) -> PackedBatches:
    """Plan the folds' batches together with the run's, so that they share its compiled step."""
    train, sizes, order = config.train, data.train.sizes, data.order(config)
    assert train.steps and train.accumulate
    # A user's module has no known cost, and may count positions along a row.
    longest_row = data.max_length if config.code.tokenizer else None

    def flops(shape: Shape) -> float:
        return shape.rows * shape.length if longest_row else data.step_flops(network, shape)

    runs = [FoldRun(np.arange(len(sizes)), order, train.steps)]
    for items in data.without_folds:  # Each has as many epochs as the whole run.
        steps = math.ceil(train.steps * len(items) / len(sizes))
        runs.append(FoldRun(items, order_for(sizes[items], train), steps))
    chain = ChainedOrder(runs)
    sampled: Order = chain
    steps = chain.starts[-1]
    if config.is_open_ended:  # Other shapes would give other rounding and dropout.
        sampled, steps = order, OPEN_ENDED_STEPS
    multiple = row_devices(mesh) * train.accumulate
    compilation = COMPILATION_FLOPS if platform(mesh) == "cpu" else ON_AN_ACCELERATOR
    plan = BatchPlan(sizes, chain, steps, multiple, flops, compilation, sampled, longest_row)
    if train.round_shapes:
        plan.use_one_round_shape()

    def fill(placement: Placement, length: int, step: int) -> Batch:
        return data.train.fill(placement, length)

    has_layout = str(train.attention_kernel).startswith("cudnn")
    labels = data.task.labels if data.task.has_classes else ()
    start_id = network.start_id if data.task.family == "encoder-decoder" else None
    return PackedBatches(plan, runs, fill, data.work, has_layout, mesh, labels, start_id)


def history_of(spec: ModelSpec, task: str) -> list[dict[str, Any]]:
    """List a model's runs, oldest first. Nothing is known of one that has left its run folder."""
    if spec.path is None or spec.details.get("task") != task:
        return []
    run, step = RunFolder.around(spec.path) or (None, None)
    if not (run and (step or run.results.exists()) and (stored := run.stored_config())):
        return [{}]
    data, train = stored["data"], stored["train"]
    share = 0 if data["eval"] else data["eval_share"]
    latest = {
        "examples": [stored["fingerprints"]["data.train"], data["max_length"], share],
        "order": {key: train[key] for key in ("seed", "batch_size", "batch_tokens")},
        "steps": step or read_json(run.results)["best_step"],
    }
    return [*stored.get("history", []), latest]


def order_for(sizes: Lengths, train: TrainConfig) -> Order:
    if train.batch_tokens:
        return TokenOrder(sizes, train.batch_tokens, train.seed)
    return EvenOrder(sizes, train.batch_size or 0, train.seed)


def later_seed(seed: int, earlier_runs: int) -> int:
    return (seed + 1_000_003 * earlier_runs) % 2**31


class UnseenFirst(Order):
    """An order that finishes an earlier run's epoch, and then has shuffles of its own."""

    def __init__(self, sizes: Lengths, unseen: Items, train: TrainConfig, earlier: int) -> None:
        train = replace(train, seed=later_seed(train.seed, earlier))
        self._unseen, self._whole = unseen, order_for(sizes, train)
        is_begun = len(unseen) < len(sizes)
        self._first = order_for(sizes[unseen], train) if is_begun else self._whole
        self._lead = self._first.steps_per_epoch if is_begun else 0
        super().__init__(len(sizes), self._whole.batch_size, train.seed)

    @property
    def steps_per_epoch(self) -> int:
        return self._whole.steps_per_epoch

    def batch(self, step: int) -> Items:
        if step < self._lead:
            return self._unseen[self._first.batch(step)]
        return self._whole.batch(step - self._lead)

    def unseen_after(self, steps: int) -> Items:
        """Return the examples that are left of the epoch that is then under way."""
        left, first = self._unseen, 0
        if steps >= self._lead:
            left = np.arange(self.examples)
            first = steps - (steps - self._lead) % self.steps_per_epoch
        return np.setdiff1d(left, np.concatenate([left[:0], *map(self.batch, range(first, steps))]))
