"""Models composed from `nlm_jax.layers`. They know no task, file or mesh."""

from nlm_jax.config.architecture import HeadConfig, NetworkConfig, RotaryScaling, TransformerConfig
from nlm_jax.config.networks import BiLMConfig, Seq2SeqConfig, Word2VecConfig
from nlm_jax.config.presets import PRESETS
from nlm_jax.models.bilm import Elmo
from nlm_jax.models.classifier import SequenceClassifier
from nlm_jax.models.decoder import Decoder
from nlm_jax.models.encoder import Encoder
from nlm_jax.models.encoder_decoder import EncoderDecoder
from nlm_jax.models.masked import MaskedLanguageModel
from nlm_jax.models.pooling import pool
from nlm_jax.models.protocols import Backbone, Generator, next_token_loss
from nlm_jax.models.seq2seq import RecurrentSource, RecurrentState, Seq2Seq
from nlm_jax.models.tagger import TokenClassifier
from nlm_jax.models.word2vec import WordVectors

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
