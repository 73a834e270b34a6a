"""Masked language modelling: BERT's pre-training, and filling masks."""

import math
from typing import ClassVar

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from nlm_jax import hub
from nlm_jax.config.architecture import NetworkConfig, TransformerConfig
from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.plain_text import PlainTextTask
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.base.task import COMMON_SETTINGS, Sketch
from nlm_jax.tasks.mlm.job import PreTrainingJob
from nlm_jax.tasks.mlm.predictor import MaskPredictor


class MaskedLanguageModelling(PlainTextTask):
    name: ClassVar = "mlm"
    purpose: ClassVar = "fill masks"
    network: ClassVar = TransformerConfig
    default_model: ClassVar = "bert-tiny"
    settings: ClassVar = (
        "data.weights",
        *COMMON_SETTINGS,
        *("train.mask_share", "train.whole_words", "train.next_sentence"),
    )
    needs_mask_token: ClassVar = True

    def job(self, config: RunConfig, begun: Begun) -> PreTrainingJob:
        return PreTrainingJob(self, config, begun)

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> MaskPredictor:
        return MaskPredictor(folder, precision, mesh)

    def logit_share(self, train: TrainConfig) -> float:
        return train.mask_share

    def sketch(
        self,
        start: ModelSpec,
        network: NetworkConfig,
        mesh: AnyMesh,
        ids: Int[np.ndarray, "rows length"],
        train: TrainConfig,
    ) -> Sketch:
        model = hub.build_masked_model(start, network, mesh, start.config.can_tell_next_sentences)
        masked = ids[:, : math.ceil(train.mask_share * ids.shape[1])]
        inputs = {"ids": ids, "segments": ids, "masked": masked}
        return Sketch(model, {"inputs": inputs})

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        lines = (
            "  " + "  ".join(f"{fill['token']} {fill['score']:.1%}" for fill in fills)
            for fills in prediction["fills"]
        )
        return "\n".join([excerpts(texts), *lines])


TASK = MaskedLanguageModelling()
