"""An encoder at work under a fine-tuned head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from jax.sharding import Mesh

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply
from nlm_jax.data.batching.covering import every_shape
from nlm_jax.data.layouts.examples import OF_LABELS, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError, suggestion
from nlm_jax.evaluation import abstaining
from nlm_jax.hub import ModelSpec
from nlm_jax.inference import explanation
from nlm_jax.tasks.base.predictor import Examples, Prediction, Predictor
from nlm_jax.tasks.fine_tuning.split import Split

if TYPE_CHECKING:
    from nlm_jax.tasks.fine_tuning.task import EncoderTask


class FineTunedPredictor(Predictor):
    def __init__(self, task: "EncoderTask", folder: ModelSpec, precision: str, mesh: Mesh) -> None:
        self._task = task
        super().__init__(folder, precision, mesh)

    def _load(self, config: NetworkConfig) -> Any:
        stated, task = self._folder.config, self._task
        head, new = stated.head(task.name, task.outputs), self._folder.new_layers
        return hub.build_classifier(self._folder, config, self._mesh, task.name, head, new)

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        if not examples:
            return []
        self._asked(config).check_texts(self._folder, min(map(len, examples)))
        split = self._split([Example(texts, None, "", 0) for texts in examples], config)
        outputs = split.outputs(self.module, self._mesh)
        predictions = split.predictions(outputs)
        if config.decode.explain:
            for texts, prediction, row in zip(examples, predictions, outputs, strict=True):
                prediction |= self._attribution(texts, int(row.argmax()), config)
        least = config.decode.min_confidence
        return [_abstaining(one, least) for one in predictions] if least else predictions

    def explain(self, texts: Texts, label: str | None, config: RunConfig) -> Prediction:
        """Of any class, and otherwise of the likeliest."""
        self._task.for_call(apply(config, {"decode.explain": True}))
        (prediction,) = self.predict([texts], apply(config, {"decode.explain": False}))
        scores = prediction.get("scores", {})
        if label is not None and str(label) not in scores:
            raise NlmError(f"{label} is not a class of the model. {suggestion(str(label), scores)}")
        label = max(scores, key=scores.get, default=None) if label is None else str(label)
        output = [*scores].index(label) if scores else 0
        return prediction | {"label": label} | self._attribution(texts, output, config)

    def _attribution(self, texts: Texts, output: int, config: RunConfig) -> dict[str, Any]:
        if config.decode.labels or not explanation.can_explain(self.module):
            raise NlmError(
                f"{self._folder.name} cannot be explained in this use.\n"
                "That needs one stack of Transformer blocks, under a head for its own labels."
            )
        length, windows = self._max_length(config), self._in_windows(config)
        found = explanation.Explainer(
            self._folder, self.module, self._mesh, length, windows
        ).explain(texts, output)
        is_rough = found.error > 2 * explanation.TOLERANCE
        console.warn_of(is_rough, "explanation(s) do not add up to the logit's change within 2%.")
        return explanation.as_fields(found)

    def _in_windows(self, config: RunConfig) -> bool:
        stated = config.data.windows
        return bool(self._folder.details.get("windows") if stated is None else stated)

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
        found = split.metrics(outputs := split.outputs(self.module, self._mesh))
        if (least := config.decode.min_confidence) and (decisions := split.decisions(outputs)):
            found |= abstaining.at_threshold(decisions.by_row(len(examples)), least)
            if not found["coverage"]:
                console.warn(f"No row has a confidence of {least}, so none is answered.")
        return found | {"rows": len(examples)}

    def _asked(self, config: RunConfig) -> "EncoderTask":
        return cast("EncoderTask", self._task.for_call(config))

    def _split(self, examples: Sequence[Example], config: RunConfig) -> Split:
        if config.data.truncation_side not in (None, self._folder.tokenizer.truncation_side):
            raise NlmError("data.truncation_side is chosen in training.\nLeave it out here.")
        max_length = self._max_length(config, self._task.usual_length)
        config = apply(config, {"data.windows": self._in_windows(config)})
        split = self._asked(config).split(examples, self._folder, max_length, config)
        cut = f"{self._task.what_is_cut}(s) were cut to fit {max_length} tokens."
        console.warn_of(split.truncated.sum(), cut)
        return split


def _abstaining(prediction: Prediction, least: float) -> Prediction:
    """With several labels, a text is as sure as its least sure class."""
    scores, is_several = prediction["scores"].values(), "labels" in prediction
    confidence = min(max(p, 1 - p) for p in scores) if is_several else max(scores)
    answers = prediction.keys() & {"label", "labels", "choice"} if confidence < least else ()
    return prediction | dict.fromkeys(answers)
