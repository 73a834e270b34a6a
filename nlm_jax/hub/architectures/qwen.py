"""Qwen2 is Llama with biases. Qwen3 has QK-norm instead, and comes with experts too."""

import dataclasses
from typing import Any

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.hub.architectures.attention_fields import (
    GLOBAL,
    LOCAL,
    layer_kinds,
    read_rotary,
    read_windows,
    write_rotary,
)
from nlm_jax.hub.architectures.decoders import LLAMA, SCORE, SUPPORTED
from nlm_jax.hub.architectures.table import Classifier, Values, blocks

LAYER = "{base}layers.{layer}"
QK_NORMS = {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"}


def _window(values: Values) -> int | None:
    return values.get("sliding_window", 4096) if values.get("use_sliding_window") else None


def _read(values: Values) -> dict[str, Any]:
    window = _window(values)
    first = values.get("max_window_layers", 28)
    layers = range(values.get("num_hidden_layers", 32))
    kinds = values.get("layer_types") or [
        LOCAL if window and n >= first else GLOBAL for n in layers
    ]
    return read_rotary(values) | read_windows(kinds, window)


def _write(config: TransformerConfig) -> dict[str, Any]:
    window: dict[str, Any] = {
        "use_sliding_window": True,
        "sliding_window": config.window,
        "max_window_layers": 0,
    }
    if config.layer_types:
        window["layer_types"] = layer_kinds(config)
    return write_rotary(config) | (window if config.window else {})


QWEN2 = dataclasses.replace(
    LLAMA,
    paper="Yang et al. 2024",
    class_name="Qwen2ForCausalLM",
    classifier=Classifier("Qwen2", SCORE),
    keys={field: key for field, key in LLAMA.keys.items() if field != "biases"},
    defaults={**LLAMA.defaults, "vocab_size": 151_936, "feed_forward_width": 22_016}
    | {"key_value_heads": 32, "max_positions": 32_768}
    | {"biases": True, "attention_output_bias": False},
    supported=SUPPORTED | {"use_mrope": False},
    also_read=(*LLAMA.also_read, "use_sliding_window", "sliding_window", "max_window_layers"),
    read=_read,
    write=_write,
)

QWEN3 = dataclasses.replace(
    QWEN2,
    paper="Yang et al. 2025",
    class_name="Qwen3ForCausalLM",
    classifier=Classifier("Qwen3", SCORE),
    keys=LLAMA.keys,
    defaults={**QWEN2.defaults, "head_width": 128, "qk_norm": True}
    | {"biases": False, "attention_output_bias": True},
    modules={**LLAMA.modules, **blocks("stack", LAYER, QK_NORMS)},
)

_EXPERTS = {
    f"feed_forward.{name}": f"mlp.experts.{{expert}}.{name}_proj" for name in ("gate", "up", "down")
}
QWEN3_MOE = dataclasses.replace(
    QWEN3,
    class_name="Qwen3MoeForCausalLM",
    classifier=Classifier("Qwen3Moe", SCORE),
    keys={
        **LLAMA.keys,
        "feed_forward_width": "moe_intermediate_size",
        "experts": "num_experts",
        "experts_per_token": "num_experts_per_tok",
        "normalize_routing": "norm_topk_prob",
        "balancing_weight": "router_aux_loss_coef",
    },
    defaults={**QWEN3.defaults, "layers": 24, "width": 2048, "key_value_heads": 4}
    | {"head_width": None, "feed_forward_width": 768, "experts": 128, "experts_per_token": 8}
    | {"normalize_routing": False},
    aliases={"num_local_experts": "num_experts"},
    # The layers are one stack, so each must have experts.
    supported=SUPPORTED | {"decoder_sparse_step": 1, "mlp_only_layers": [], "layer_types": None},
    also_read=(*QWEN3.also_read, "intermediate_size"),
    read=lambda values: read_rotary(values) | {"window": _window(values)},
    modules={
        **QWEN3.modules,
        **blocks("stack", LAYER, _EXPERTS | {"feed_forward.router": "mlp.gate"}),
    },
)
