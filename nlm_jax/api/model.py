"""`load`, and the model that it returns."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import Float

from nlm_jax import console, hardware
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, flatten, given
from nlm_jax.data.columns import Columns
from nlm_jax.data.examples import label_kind, read_dataset
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.files import read_json
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.models import Encoder
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.sharding import make_mesh, replicated
from nlm_jax.tasks import TASKS, SequenceTask
from nlm_jax.tasks.inference import outputs_for
from nlm_jax.tokenizers.pretrained import PretrainedTokenizer

Prediction = dict[str, Any]


def load(
    model: str | Path, *, precision: str = "float32", settings: Mapping[str, Any] | None = None
) -> "Model":
    """Open a Hugging Face name, a model folder or a run folder.

    `precision` is "float32", "bfloat16" or "auto". `settings` takes `mesh.data` and the `data`
    keys that say how to read a file.
    """
    config = apply(RunConfig(task=""), settings or {})
    for key in flatten(settings or {}):
        if not key.startswith(("data.", "mesh.")):
            console.warn(f"{key} is a setting of training, and has no effect here.")
    if precision not in ("float32", "bfloat16", "auto"):
        raise NlmError(f"The precision is {precision!r}, but must be float32, bfloat16 or auto.")
    precision = hardware.fastest_precision() if precision == "auto" else precision
    return Model(ModelFolder(str(model)), config, precision)


class Model:
    """A model with its tokenizer, as `load` and `train` return it. Call it on texts."""

    def __init__(self, folder: ModelFolder, config: RunConfig, precision: str) -> None:
        self._folder, self._config = folder, config
        self._mesh = make_mesh(config.mesh.data)
        details, task, labels = folder.details, folder.config.task, folder.config.labels
        self._columns = Columns(tuple(details.get("text", ())), details.get("label"))
        encoder = folder.encoder_config(precision=precision)
        self._max_length = config.data.max_length or details.get(
            "max_length", encoder.max_positions
        )
        self._task = TASKS[task](labels) if task else None

        module: Any = (
            folder.classifier(encoder, folder.config.head(len(labels)))
            if task
            else folder.encoder(encoder)
        )
        graph, parameters = split_parameters(module)
        self.module: Any = join_parameters(
            graph, jax.device_put(parameters, replicated(self._mesh))
        )
        self.encoder: Encoder = self.module.encoder if task else self.module
        self.tokenizer: PretrainedTokenizer = folder.tokenizer
        self.task: str | None = task
        self.labels: tuple[str, ...] = labels if task == "classify" else ()
        results = folder.path.parent / "results.json"
        in_run = details and folder.path.name == "model" and results.exists()
        self.results: dict[str, Any] | None = read_json(results) if in_run else None

    def __repr__(self) -> str:
        return f"Model({self._folder.name!r}, task={self.task!r})"

    @overload
    def __call__(self, text: str, pair: str | None = None) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self, text: Iterable[str], pair: str | Iterable[str] | None = None
    ) -> list[Prediction]: ...
    def __call__(
        self, text: str | Iterable[str], pair: str | Iterable[str] | None = None
    ) -> Prediction | list[Prediction]:
        """A prediction for a text, or a list of them for several. `pair` gives the second texts."""
        if isinstance(text, str):
            return self([text], pair)[0]
        return self._predict(paired(text, pair))

    def evaluate(
        self,
        data: str | Path,
        *,
        text: str | int | Sequence[str | int] | None = None,
        label: str | int | None = None,
    ) -> dict[str, float]:
        """The metrics on a labelled file, as `nlm eval` prints them."""
        task = self._head_task()
        config = apply(self._config, given({"data.text": text, "data.label": label}))
        dataset = read_dataset(str(data), config.data, label_kind(task.name), self._columns)
        console.say(dataset.describe())
        targets = task.targets(task.adopt_labels(dataset, order_is_given=not self._folder.details))
        outputs = self._outputs([example.texts for example in dataset.examples])
        return task.metrics(outputs, targets) | {"rows": len(targets)}

    def _head_task(self) -> SequenceTask:
        if self._task is None:
            raise NlmError(
                f"{self._folder.name} has no head that picks one class or gives one score.\n"
                f"Train one: nlm train classify --model {self._folder.name} --data FILE"
            )
        return self._task

    def _predict(self, examples: Sequence[tuple[str, ...]]) -> list[Prediction]:
        task, trained_on = self._head_task(), len(self._columns.text)
        if not examples:
            return []
        if trained_on not in (0, len(examples[0])):
            trained, remedy = (
                ("pairs", "Give") if trained_on == 2 else ("single texts", "Leave out")
            )
            raise NlmError(f"{self._folder.name} was trained on {trained}.\n{remedy} --pair.")
        return [task.prediction(output) for output in self._outputs(examples)]

    def _outputs(
        self, examples: Sequence[tuple[str, ...]]
    ) -> Float[np.ndarray, "examples outputs"]:
        encoded = self._folder.encode(examples, self._max_length)
        if cut := encoded.truncated.sum():
            console.warn(
                f"{cut:,} of {len(encoded):,} texts were cut to {self._max_length} tokens."
            )
        return outputs_for(self.module, encoded, self._mesh)


def paired(texts: Iterable[str], pair: str | Iterable[str] | None) -> list[tuple[str, ...]]:
    """Each text as an example: alone, with the one `pair`, or with its own."""
    first = _checked_texts(texts)
    if pair is None:
        return [(text,) for text in first]
    second = _checked_texts([pair] * len(first) if isinstance(pair, str) else pair)
    if len(first) != len(second):
        raise NlmError(
            f"There are {len(first)} texts and {len(second)} pairs.\n"
            "Give one pair for all the texts, or one for each."
        )
    return list(zip(first, second, strict=True))


def _checked_texts(texts: Iterable[str]) -> list[str]:
    found = list(texts) if isinstance(texts, Iterable) else [texts]
    for number, text in enumerate(found, start=1):
        if not isinstance(text, str):
            raise NlmError(f"Text {number} is {excerpt(repr(text))}, not a string.")
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise NlmError(f"Text {number}, {excerpt(text)}, is not valid Unicode.\nUse UTF-8.")
    return found
