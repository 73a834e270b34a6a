"""Language modelling: a decoder learns to continue text."""

from typing import ClassVar

from jax.sharding import Mesh

from nlm_jax.config.run import RunConfig
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.tasks.base.plain_text import PlainTextTask
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.generative.task import GenerativeTask
from nlm_jax.tasks.lm.job import LanguageModelJob
from nlm_jax.tasks.lm.predictor import LanguageModelPredictor


class LanguageModelling(GenerativeTask, PlainTextTask):
    name: ClassVar = "lm"
    purpose: ClassVar = "continue text"
    family: ClassVar = "decoder"
    default_model: ClassVar = "llama-tiny"
    reads_conversations: ClassVar = True

    def job(self, config: RunConfig, begun: Begun) -> LanguageModelJob:
        return LanguageModelJob(self, config, begun)

    def predictor(self, folder: ModelFolder, precision: str, mesh: Mesh) -> LanguageModelPredictor:
        return LanguageModelPredictor(folder, precision, mesh)


TASK = LanguageModelling()
