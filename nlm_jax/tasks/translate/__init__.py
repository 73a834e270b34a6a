"""Translation: an encoder-decoder learns to turn one text into another."""

from contextlib import suppress
from typing import ClassVar

from jax.sharding import Mesh

from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.data.formats import names
from nlm_jax.data.formats.table import Table
from nlm_jax.data.layouts.columns import Columns, choose_columns
from nlm_jax.data.layouts.pairs import Pairs, read_pairs
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.base.task import Summary
from nlm_jax.tasks.generative.task import GenerativeTask, PromptRows
from nlm_jax.tasks.translate.job import TranslationJob
from nlm_jax.tasks.translate.predictor import TranslationPredictor


class SourceRows(PromptRows):
    headings: ClassVar = names.OF_TRANSLATIONS

    def text_columns(self, table: Table, config: DataConfig, usual: Columns) -> tuple[str, ...]:
        found = super().text_columns(table, config, usual)
        if not (found or config.text) and len(table.columns) == 2:
            with suppress(NlmError):  # Unless one is a row number, they are a source and a target.
                (index,), _ = choose_columns(table, config, "target", usual)
                return (str(index + 1),)
        return found


class Translation(GenerativeTask):
    name: ClassVar = "translate"
    family: ClassVar = "encoder-decoder"
    default_model: ClassVar = "transformer-tiny"
    settings: ClassVar = (
        *GenerativeTask.settings,
        *("data.label", "data.prefix", "eval.lowercase", "eval.tokenize"),
    )
    input_layout: ClassVar = SourceRows()

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Pairs:
        return read_pairs(source, config, usual)

    def summary(self, reading: Pairs) -> Summary:
        return Summary({"text": text, "label": target} for text, target in reading.read())

    def job(self, config: RunConfig, begun: Begun) -> TranslationJob:
        return TranslationJob(self, config, begun)

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> TranslationPredictor:
        return TranslationPredictor(folder, precision, mesh)


TASK = Translation()
