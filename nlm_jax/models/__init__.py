"""Models composed from `nlm_jax.layers`. They know no task, file or mesh."""

from nlm_jax.config.architecture import HeadConfig, TransformerConfig
from nlm_jax.config.presets import PRESETS
from nlm_jax.models.classifier import SequenceClassifier
from nlm_jax.models.decoder import Decoder
from nlm_jax.models.encoder import Encoder
from nlm_jax.models.encoder_decoder import EncoderDecoder
from nlm_jax.models.masked import MaskedLanguageModel
from nlm_jax.models.tagger import TokenClassifier

__all__ = [
    "PRESETS",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "HeadConfig",
    "MaskedLanguageModel",
    "SequenceClassifier",
    "TokenClassifier",
    "TransformerConfig",
]
