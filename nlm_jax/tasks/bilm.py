"""ELMo's forward and backward language models."""

from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.networks import BiLMConfig
from nlm_jax.config.run import RunConfig, Source, TrainConfig
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.data.layouts.corpus import read_corpus
from nlm_jax.data.layouts.lines import tokenised_lines
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.models.bilm import BiLM
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.job import Defaults
from nlm_jax.tasks.base.plain_text import Corpora, Part, PlainTextTask
from nlm_jax.tasks.base.predictor import Predictor
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import Sketch
from nlm_jax.tasks.generative.job import NEXT_TOKEN_SETTINGS, next_token_sketch
from nlm_jax.tasks.generative.next_token import mean_loss
from nlm_jax.tasks.lm.job import LanguageModelJob
from nlm_jax.tasks.lm.windows import Windows, cut, metrics


class BidirectionalLM(PlainTextTask):
    name: ClassVar = "bilm"
    network: ClassVar = BiLMConfig
    default_model: ClassVar = "elmo-tiny"
    settings: ClassVar = (*NEXT_TOKEN_SETTINGS, "data.weights")

    def job(self, config: RunConfig, begun: Begun) -> "BiLMJob":
        return BiLMJob(self, config, begun)

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> "BiLMPredictor":
        return BiLMPredictor(folder, precision, mesh)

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


class BiLMJob(LanguageModelJob):
    def open(self, config: RunConfig, corpora: Corpora, begun: Begun) -> ModelSpec:
        return open_start(self.task, config, corpora.texts(), "both", begun)

    def tokenised(self, part: Part) -> list[TokenFile]:
        return [tokenised_lines(*part, self.start.tokenizer, framed=True)]

    def advice(self, config: RunConfig) -> Defaults:
        usual = super().advice(config)
        lr = (0.5 if self.start.is_trained else 2.0) / max(self.start.config.network.width, 256)
        return usual._replace(settings=usual.settings | {"optim.lr": lr})

    def save(self, path: Path, model: Any) -> None:
        details = {"task": "bilm", "text": self.columns.text, "max_length": self.max_length}
        self.export(path, model, details)

    def samples(self, saved: Any) -> dict[str, Any]:
        return {}


class BiLMPredictor(Predictor):
    def _load(self, config: NetworkConfig) -> Any:
        return hub.build(self._folder, config, self._mesh, BiLM)

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder = self._folder
        corpus = read_corpus(source, config.data, folder.columns)
        console.say(corpus.describe())
        tokens = tokenised_lines(corpus, corpus.whole, folder.tokenizer, framed=True)
        windows = Windows([cut(tokens, self._max_length(config))])
        loss = mean_loss(self.module, windows, self._mesh)
        return metrics(loss) | {"tokens": int(windows.sizes.sum())}

    def _refuse(self) -> NoReturn:
        name = self._folder.name
        raise NlmError(
            f"{name} gives vectors, and has no head to predict with.\n"
            f"Use nlm embed, or train a head: nlm train classify --model {name} --data FILE"
        )


TASK = BidirectionalLM()
