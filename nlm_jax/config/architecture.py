"""The shape of a model. Every architecture is a setting of these fields."""

from dataclasses import dataclass
from typing import Literal

from nlm_jax.errors import NlmError

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """A stack of Transformer blocks and the embeddings under it. The defaults are BERT-base's."""

    vocab_size: int = 30_522
    layers: int = 12
    width: int = 768
    heads: int = 12
    feed_forward_width: int = 3072
    activation: Activation = "gelu"

    norm: Literal["layer", "rms"] = "layer"
    norm_first: bool = False  # before each sublayer, rather than after its residual sum
    norm_epsilon: float = 1e-12
    embedding_norm: bool = True

    positions: Literal["learned", "sinusoidal"] = "learned"
    max_positions: int = 512
    position_offset: int = 0  # rows of the learned table before position 0; RoBERTa has two
    token_types: int = 2  # 0 for a model that is not told which text of a pair a token is in

    dropout: float = 0.1
    attention_dropout: float = 0.1
    precision: Precision = "float32"  # of the operands of matrix products; the rest is float32

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads:
            raise NlmError(f"A width of {self.width} does not divide into {self.heads} heads.")


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The two-layer head on a sequence's first token. The defaults are BERT's."""

    outputs: int
    activation: Activation = "tanh"
    dropout: float = 0.1
    input_dropout: float = 0.0
