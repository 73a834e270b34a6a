"""Models composed from `nlm_jax.layers`. They know no task, file or mesh."""

from nlm_jax.config.architecture import HeadConfig, TransformerConfig
from nlm_jax.models.classifier import SequenceClassifier
from nlm_jax.models.encoder import Encoder

__all__ = ["Encoder", "HeadConfig", "SequenceClassifier", "TransformerConfig"]
