"""From text to token ids and back."""

from nlm_jax.tokenizers.bpe import learn_merges
from nlm_jax.tokenizers.tokenizer import Tokenizer
from nlm_jax.tokenizers.training import train_tokenizer

__all__ = ["Tokenizer", "learn_merges", "train_tokenizer"]
