"""Gemma 3: Qwen3's block with a norm after each sublayer too, and five local layers in six."""

import dataclasses
from typing import Any

from nlm_jax.hub.architectures.attention_fields import (
    GLOBAL,
    LOCAL,
    read_local_and_global,
    write_local_and_global,
)
from nlm_jax.hub.architectures.decoders import LLAMA, SCORE, SUPPORTED
from nlm_jax.hub.architectures.qwen import LAYER, QWEN3
from nlm_jax.hub.architectures.table import Classifier, Values, blocks


def _read(values: Values) -> dict[str, Any]:
    every, layers = values.get("sliding_window_pattern", 6), values.get("num_hidden_layers", 26)
    usual = [LOCAL if number % every else GLOBAL for number in range(1, layers + 1)]
    bases = values.get("rope_local_base_freq", 10_000), values.get("rope_theta", 1_000_000)
    kinds, window = values.get("layer_types") or usual, values.get("sliding_window", 4096)
    return read_local_and_global(values, kinds, window, bases)


GEMMA3 = dataclasses.replace(
    QWEN3,
    paper="Gemma Team 2025",
    class_name="Gemma3ForCausalLM",
    classifier=Classifier("Gemma3Text", SCORE),
    keys={**LLAMA.keys, "activation": "hidden_activation", "score_width": "query_pre_attn_scalar"},
    defaults={**QWEN3.defaults, "vocab_size": 262_208, "layers": 26, "width": 2304}
    | {"heads": 8, "key_value_heads": 4, "head_width": 256, "score_width": 256}
    | {"feed_forward_width": 9216, "activation": "gelu_tanh", "max_positions": 131_072}
    | {"output_norms": True, "scale_embeddings": True, "tied_output": True},
    supported=SUPPORTED
    | {"use_bidirectional_attention": False}
    | dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping")),
    also_read=(
        *LLAMA.also_read,
        "sliding_window",
        "sliding_window_pattern",
        "rope_local_base_freq",
        "cache_implementation",
    ),
    read=_read,
    write=lambda config: write_local_and_global(config) | {"sliding_window": config.window or 4096},
    norm_offset=1.0,
    modules={
        **QWEN3.modules,
        **blocks(
            "stack",
            LAYER,
            {
                "attention_output_norm": "post_attention_layernorm",
                "feed_forward_norm": "pre_feedforward_layernorm",
                "feed_forward_output_norm": "post_feedforward_layernorm",
            },
        ),
    },
)
