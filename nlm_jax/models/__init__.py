"""Models composed from `nlm_jax.layers`. They know no task, file or mesh."""

from nlm_jax.config.architecture import (
    BiLMConfig,
    HeadConfig,
    NetworkConfig,
    RotaryScaling,
    Seq2SeqConfig,
    TransformerConfig,
    Word2VecConfig,
)
from nlm_jax.config.presets import PRESETS
from nlm_jax.models.classifier import MaskedLanguageModel, SequenceClassifier, TokenClassifier
from nlm_jax.models.protocols import Backbone, Generator, next_token_loss, pool
from nlm_jax.models.seq2seq import RecurrentSource, RecurrentState, Seq2Seq
from nlm_jax.models.transformer import Decoder, Encoder, EncoderDecoder
from nlm_jax.models.word_vectors import Elmo, WordVectors

__all__ = [
    "PRESETS",
    "Backbone",
    "BiLMConfig",
    "Decoder",
    "Elmo",
    "Encoder",
    "EncoderDecoder",
    "Generator",
    "HeadConfig",
    "MaskedLanguageModel",
    "NetworkConfig",
    "RecurrentSource",
    "RecurrentState",
    "RotaryScaling",
    "Seq2Seq",
    "Seq2SeqConfig",
    "SequenceClassifier",
    "TokenClassifier",
    "TransformerConfig",
    "Word2VecConfig",
    "WordVectors",
    "next_token_loss",
    "pool",
]
