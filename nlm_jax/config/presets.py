"""Named shapes that start from random weights."""

from dataclasses import replace

from nlm_jax.config.architecture import (
    BiLMConfig,
    Family,
    NetworkConfig,
    RotaryScaling,
    Seq2SeqConfig,
    TransformerConfig,
    Word2VecConfig,
)


def _sized(config: TransformerConfig, layers: int, width: int, heads: int) -> TransformerConfig:
    return replace(config, layers=layers, width=width, heads=heads, feed_forward_width=4 * width)


# None drops attention weights, which fused attention kernels cannot do.
_BERT = TransformerConfig(attention_dropout=0.0)
_PLAIN = replace(_BERT, token_types=0, embedding_norm=False, norm_epsilon=1e-5)
_ORIGINAL = replace(
    _PLAIN,
    vocab_size=37_000,
    activation="relu",
    positions="sinusoidal",
    max_positions=256,
    scale_embeddings=True,
)
_SMALL_ORIGINAL = replace(_ORIGINAL, vocab_size=4000)
_GPT2 = replace(
    _PLAIN, vocab_size=50_257, activation="gelu_tanh", norm_first=True, max_positions=1024
)
_LLAMA = replace(
    _PLAIN,
    biases=False,
    activation="silu",
    gated=True,
    norm="rms",
    norm_first=True,
    positions="rotary",
    dropout=0.0,
)
_TINY_LLAMA = replace(
    _sized(_LLAMA, 4, 128, 4), feed_forward_width=336, vocab_size=2000, max_positions=128
)
_LLAMA_3_8B = replace(
    _sized(_LLAMA, 32, 4096, 32),
    feed_forward_width=14_336,
    vocab_size=128_256,
    key_value_heads=8,
    max_positions=131_072,
    rotary_base=500_000.0,
    rotary_scaling=RotaryScaling(factor=8.0, first_positions=8192, few_turns=1.0, many_turns=4.0),
    tied_output=False,
)
_MODERNBERT = replace(  # Warner et al. 2024
    _sized(_PLAIN, 22, 768, 12),
    vocab_size=50_368,
    feed_forward_width=1152,
    gated=True,
    biases=False,
    word_head_bias=False,
    embedding_norm=True,
    norm_first=True,
    norm_bias=False,
    first_attention_norm=False,
    positions="rotary",
    max_positions=8192,
    rotary_base=160_000.0,
    local_rotary_base=10_000.0,
    window=65,
    layer_types=("global", "local", "local"),
    dropout=0.0,
)
_T5 = replace(  # This is version 1.1 of Raffel et al. 2020, in its small size.
    _sized(_PLAIN, 8, 512, 8),
    heads=6,
    vocab_size=32_000,
    head_width=64,
    feed_forward_width=1024,
    activation="gelu_tanh",
    gated=True,
    biases=False,
    scale_scores=False,
    norm="rms",
    norm_first=True,
    norm_epsilon=1e-6,
    positions="relative",
    tied_output=False,
    dropout=0.0,
)

ENCODERS = {  # BERT's sizes are those of Turc et al. 2019 and Devlin et al. 2019.
    "bert-tiny": _sized(_BERT, 2, 128, 2),
    "bert-mini": _sized(_BERT, 4, 256, 4),
    "bert-small": _sized(_BERT, 4, 512, 8),
    "bert-base": _sized(_BERT, 12, 768, 12),
    "bert-large": _sized(_BERT, 24, 1024, 16),
    "modernbert-tiny": replace(_sized(_MODERNBERT, 3, 128, 2), feed_forward_width=192),
    "modernbert-149m": _MODERNBERT,
}
DECODERS = {  # a bare "gpt2" is the published model's name on the hub
    "nanogpt": replace(_sized(_GPT2, 4, 128, 4), vocab_size=2000, max_positions=64, dropout=0.0),
    "gpt2-124m": _sized(_GPT2, 12, 768, 12),
    "gpt2-355m": _sized(_GPT2, 24, 1024, 16),
    "gpt2-774m": _sized(_GPT2, 36, 1280, 20),
    "gpt2-1.5b": _sized(_GPT2, 48, 1600, 25),
    "llama-tiny": _TINY_LLAMA,
    "modern-tiny": replace(_TINY_LLAMA, qk_norm=True, zero_projections=True, tied_output=False),
    "llama-135m": replace(  # SmolLM2's shape
        _sized(_LLAMA, 30, 576, 9),
        feed_forward_width=1536,
        key_value_heads=3,
        vocab_size=49_152,
        max_positions=8192,
        rotary_base=100_000.0,
    ),
    "llama-3.1-8b": _LLAMA_3_8B,
    "llama-3.3-70b": replace(_sized(_LLAMA_3_8B, 80, 8192, 64), feed_forward_width=28_672),
}
ENCODER_DECODERS = {  # The first four are after Vaswani et al. 2017.
    "transformer-tiny": _sized(_SMALL_ORIGINAL, 2, 128, 4),
    "transformer-small": _sized(_SMALL_ORIGINAL, 3, 256, 4),
    "transformer-base": _sized(_ORIGINAL, 6, 512, 8),
    "transformer-big": replace(_sized(_ORIGINAL, 6, 1024, 16), dropout=0.3),
    "t5-tiny": replace(
        _sized(_T5, 2, 128, 4),
        head_width=32,
        feed_forward_width=256,
        vocab_size=4000,
        max_positions=128,
    ),
    "t5-77m": _T5,  # a bare "t5-small" is the published model's name on the hub
}
_LUONG = Seq2SeqConfig(cell="lstm", bidirectional=False, attention="luong", score="general")
RECURRENT = {
    "rnn": replace(_LUONG, attention="none"),
    "rnn-bahdanau": Seq2SeqConfig(),
    "rnn-luong": _LUONG,
}
BEFORE_BERT = {
    "skip-gram": Word2VecConfig(),
    "cbow": Word2VecConfig(objective="cbow"),
    "elmo-tiny": BiLMConfig(width=256),
    "elmo-small": BiLMConfig(vocab_size=8000),
}
_CAUSAL = {name: replace(config, causal=True) for name, config in DECODERS.items()}
PRESETS = ENCODERS | _CAUSAL | ENCODER_DECODERS
"""The config of each Transformer preset, by its name."""
BY_FAMILY: dict[Family, dict[str, NetworkConfig]] = {
    "encoder": {**ENCODERS, **BEFORE_BERT},
    "decoder": {**_CAUSAL},
    "encoder-decoder": {**ENCODER_DECODERS, **RECURRENT},
}
ALL_PRESETS = {name: config for presets in BY_FAMILY.values() for name, config in presets.items()}
