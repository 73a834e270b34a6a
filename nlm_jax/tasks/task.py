"""The one interface through which the rest of the library knows a task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol

from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.arguments import paired
from nlm_jax.config.architecture import Family, NetworkConfig
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.layouts.inputs import InputLayout, Texts
from nlm_jax.data.reading import Columns, Reading
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.batches import TrainingData, packed_batches
from nlm_jax.training.interface import Batch, Batches

Prediction = dict[str, Any]
Metrics = dict[str, float]

NOTHING_HELD_OUT = "Nothing is held out, so the last model is kept, without a score."
OF_OPTIMIZERS = ("name", "beta1", "beta2", "eps", "weight_decay", "ema", "muon_on")
BY_LAYER = ("optim.layer_decay", "optim.lr_factors", "train.freeze_layers", "train.watch_every")
# Every task takes these but one that is trained by plain descent on rows of its tables.
COMMON_SETTINGS = (
    "data.max_length",
    "model.dropout",
    "train.accumulate",
    *BY_LAYER,
    *(f"optim.{name}" for name in OF_OPTIMIZERS),
)


class LoadedModel(NamedTuple):
    """A module on its mesh, with its spec and the settings of the call or the run."""

    spec: ModelSpec
    module: Any
    mesh: Mesh
    config: RunConfig

    def max_length(self, usual: int | None = None) -> int:
        """Return the most tokens to read: as stated, or as trained, or as the model allows."""
        limits = self.spec.network.max_positions, self.spec.tokenizer.max_length, usual
        trained = self.spec.details.get("max_length", min(filter(None, limits)))
        return int(self.config.data.max_length or trained)

    def without_novelty(self) -> "LoadedModel":
        return self._replace(spec=replace(self.spec, novelty=None))


class Defaults(NamedTuple):
    """What suits a task, its model and its data, where the user has not said."""

    settings: dict[str, Any]
    fewest_steps: int
    epochs: tuple[int, int]  # the usual number, and the most that are spent on reaching those steps
    most_growth: int = 1  # of the batch on accelerators, as far as an experiment has backed it


class EvalResults(NamedTuple):
    """What a finished run has to say: for results.json, for its report, and as warnings."""

    results: dict[str, Any]
    for_report: dict[str, Any]
    warnings: Sequence[str] = ()


class Summary(NamedTuple):
    """What `nlm data` shows of a file."""

    rows: Iterable[dict[str, Any]]  # each with its `text` and `label`
    labels: Iterable[str] = ()  # each as often as it occurs
    characters: int | None = None


class Task(Protocol):
    """How a task reads, trains, predicts and prints. An instance holds what its data has taught it.

    A task names this protocol as its base for the defaults, or one base that it shares with others.
    """

    name: ClassVar[str] = ""
    purpose: ClassVar[str] = ""  # completes "trained to", where the name does not
    family: ClassVar[Family] = "encoder"
    network: ClassVar[type[NetworkConfig]] = NetworkConfig  # the kind of model that it trains
    default_model: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"
    settings: ClassVar[tuple[str, ...]] = COMMON_SETTINGS  # of those that some task does not take
    inference_settings: ClassVar[tuple[str, ...]] = ()  # prefixes of those that bear on its score
    optimizer_from_scratch: ClassVar[str] = "adamw"  # Fine-tuning always takes AdamW.
    exported_output: ClassVar[str | None] = "embeddings"  # of an encoder in ONNX
    has_classes: ClassVar[bool] = False  # whose names are the model's labels
    input_layout: ClassVar[InputLayout] = InputLayout()  # of the files that it predicts for

    @property
    def usual_preset(self) -> str:
        """The preset that stands for a user's module, where only its tokenizer is known."""
        return self.default_model if self.default_model in ALL_PRESETS else "bert-tiny"

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Any:
        """Read a file to train or score on, as a `Reading`. The `usual` columns are tried first."""

    def summary(self, reading: Any) -> Summary:
        """Summarise what `read` gave, for `nlm data`."""

    def check_settings(self, config: RunConfig) -> None:
        """Refuse what cannot work for this task, whatever the data."""
        return

    def defaults(self, data: Any, config: RunConfig) -> Defaults:
        """Choose the batch, the learning rate and the length of a run on this data."""

    def for_run(self, config: RunConfig) -> "Task":
        """Return the task with those resolved settings that its loss depends on."""
        return self

    def build(self, spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        """Build the module, to train or to predict with."""
        return hub.build_encoder(spec, network, mesh, seed)

    def batches(
        self, data: Any, config: RunConfig, network: NetworkConfig, mesh: AnyMesh
    ) -> Batches:
        """Plan the batches of a resolved config."""
        return packed_batches(data, config, network, mesh)

    def loss(
        self, module: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return the weighted sum of a batch's losses and the sum of the weights, for `fit`."""

    def logit_share(self, config: TrainConfig) -> float:
        """Return the share of the tokens that get logits over the vocabulary."""
        return 0.0

    def evaluate(self, model: LoadedModel, rows: Any) -> Metrics:
        """Score a model on encoded rows, such as the held-out ones."""
        return rows.metrics(model)

    @property
    def lower_is_better(self) -> tuple[str, ...]:
        """The task's own metrics that are to be minimised, besides the usual ones."""
        return ()

    def save(
        self, spec: ModelSpec, module: nnx.Module, path: Path, details: Mapping, dtype: str
    ) -> None:
        """Write the folder of a module that is in training, or has just been trained."""
        hub.save(spec, module, path, details, dtype=dtype)

    def for_model(self, spec: ModelSpec) -> "Task":
        """Return the task with what a trained model has settled, such as its classes."""
        return self

    def for_call(self, config: RunConfig) -> "Task":
        """Refuse the options of a call that the task lacks, and return the task."""
        refuse_options(config)
        return self

    def columns_of(self, spec: ModelSpec) -> Columns:
        """Return the columns that are tried first in a file to predict for or to score on."""
        return spec.columns

    def examples(self, texts: Iterable[str], pair: Any) -> list[Texts]:
        """Return the texts of each example, from the arguments of a call."""
        return paired(texts, pair)

    def typed(self, texts: Sequence[str], pairs: Sequence[str]) -> tuple[list[Texts], list[str]]:
        """Return the same from the command's arguments, and a column's name for further texts."""
        examples = paired(texts, pairs[0] if len(pairs) == 1 else pairs or None)
        return examples, ["pair"] if pairs else []

    def problem(self, spec: ModelSpec, texts: Texts) -> str | None:
        """Say why there can be no prediction for these texts. A whole file is checked first."""
        return None

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        """Return what `nlm predict --json` prints for each of one or more examples."""
        _refuse_without_a_head(model.spec)

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        """Read and encode a file, and return what `nlm eval` prints."""
        _refuse_without_a_head(model.spec)

    def warm_up(self, model: LoadedModel) -> None:
        """Compile every shape that `predict` can need."""
        return

    def format_label(self, row: dict[str, Any]) -> str | None:
        """Show the label of one of the summary's rows in a terminal."""
        return row["label"]

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        """Show a prediction in a terminal."""
        return f"{prediction}  {excerpts(texts)}"

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterable[str]:
        return map(self.format_prediction, examples, predictions)


class NoHead(Task):
    """The task of an encoder with no head, which gives only vectors."""


NO_HEAD: Task = NoHead()  # type: ignore[abstract]


class PlainTask(Protocol):
    """What the plain recipe asks of a task. For a head, the adaptive recipe does these itself."""

    def prepare(self, config: RunConfig, resume: ResumeState) -> TrainingData:
        """Read, divide and encode a run's data, and open its base model."""

    def results(self, model: LoadedModel, data: Any, examples: int) -> EvalResults:
        """Score the saved model, which was trained on so many examples, beside a baseline."""


def announced(reading: Reading) -> Any:
    """Say what was read and how, and return it."""
    console.say(reading.describe())
    return reading


def fine_tuning_rate(width: int) -> float:
    """Follow a power law through the rates that suit BERT-tiny, 3e-4, and BERT-large, 2e-5."""
    return 3e-4 * (128 / max(width, 32)) ** 1.3


def describe_new(layers: Sequence[str]) -> list[str]:
    """Say which layers of a trained model start at random, if any do."""
    parts = ["the masked-token head"] if "word_head" in layers else []
    if of_head := [name.removeprefix("head.") for name in layers if name != "word_head"]:
        parts.append(f"the head's {' and '.join(of_head)} layer")
    return [f"New, with random weights: {', and '.join(parts)}."] if parts else []


def refuse_options(config: RunConfig, abstains: bool = False, explains: bool = False) -> None:
    """Refuse the options of a call that only some tasks have."""
    if config.decode.min_confidence and not abstains:
        raise NlmError("Only classify and choose can abstain.\nLeave out --min-confidence.")
    if config.decode.explain and not explains:
        raise NlmError("Only classify and regress can be explained.\nLeave out --explain.")


def refuse_pairs(spec: ModelSpec, examples: Sequence[Texts]) -> None:
    if len(examples[0]) > 1:
        raise NlmError(f"{spec.name} reads one text at a time.\nLeave out --pair.")


def _refuse_without_a_head(spec: ModelSpec) -> NoReturn:
    if custom := spec.own_task:
        raise NlmError(
            f"{spec.name} was trained for the task {custom}, whose code is not stored."
            f"\nIn Python, pass it as load(..., task={custom}())."
        )
    if not spec.config.architecture.heads:
        raise NlmError(f"{spec.name} has no head to predict with.\nUse nlm embed.")
    if not spec.lacks("mlm", ["word_head"]):  # It has one that we cannot run.
        spec.check_masking(1)
    raise NlmError(
        f"{spec.name} has no head to predict with.\n"
        f"Train one: nlm train classify --model {spec.name} --data FILE"
    )
