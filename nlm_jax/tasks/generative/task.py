"""What the tasks that write text have in common: their inputs, and how their results print."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import DataConfig, TrainConfig
from nlm_jax.data.formats.table import Table
from nlm_jax.data.layouts.conversations import with_requests
from nlm_jax.data.layouts.inputs import InputLayout, Texts
from nlm_jax.errors import excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.base.task import Sketch, Task
from nlm_jax.tasks.generative.job import NEXT_TOKEN_SETTINGS, next_token_sketch


class PromptRows(InputLayout):
    """A prompt may be in several fields, as an instruction and its input are."""

    def tables(self, source: str, config: DataConfig, headings: set[str]) -> Iterable[Table]:
        return map(with_requests, super().tables(source, config, headings))


class GenerativeTask(Task):
    settings: ClassVar[tuple[str, ...]] = NEXT_TOKEN_SETTINGS
    inference_settings: ClassVar = ("decode.",)
    writes_text: ClassVar = True
    input_layout: ClassVar[InputLayout] = PromptRows()

    def logit_share(self, train: TrainConfig) -> float:
        return 1.0

    def sketch(
        self,
        start: ModelSpec,
        network: NetworkConfig,
        mesh: AnyMesh,
        ids: Int[np.ndarray, "rows length"],
        train: TrainConfig,
    ) -> Sketch:
        return next_token_sketch(start, network, mesh, ids)

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterator[str]:
        """Where a result has several lines, each gets its prompt as a heading."""
        headed = any("\n" in prediction["text"] for prediction in predictions)
        for texts, prediction in zip(examples, predictions, strict=True):
            yield f"==> {excerpts(texts)}\n" * headed + prediction["text"]
            if alignment := prediction.get("alignment"):
                yield _strongest_links(**alignment)


def _strongest_links(source: list[str], target: list[str], weights: list[list[float]]) -> str:
    rows = zip(target, weights, strict=True)
    return "\n".join(f"  {new:<16} {source[w.index(max(w))]} {max(w):.0%}" for new, w in rows)
