"""GPT-2, Llama, and Mistral, which is Llama with a window."""

import dataclasses
from typing import Any

from nlm_jax.config.presets import PRESETS
from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures.attention_fields import ROTARY_KEYS, read_rotary, write_rotary
from nlm_jax.hub.architectures.table import Architecture, Classifier, Head, Values, blocks

SUPPORTED = {"is_causal": True, "is_encoder_decoder": False, "attention_chunk_size": None}


def _read_score(values: Values, _network: Any) -> dict[str, Any]:
    last = {"pooling": "last", "padding_id": values.get("pad_token_id")}
    return last | {"hidden": False, "output_bias": False}


SCORE = Head({"head.output": "score"}, None, read=_read_score)


def _read_layer_types(values: Values, supported: set[str]) -> dict[str, Any]:
    kinds = set(values.get("layer_types") or ())
    if len(kinds) > 1 or not kinds <= supported:
        raise NlmError(f"layer_types has {' and '.join(sorted(kinds))}, which is not supported.")
    return {"window": None} if kinds == {"full_attention"} else {}


def _read_gpt2(values: Values) -> dict[str, Any]:
    wide = values.get("n_inner") or 4 * values.get("n_embd", 768)
    return {"feed_forward_width": wide} | _read_layer_types(values, {"full_attention"})


def _read_llama(values: Values) -> dict[str, Any]:
    return read_rotary(values) | _read_layer_types(values, {"full_attention"})


def _read_mistral(values: Values) -> dict[str, Any]:
    return read_rotary(values) | _read_layer_types(values, {"full_attention", "sliding_attention"})


GPT2 = Architecture(
    family="decoder",
    paper="Radford et al. 2019",
    class_name="GPT2LMHeadModel",
    classifier=Classifier("GPT2", SCORE),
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
    | blocks(
        "stack",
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
    paper="Touvron et al. 2023",
    class_name="LlamaForCausalLM",
    classifier=Classifier("Llama", SCORE),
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
    write=write_rotary,
    supported=SUPPORTED | {"mlp_bias": False, "sliding_window": None},
    modules={
        "embeddings.tokens": "{base}embed_tokens",
        "stack.final_norm": "{base}norm",
        "logits.tokens": "lm_head",
    }
    | blocks(
        "stack",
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
    paper="Jiang et al. 2023",
    class_name="MistralForCausalLM",
    classifier=Classifier("Mistral", SCORE),
    read=_read_mistral,
    supported=SUPPORTED | {"mlp_bias": False, "attention_bias": False},
    keys={field: key for field, key in LLAMA.keys.items() if field != "biases"}
    | {"window": "sliding_window"},
    defaults={**LLAMA.defaults, "key_value_heads": 8, "feed_forward_width": 14_336}
    | {"window": 4096, "max_positions": 131_072},
)
