"""The work that every side does. The weights and tokens are random, so nothing is downloaded."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

# The tokens in MNLI's pairs (Williams et al. 2018) by BERT's tokenizer, at each quantile.
MNLI_LENGTHS = {0: 5, 0.05: 16, 0.1: 19, 0.2: 24, 0.3: 29, 0.4: 33, 0.5: 37, 0.6: 42, 0.7: 47}
MNLI_LENGTHS |= {0.8: 54, 0.9: 64, 0.95: 73, 0.99: 101, 0.999: 160, 1: 254}
WARM_UP_PASSES, TIMED_PASSES = 1, 2  # over all of a case's examples, on every side
LEARNING_RATE = 1e-5
LORA_RANK = 8  # on the queries and values

# Each is a config.json. No side drops attention weights, so all of them may fuse attention.
BERT = {"model_type": "bert", "vocab_size": 30_522, "hidden_size": 768, "num_hidden_layers": 12}
BERT |= {"num_attention_heads": 12, "intermediate_size": 3072, "max_position_embeddings": 512}
BERT |= {"attention_probs_dropout_prob": 0.0}
MODERN_BERT = {"model_type": "modernbert", "vocab_size": 50_368, "hidden_size": 768}
MODERN_BERT |= {"num_hidden_layers": 22, "num_attention_heads": 12, "intermediate_size": 1152}
MODERN_BERT |= {"local_attention": 128, "max_position_embeddings": 8192, "pad_token_id": 0}
GPT2 = {"model_type": "gpt2", "vocab_size": 50_257, "n_embd": 768, "n_layer": 12, "n_head": 12}
GPT2 |= {"n_positions": 1024, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
LLAMA_1B = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048}
LLAMA_1B |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"intermediate_size": 8192, "tie_word_embeddings": True}
MODELS: dict[str, dict[str, Any]] = {
    "bert-base": BERT,
    "modernbert-base": MODERN_BERT,
    "gpt2-124m": GPT2,
    "llama-1b": LLAMA_1B,
}
SMALL_SIZES = {"vocab_size": 100, "hidden_size": 32, "n_embd": 32, "intermediate_size": 48}
SMALL_SIZES |= {"num_hidden_layers": 2, "n_layer": 2, "num_attention_heads": 2, "n_head": 2}
SMALL_SIZES |= {"num_key_value_heads": 1, "local_attention": 8}


@dataclass(frozen=True)
class Case:
    job: Literal["classify", "lm", "lora", "predict", "decode"]
    model: str
    examples: int
    batch_size: int  # In prediction it is only for the peer's defaults, since the others choose.
    length: int | None = None  # of every example; otherwise they are spread as MNLI's are
    stretch: float = 1  # of that spread
    new_tokens: int = 0
    trainer_parts: int = 1  # of a batch, where the uncompiled Trainer would run out of memory
    is_small: bool = False

    @property
    def trains(self) -> bool:
        return self.job in ("classify", "lm", "lora")

    @property
    def config(self) -> dict[str, Any]:
        # With no end token, every side generates the same number of tokens.
        values = MODELS[self.model] | {"bos_token_id": None, "eos_token_id": None}
        return values | {
            key: v for key, v in SMALL_SIZES.items() if self.is_small and key in values
        }

    def token_ids(self) -> list[np.ndarray]:
        draws = np.random.default_rng(0)
        spread = np.interp(draws.random(self.examples), [*MNLI_LENGTHS], [*MNLI_LENGTHS.values()])
        lengths = np.full(self.examples, self.length or np.ceil(self.stretch * spread), int)
        ids = draws.integers(1, self.config["vocab_size"] - 1, lengths.sum())
        return np.split(ids, lengths.cumsum()[:-1])

    def texts(self) -> list[str]:
        return [" ".join(map(str, ids.tolist())) for ids in self.token_ids()]

    def labels(self) -> list[int]:
        return [number % 2 for number in range(self.examples)]

    @property
    def tokens(self) -> int:
        """Count the real tokens that one pass reads or, in decoding, generates."""
        return self.examples * self.new_tokens or sum(map(len, self.token_ids()))

    def small(self) -> "Case":
        sizes = {"length": self.length and 16, "stretch": 0.25, "new_tokens": self.new_tokens and 4}
        return replace(self, examples=8, batch_size=4, is_small=True, **sizes)


CASES = {
    "bert": Case("classify", "bert-base", examples=6400, batch_size=128),
    "gpt2": Case("lm", "gpt2-124m", examples=384, batch_size=64, length=1024, trainer_parts=2),
    "lora": Case("lora", "llama-1b", examples=64, batch_size=8, length=1024),
    "predict": Case("predict", "bert-base", examples=25_000, batch_size=128),
    "predict-long": Case("predict", "modernbert-base", examples=1000, batch_size=16, stretch=16),
    "decode": Case("decode", "llama-1b", examples=32, batch_size=32, stretch=4, new_tokens=64),
}
