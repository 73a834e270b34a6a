"""An encoder at work under a fine-tuned head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from jax.sharding import Mesh

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply
from nlm_jax.data.covering import every_shape
from nlm_jax.data.examples import OF_LABELS, Example
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.tasks.base.predictor import Examples, Predictor
from nlm_jax.tasks.fine_tuning.split import Split

if TYPE_CHECKING:
    from nlm_jax.tasks.fine_tuning.task import EncoderTask


class FineTunedPredictor(Predictor):
    def __init__(
        self, task: "EncoderTask", folder: ModelFolder, precision: str, mesh: Mesh
    ) -> None:
        self._task = task
        super().__init__(folder, precision, mesh)

    def _load(self, config: NetworkConfig) -> Any:
        stated, task = self._folder.config, self._task
        head, new = stated.head(task.name, task.outputs), self._folder.new_layers
        return self._folder.classifier(task.name, config, head, self._mesh, new)

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        if not examples:
            return []
        self._asked(config).check_texts(self._folder, min(map(len, examples)))
        split = self._split([Example(texts, None, "", 0) for texts in examples], config)
        return split.predictions(split.outputs(self.module, self._mesh))

    def warm_up(self, config: RunConfig) -> None:
        split = self._split([Example(self._task.any_texts(), None, "", 0)], config)
        with every_shape(self._max_length(config, self._task.usual_length)):
            split.outputs(self.module, self._mesh)

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder, task = self._folder, self._asked(config)
        data = config.data
        if not any(getattr(data, key) for key in OF_LABELS):
            stored = {key: folder.details[key] for key in OF_LABELS if key in folder.details}
            data = apply(config, {"data": stored}).data
        dataset = task.read(source, data, task.columns_of(folder))
        console.say(dataset.describe())
        task.check_kind_of_labels(dataset)
        examples = task.adopt_labels(dataset, order_is_given=not folder.details)
        task.check(examples)
        split = self._split(examples, config)
        return split.metrics(split.outputs(self.module, self._mesh)) | {"rows": len(examples)}

    def _asked(self, config: RunConfig) -> "EncoderTask":
        return cast("EncoderTask", self._task.for_call(config))

    def _split(self, examples: Sequence[Example], config: RunConfig) -> Split:
        max_length = self._max_length(config, self._task.usual_length)
        if config.data.windows is None:
            config = apply(config, {"data.windows": self._folder.details.get("windows")})
        split = self._asked(config).split(examples, self._folder, max_length, config)
        cut = f"{self._task.what_is_cut}(s) were cut to fit {max_length} tokens."
        console.warn_of(split.truncated.sum(), cut)
        return split
