"""An encoder at work: a class or a score for each text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.examples import LABEL_KINDS, read_dataset
from nlm_jax.errors import NlmError
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.sharding import replicate
from nlm_jax.tasks import TASKS, SequenceTask
from nlm_jax.tasks.inference import outputs_for


class SequencePredictor:
    def __init__(self, folder: ModelFolder, precision: str, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        task, labels = folder.config.task, folder.config.labels
        self._task = TASKS[task](labels) if task else None
        config, head = (
            folder.transformer_config(precision=precision),
            folder.config.head(len(labels)),
        )
        self.module: Any = replicate(
            folder.classifier(config, head) if task else folder.encoder(config), mesh
        )

    def predict(
        self, examples: Sequence[tuple[str, ...]], config: RunConfig
    ) -> list[dict[str, Any]]:
        task, trained_on = self._head_task(), len(self._folder.columns.text)
        if not examples:
            return []
        if trained_on not in (0, len(examples[0])):
            trained, remedy = (
                ("pairs", "Give") if trained_on == 2 else ("single texts", "Leave out")
            )
            raise NlmError(f"{self._folder.name} was trained on {trained}.\n{remedy} --pair.")
        return [task.prediction(output) for output in self._outputs(examples, config)]

    def stream(self, text: str, config: RunConfig) -> Iterator[str]:
        raise NlmError(f"{self._folder.name} does not write text.\nCall the model instead.")

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        task = self._head_task()
        dataset = read_dataset(source, config.data, LABEL_KINDS[task.name], self._folder.columns)
        console.say(dataset.describe())
        targets = task.targets(task.adopt_labels(dataset, order_is_given=not self._folder.details))
        outputs = self._outputs([example.texts for example in dataset.examples], config)
        return task.metrics(outputs, targets) | {"rows": len(targets)}

    def _head_task(self) -> SequenceTask:
        if self._task is None:
            raise NlmError(
                f"{self._folder.name} has no head that picks one class or gives one score.\n"
                f"Train one: nlm train classify --model {self._folder.name} --data FILE"
            )
        return self._task

    def _outputs(
        self, examples: Sequence[tuple[str, ...]], config: RunConfig
    ) -> Float[np.ndarray, "examples outputs"]:
        usual = self._folder.details.get(
            "max_length", self._folder.config.transformer.max_positions
        )
        max_length = config.data.max_length or usual
        encoded = self._folder.encode(examples, max_length)
        if cut := encoded.truncated.sum():
            console.warn(f"{cut:,} of {len(encoded):,} texts were cut to {max_length} tokens.")
        return outputs_for(self.module, encoded, self._mesh)
