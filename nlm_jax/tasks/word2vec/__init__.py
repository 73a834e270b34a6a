"""word2vec: a vector for each word, from the words around it."""

from typing import ClassVar

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.plain_text import PlainTextTask
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.base.task import Sketch
from nlm_jax.tasks.word2vec.job import Word2VecJob
from nlm_jax.tasks.word2vec.predictor import NeighbourPredictor


class WordEmbedding(PlainTextTask):
    name: ClassVar = "word2vec"
    network: ClassVar = Word2VecConfig
    default_model: ClassVar = "skip-gram"
    settings: ClassVar = ("train.batch_tokens", "train.negatives", "train.subsample")

    def check_settings(self, config: RunConfig) -> None:
        if config.code.optimizer:
            raise NlmError(
                "word2vec updates only the rows that it reads.\nLeave out the optimizer."
            )
        if config.train.precision == "bfloat16":
            raise NlmError("word2vec trains in float32.\nLeave out train.precision.")

    def job(self, config: RunConfig, begun: Begun) -> Word2VecJob:
        return Word2VecJob(self, config, begun)

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> NeighbourPredictor:
        return NeighbourPredictor(folder, precision, mesh)

    def sketch(
        self,
        start: ModelSpec,
        network: NetworkConfig,
        mesh: AnyMesh,
        ids: Int[np.ndarray, "rows length"],
        train: TrainConfig,
    ) -> Sketch:
        raise NlmError("The size of word2vec's tables depends on the text.\nName it with --data.")

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        near = "  ".join(f"{n['word']} {n['score']:.2f}" for n in prediction["neighbours"])
        return f"{excerpts(texts)}: {near}"


TASK = WordEmbedding()
