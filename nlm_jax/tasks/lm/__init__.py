"""Language modelling: a decoder learns to continue text."""

from typing import Any, ClassVar

from jax.sharding import Mesh

from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.corpus import read_any_corpus
from nlm_jax.data.layouts.token_ids import TokenArrays
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.base.plain_text import PlainTextTask
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.base.task import Summary
from nlm_jax.tasks.generative.job import NEXT_TOKEN_SETTINGS
from nlm_jax.tasks.generative.task import GenerativeTask
from nlm_jax.tasks.lm.job import LanguageModelJob
from nlm_jax.tasks.lm.predictor import LanguageModelPredictor

SHOWN_IDS = 20


class LanguageModelling(GenerativeTask, PlainTextTask):
    name: ClassVar = "lm"
    purpose: ClassVar = "continue text"
    family: ClassVar = "decoder"
    default_model: ClassVar = "llama-tiny"
    optimizer_from_scratch: ClassVar = "muon"
    settings: ClassVar = (*NEXT_TOKEN_SETTINGS, "data.weights", "train.loss_on")

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Any:
        return read_any_corpus(source, config, usual)

    def summary(self, reading: Any) -> Summary:
        if not isinstance(reading, TokenArrays):
            return super().summary(reading)
        spans = (
            (f, at, min(n, SHOWN_IDS))
            for f in reading.files
            for at, n in zip(f.starts, f.lengths, strict=True)
        )
        return Summary(
            {"text": str(f.ids[at : at + n].tolist()), "label": None} for f, at, n in spans
        )

    def job(self, config: RunConfig, begun: Begun) -> LanguageModelJob:
        return LanguageModelJob(self, config, begun)

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> LanguageModelPredictor:
        return LanguageModelPredictor(folder, precision, mesh)


TASK = LanguageModelling()
