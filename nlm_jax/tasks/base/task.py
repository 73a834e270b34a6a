"""The one interface through which the rest of the library knows a task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PRNGKeyArray

from nlm_jax import hub
from nlm_jax.arguments import paired
from nlm_jax.config.architecture import Family, NetworkConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.inputs import InputLayout, Texts
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.job import Job
from nlm_jax.tasks.base.predictor import Prediction, Predictor
from nlm_jax.tasks.base.start import Begun
from nlm_jax.training.task import Batch

OF_OPTIMIZERS = ("name", "beta1", "beta2", "eps", "weight_decay", "ema", "muon_on")
# Every task takes these but one that is trained by plain descent on rows of its tables.
COMMON_SETTINGS = (
    "data.max_length",
    "model.dropout",
    "train.accumulate",
    *(f"optim.{name}" for name in OF_OPTIMIZERS),
)


def stand_in_loss(model: Any, batch: Batch, key: PRNGKeyArray | None) -> tuple[Any, Any]:
    """A loss that needs no labels. An encoder's real one costs as little."""
    outputs = jax.tree.leaves(model(**batch["inputs"], key=key))
    return sum(jax.nn.logsumexp(logits, -1).sum() for logits in outputs), 1.0


class Sketch(NamedTuple):
    """A training step with no data, which is enough for `nlm plan`."""

    model: Any  # of abstract arrays
    batch: Batch
    loss: Callable[[Any, Batch, PRNGKeyArray | None], tuple[Any, Any]] = stand_in_loss


class Summary(NamedTuple):
    """What `nlm data` shows of a file."""

    rows: Iterable[dict[str, Any]]  # each with its `text` and `label`
    labels: Iterable[str] = ()  # each as often as it occurs
    characters: int | None = None


class Task:
    """How a task reads its files, trains, predicts and prints.

    As it stands, this class describes an encoder with no head, which cannot be trained.
    """

    name: ClassVar[str] = ""
    purpose: ClassVar[str] = ""  # completes "trained to", where the name does not
    family: ClassVar[Family] = "encoder"
    network: ClassVar[type[NetworkConfig]] = NetworkConfig  # the kind of model that it trains
    default_model: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"
    # The settings that it takes, of those that some task does not.
    settings: ClassVar[tuple[str, ...]] = COMMON_SETTINGS
    inference_settings: ClassVar[
        tuple[str, ...]
    ] = ()  # the prefixes of those that bear on its score
    optimizer_from_scratch: ClassVar[str] = "adamw"  # Fine-tuning always takes AdamW.
    needs_mask_token: ClassVar[bool] = False
    writes_text: ClassVar[bool] = False
    can_abstain: ClassVar[bool] = False
    can_audit: ClassVar[bool] = False
    can_explain: ClassVar[bool] = False
    exported_output: ClassVar[str | None] = "embeddings"  # of an encoder in ONNX
    has_classes: ClassVar[bool] = False  # whose names are the model's labels
    input_layout: ClassVar[InputLayout] = InputLayout()  # of the files that it predicts for
    lower_is_better: tuple[str, ...] = ()  # besides the usual metrics

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Any:
        """A `Reading` of a file to train or score on. The `usual` columns are tried first."""
        raise NotImplementedError

    def summary(self, reading: Any) -> Summary:
        raise NotImplementedError

    def format_label(self, row: dict[str, Any]) -> str | None:
        """The label of one of the summary's rows, for a terminal."""
        return row["label"]

    def check_settings(self, config: RunConfig) -> None:
        """Refuse what cannot work for this task, whatever the data."""

    def job(self, config: RunConfig, begun: Begun) -> Job:
        """Read and check a run's data, and open the model that it starts from."""
        raise NotImplementedError

    def logit_share(self, train: TrainConfig) -> float:
        """Return the share of the tokens that get logits over the vocabulary."""
        return 0.0

    def sketch(
        self,
        start: ModelSpec,
        network: NetworkConfig,
        mesh: AnyMesh,
        ids: Int[np.ndarray, "rows length"],
        train: TrainConfig,
    ) -> Sketch:
        return Sketch(
            hub.build_encoder(start, network, mesh), {"inputs": {"ids": ids, "segments": ids}}
        )

    def for_model(self, folder: ModelSpec) -> "Task":
        """This task with what a trained model has settled, such as its classes."""
        return self

    def for_call(self, config: RunConfig) -> "Task":
        """The task that a trained model is asked to do, which zero-shot labels change."""
        if config.decode.min_confidence and not self.can_abstain:
            raise NlmError("Only classify and choose can abstain.\nLeave out --min-confidence.")
        if config.decode.explain and not self.can_explain:
            raise NlmError("Only classify and regress can be explained.\nLeave out --explain.")
        if config.decode.labels:
            raise NlmError(
                "Zero-shot labels need a classifier that was trained for entailment.\n"
                "Choose an NLI model, such as facebook/bart-large-mnli."
            )
        return self

    def columns_of(self, folder: ModelSpec) -> Columns:
        """Those that are tried first in a file to predict for or to score on."""
        return folder.columns

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> Predictor:
        return Predictor(folder, precision, mesh)

    def examples(self, texts: Iterable[str], pair: Any) -> list[Texts]:
        """The texts of each example, from the arguments of a call."""
        return paired(texts, pair)

    def typed(self, texts: Sequence[str], pairs: Sequence[str]) -> tuple[list[Texts], list[str]]:
        """The same from the command's arguments, and a column's name for each further text."""
        return paired(texts, pairs[0] if len(pairs) == 1 else pairs or None), ["pair"] * bool(pairs)

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterator[str]:
        for texts, prediction in zip(examples, predictions, strict=True):
            yield self.format_prediction(texts, prediction)

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        """For a terminal."""
        return f"{prediction}  {excerpts(texts)}"
