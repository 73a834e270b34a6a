"""The shapes of the models that came before the Transformer."""

from dataclasses import dataclass
from typing import Literal

from nlm_jax.config.architecture import Cell, NetworkConfig
from nlm_jax.errors import NlmError

AttentionStyle = Literal["none", "bahdanau", "luong"]
Score = Literal["cosine", "additive", "location", "general", "dot", "scaled_dot"]


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(NetworkConfig):
    """The architecture of a `Seq2Seq`. The defaults are a small version of Bahdanau's model."""

    vocab_size: int = 4000
    layers: int = 1
    width: int = 256
    max_positions: int = 128
    dropout: float = 0.2

    cell: Cell = "gru"
    bidirectional: bool = True  # the encoder, with half the width in each direction
    attention: AttentionStyle = "bahdanau"
    score: Score = "additive"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bidirectional and self.width % 2:
            raise NlmError(f"A width of {self.width} does not divide between two directions.")

    @property
    def has_last_position(self) -> bool:
        """Say whether the model has parameters for each position, and so a longest text."""
        return self.attention != "none" and self.score == "location"


@dataclass(frozen=True, kw_only=True)
class BiLMConfig(NetworkConfig):
    """The architecture of `Elmo`. Each of its two language models has half of `width`."""

    vocab_size: int = 4000
    layers: int = 2
    width: int = 512
    max_positions: int = 128

    cell: Cell = "lstm"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 2:
            raise NlmError(f"A width of {self.width} does not divide between two directions.")


@dataclass(frozen=True, kw_only=True)
class Word2VecConfig(NetworkConfig):
    """The size and objective of `WordVectors`. The defaults are those of Mikolov's word2vec."""

    vocab_size: int = 1_000_000
    layers: int = 0
    width: int = 100
    max_positions: int = 1024
    dropout: float = 0.0

    objective: Literal["skip-gram", "cbow"] = "skip-gram"
    window: int = 5  # the farthest that a word is from one in its context
