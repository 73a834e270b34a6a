"""GPT-2, Llama, and Mistral, which is Llama with a window."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.architecture import RotaryScaling, TransformerConfig
from nlm_jax.config.presets import PRESETS
from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures.table import Architecture

SUPPORTED = {"is_causal": True, "is_encoder_decoder": False, "attention_chunk_size": None}
ROTARY_KEYS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")
SCALING_KEYS = {
    "factor": "factor",
    "first_positions": "original_max_position_embeddings",
    "few_turns": "low_freq_factor",
    "many_turns": "high_freq_factor",
}


def _blocks(layer: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"stack.blocks.{ours}": f"{layer}.{theirs}" for ours, theirs in modules.items()}


def _read_rotary(values: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 5 has one table for what were `rope_theta` and `rope_scaling`."""
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    share = rope.get("partial_rotary_factor", values.get("partial_rotary_factor", 1))
    if kind not in ("default", "llama3") or share != 1:
        stated = {key: values[key] for key in ROTARY_KEYS if values.get(key)}
        raise NlmError(f"rotary positions with {stated} are not supported.")
    fields = {field: rope[key] for field, key in SCALING_KEYS.items() if kind == "llama3"}
    return {
        "rotary_base": float(rope.get("rope_theta", values.get("rope_theta", 10_000))),
        "rotary_scaling": RotaryScaling(**fields) if fields else None,
    }


def _read_layer_types(values: Mapping[str, Any], supported: set[str]) -> dict[str, Any]:
    kinds = set(values.get("layer_types") or ())
    if len(kinds) > 1 or not kinds <= supported:
        raise NlmError(f"layer_types has {' and '.join(sorted(kinds))}, which is not supported.")
    return {"window": None} if kinds == {"full_attention"} else {}


def _read_gpt2(values: Mapping[str, Any]) -> dict[str, Any]:
    wide = values.get("n_inner") or 4 * values.get("n_embd", 768)
    return {"feed_forward_width": wide} | _read_layer_types(values, {"full_attention"})


def _read_llama(values: Mapping[str, Any]) -> dict[str, Any]:
    return _read_rotary(values) | _read_layer_types(values, {"full_attention"})


def _read_mistral(values: Mapping[str, Any]) -> dict[str, Any]:
    return _read_rotary(values) | _read_layer_types(values, {"full_attention", "sliding_attention"})


def _write_rotary(config: TransformerConfig) -> dict[str, Any]:
    if config.rotary_scaling is None:
        return {"rope_theta": config.rotary_base}
    scaling = {key: getattr(config.rotary_scaling, field) for field, key in SCALING_KEYS.items()}
    return {"rope_theta": config.rotary_base, "rope_scaling": scaling | {"rope_type": "llama3"}}


GPT2 = Architecture(
    family="decoder",
    class_name="GPT2LMHeadModel",
    prefix="transformer.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "feed_forward_width": "n_inner",
        "activation": "activation_function",
        "norm_epsilon": "layer_norm_epsilon",
        "max_positions": "n_positions",
        "tied_output": "tie_word_embeddings",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
    },
    defaults=vars(PRESETS["gpt2-124m"]) | {"attention_dropout": 0.1},
    aliases={"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
    | {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    also_read=("layer_types",),
    output_table="lm_head.weight",
    read=_read_gpt2,
    write=lambda config: {"embd_pdrop": config.dropout},
    supported={
        **SUPPORTED,
        "sliding_window": None,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    modules={
        "embeddings.tokens": "{base}wte",
        "embeddings.positions": "{base}wpe",
        "stack.final_norm": "{base}ln_f",
        "logits.tokens": "lm_head",
    }
    | _blocks(
        "{base}h.{layer}",
        {
            "attention.query": "attn.c_attn",
            "attention.key": "attn.c_attn",
            "attention.value": "attn.c_attn",
            "attention.output": "attn.c_proj",
            "attention_norm": "ln_1",
            "feed_forward.up": "mlp.c_fc",
            "feed_forward.down": "mlp.c_proj",
            "feed_forward_norm": "ln_2",
        },
    ),
    kernels_transposed=False,
)

LLAMA = Architecture(
    family="decoder",
    class_name="LlamaForCausalLM",
    prefix="model.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "biases": "attention_bias",
        "heads": "num_attention_heads",
        "key_value_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "feed_forward_width": "intermediate_size",
        "activation": "hidden_act",
        "norm_epsilon": "rms_norm_eps",
        "max_positions": "max_position_embeddings",
        "tied_output": "tie_word_embeddings",
        "attention_dropout": "attention_dropout",
    },
    defaults=vars(PRESETS["llama-3.1-8b"])
    | {"vocab_size": 32_000, "key_value_heads": None, "feed_forward_width": 11_008}
    | {"norm_epsilon": 1e-6, "max_positions": 2048},
    also_read=(*ROTARY_KEYS, "layer_types"),
    output_table="lm_head.weight",
    read=_read_llama,
    write=_write_rotary,
    supported=SUPPORTED | {"mlp_bias": False, "sliding_window": None},
    modules={
        "embeddings.tokens": "{base}embed_tokens",
        "stack.final_norm": "{base}norm",
        "logits.tokens": "lm_head",
    }
    | _blocks(
        "{base}layers.{layer}",
        {
            "attention.query": "self_attn.q_proj",
            "attention.key": "self_attn.k_proj",
            "attention.value": "self_attn.v_proj",
            "attention.output": "self_attn.o_proj",
            "attention_norm": "input_layernorm",
            "feed_forward.gate": "mlp.gate_proj",
            "feed_forward.up": "mlp.up_proj",
            "feed_forward.down": "mlp.down_proj",
            "feed_forward_norm": "post_attention_layernorm",
        },
    ),
)

MISTRAL = dataclasses.replace(
    LLAMA,
    class_name="MistralForCausalLM",
    read=_read_mistral,
    supported=SUPPORTED | {"mlp_bias": False, "attention_bias": False},
    keys={field: key for field, key in LLAMA.keys.items() if field != "biases"}
    | {"window": "sliding_window"},
    defaults={**LLAMA.defaults, "key_value_heads": 8, "feed_forward_width": 14_336}
    | {"window": 4096, "max_positions": 131_072},
)
