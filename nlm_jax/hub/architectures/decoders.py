"""GPT-2, GPT-NeoX, Llama, and the decoders that are Llama with a few changes."""

import dataclasses
from typing import Any

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.presets import PRESETS
from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures import attention_fields as attention
from nlm_jax.hub.architectures import table
from nlm_jax.hub.architectures.attention_fields import (
    GLOBAL,
    LOCAL,
    read_partly_rotary,
    read_rotary,
    write_rotary,
)
from nlm_jax.hub.architectures.table import Architecture, Classifier, Head, Names, Values

SUPPORTED = {"is_causal": True, "is_encoder_decoder": False, "attention_chunk_size": None}


def _read_score(values: Values, _network: Any) -> dict[str, Any]:
    last = {"pooling": "last", "padding_id": values.get("pad_token_id")}
    return last | {"hidden": False, "output_bias": False}


SCORE = Head({"head.output": "score"}, None, read=_read_score)


def _read_layer_types(values: Values, *supported: str) -> dict[str, Any]:
    kinds = set(values.get("layer_types") or ())
    if len(kinds) > 1 or not kinds <= {*supported}:
        raise NlmError(f"layer_types has {' and '.join(sorted(kinds))}, which is not supported.")
    return {"window": None} if kinds == {GLOBAL} else {}


def _read_gpt2(values: Values) -> dict[str, Any]:
    wide = values.get("n_inner") or 4 * values.get("n_embd", 768)
    return {"feed_forward_width": wide} | _read_layer_types(values, GLOBAL)


_GPT2_BLOCK = table.projections("attn.{}", "c_attn", "c_attn", "c_attn", "c_proj") | {
    "attention_norm": "ln_1",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
    "feed_forward_norm": "ln_2",
}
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
    supported={**SUPPORTED, "sliding_window": None, "add_cross_attention": False}
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    modules={
        "embeddings.tokens": "{base}wte",
        "embeddings.positions": "{base}wpe",
        "stack.final_norm": "{base}ln_f",
        "logits.tokens": "lm_head",
        **table.blocks("stack", "{base}h.{layer}", _GPT2_BLOCK),
    },
    kernels_transposed=False,
)


def _llama_blocks(modules: Names) -> Names:
    return table.blocks("stack", "{base}layers.{layer}", modules)


_LLAMA_BLOCK = table.projections("self_attn.{}_proj", "q", "k", "v", "o") | {
    "attention_norm": "input_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
    "feed_forward_norm": "post_attention_layernorm",
}
_OUTSIDE_LLAMAS_BLOCKS = {
    "embeddings.tokens": "{base}embed_tokens",
    "stack.final_norm": "{base}norm",
    "logits.tokens": "lm_head",
}
LLAMA = Architecture(
    family="decoder",
    paper="Touvron et al. 2023",
    class_name="LlamaForCausalLM",
    classifier=Classifier("Llama", SCORE),
    prefix="model.",
    keys={
        **table.USUAL_KEYS,
        "biases": "attention_bias",
        "key_value_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "norm_epsilon": "rms_norm_eps",
        "tied_output": "tie_word_embeddings",
        "attention_dropout": "attention_dropout",
    },
    defaults=vars(PRESETS["llama-3.1-8b"])
    | {"vocab_size": 32_000, "key_value_heads": None, "feed_forward_width": 11_008}
    | {"norm_epsilon": 1e-6, "max_positions": 2048},
    also_read=(*attention.ROTARY_KEYS, "layer_types"),
    output_table="lm_head.weight",
    read=lambda values: read_rotary(values) | _read_layer_types(values, GLOBAL),
    write=write_rotary,
    supported=SUPPORTED | {"mlp_bias": False, "sliding_window": None},
    modules=_OUTSIDE_LLAMAS_BLOCKS | _llama_blocks(_LLAMA_BLOCK),
)

# Mistral is Llama with a window.
MISTRAL = dataclasses.replace(
    LLAMA,
    paper="Jiang et al. 2023",
    class_name="MistralForCausalLM",
    classifier=Classifier("Mistral", SCORE),
    read=lambda values: read_rotary(values) | _read_layer_types(values, GLOBAL, LOCAL),
    supported=SUPPORTED | {"mlp_bias": False, "attention_bias": False},
    keys=table.without(LLAMA.keys, "biases") | {"window": "sliding_window"},
    defaults={**LLAMA.defaults, "key_value_heads": 8, "feed_forward_width": 14_336}
    | {"window": 4096, "max_positions": 131_072},
)


def _qwen_window(values: Values) -> int | None:
    return values.get("sliding_window", 4096) if values.get("use_sliding_window") else None


def _read_qwen(values: Values) -> dict[str, Any]:
    window = _qwen_window(values)
    first = values.get("max_window_layers", 28)
    layers = range(values.get("num_hidden_layers", 32))
    usual = [LOCAL if window and n >= first else GLOBAL for n in layers]
    return read_rotary(values) | attention.read_windows(values.get("layer_types") or usual, window)


def _write_qwen(config: TransformerConfig) -> dict[str, Any]:
    values = write_rotary(config)
    if config.window:
        values.update(use_sliding_window=True, sliding_window=config.window, max_window_layers=0)
        if config.layer_types:
            values["layer_types"] = attention.layer_kinds(config)
    return values


# Qwen2 is Llama with biases.
QWEN2 = dataclasses.replace(
    LLAMA,
    paper="Yang et al. 2024",
    class_name="Qwen2ForCausalLM",
    classifier=Classifier("Qwen2", SCORE),
    keys=table.without(LLAMA.keys, "biases"),
    defaults={**LLAMA.defaults, "vocab_size": 151_936, "feed_forward_width": 22_016}
    | {"key_value_heads": 32, "max_positions": 32_768}
    | {"biases": True, "attention_output_bias": False},
    supported=SUPPORTED | {"use_mrope": False},
    also_read=(*LLAMA.also_read, "use_sliding_window", "sliding_window", "max_window_layers"),
    read=_read_qwen,
    write=_write_qwen,
)

# Qwen3 has QK-norm instead, and comes with experts too.
_QK_NORMS = {"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"}
QWEN3 = dataclasses.replace(
    QWEN2,
    paper="Yang et al. 2025",
    class_name="Qwen3ForCausalLM",
    classifier=Classifier("Qwen3", SCORE),
    keys=LLAMA.keys,
    defaults={**QWEN2.defaults, "head_width": 128, "qk_norm": True}
    | {"biases": False, "attention_output_bias": True},
    modules=LLAMA.modules | _llama_blocks(_QK_NORMS),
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
    read=lambda values: read_rotary(values) | {"window": _qwen_window(values)},
    modules=QWEN3.modules | _llama_blocks(_EXPERTS | {"feed_forward.router": "mlp.gate"}),
)


def _read_gemma(values: Values) -> dict[str, Any]:
    every = values.get("sliding_window_pattern", 6)
    layers = values.get("num_hidden_layers", 26)
    usual = [LOCAL if number % every else GLOBAL for number in range(1, layers + 1)]
    bases = values.get("rope_local_base_freq", 10_000), values.get("rope_theta", 1_000_000)
    kinds = values.get("layer_types") or usual
    return attention.read_local_and_global(values, kinds, values.get("sliding_window", 4096), bases)


def _write_gemma(config: TransformerConfig) -> dict[str, Any]:
    return attention.write_local_and_global(config) | {"sliding_window": config.window or 4096}


# Gemma 3 is Qwen3 with a norm after each sublayer too, and five local layers in six.
_GEMMA_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}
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
    supported={**SUPPORTED, "use_bidirectional_attention": False}
    | dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping")),
    also_read=(
        *LLAMA.also_read,
        *("sliding_window", "sliding_window_pattern"),
        *("rope_local_base_freq", "cache_implementation"),
    ),
    read=_read_gemma,
    write=_write_gemma,
    norm_offset=1.0,
    modules=QWEN3.modules | _llama_blocks(_GEMMA_NORMS),
)

# Transformers' defaults for these are tokens of the published models, which ours may not have.
NO_PADDING = {"pad_token_id": None}

# Mixtral is Mistral with experts.
_MIXTRAL_EXPERTS = {
    f"feed_forward.{ours}": f"block_sparse_moe.experts.{{expert}}.{theirs}"
    for ours, theirs in {"gate": "w1", "up": "w3", "down": "w2"}.items()
}
MIXTRAL = dataclasses.replace(
    MISTRAL,
    paper="Jiang et al. 2024",
    class_name="MixtralForCausalLM",
    classifier=Classifier("Mixtral", SCORE),
    keys={**MISTRAL.keys, "experts": "num_local_experts"}
    | {"experts_per_token": "num_experts_per_tok", "balancing_weight": "router_aux_loss_coef"},
    defaults={**MISTRAL.defaults, "experts": 8, "window": None, "norm_epsilon": 1e-5},
    aliases={"num_experts": "num_local_experts"},
    supported={**MISTRAL.supported, "router_jitter_noise": 0, "layer_types": None},
    read=lambda values: read_rotary(values, 1_000_000),
    modules=LLAMA.modules
    | _llama_blocks(_MIXTRAL_EXPERTS | {"feed_forward.router": "block_sparse_moe.gate"}),
)

# OLMo 2 is Llama with its norms after each sublayer, and QK-norm across the heads.
_OLMO_BLOCK = {ours: theirs for ours, theirs in _LLAMA_BLOCK.items() if "_norm" not in ours} | {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}
OLMO2 = dataclasses.replace(
    LLAMA,
    paper="Team OLMo 2025",
    class_name="Olmo2ForCausalLM",
    classifier=Classifier("Olmo2", SCORE),
    defaults={**LLAMA.defaults, "vocab_size": 50_304, "norm_epsilon": 1e-5}
    | {"output_norms": "only", "qk_norm": "across_heads"},
    write=lambda config: write_rotary(config) | NO_PADDING,
    modules=_OUTSIDE_LLAMAS_BLOCKS | _llama_blocks(_OLMO_BLOCK | _QK_NORMS),
)


def _write_phi(config: TransformerConfig) -> dict[str, Any]:
    scaling = config.rotary_scaling
    first = scaling.first_positions if scaling else config.max_positions
    stated = {attention.SHARE: config.rotary_share, attention.FIRST: first}
    return write_rotary(config) | stated | NO_PADDING


# Phi-3 is Mistral with fused matrices. Phi-3.5 and Phi-4-mini are of this type too.
_PHI_BLOCK = table.projections("self_attn.{}_proj", "qkv", "qkv", "qkv", "o")
_PHI_BLOCK |= dict.fromkeys(("feed_forward.gate", "feed_forward.up"), "mlp.gate_up_proj")
PHI3 = dataclasses.replace(
    MISTRAL,
    paper="Abdin et al. 2024",
    class_name="Phi3ForCausalLM",
    classifier=Classifier("Phi3", SCORE),
    keys=MISTRAL.keys | {"dropout": "resid_pdrop"},
    defaults={**LLAMA.defaults, "vocab_size": 32_064, "width": 3072, "feed_forward_width": 8192}
    | {"max_positions": 4096, "norm_epsilon": 1e-5},
    supported={**MISTRAL.supported, "layer_types": None, "lm_head_bias": False},
    also_read=(
        *LLAMA.also_read,
        attention.FIRST,
        "auto_map",
        "full_attn_mod",
        "interpolate_factor",
    ),
    read=lambda values: read_partly_rotary({attention.FIRST: 4096, **values}, 10_000, 1),
    write=_write_phi,
    modules=LLAMA.modules | _llama_blocks(_PHI_BLOCK),
)


def _read_smollm(values: Values) -> dict[str, Any]:
    layers, every = values.get("num_hidden_layers", 36), values.get("no_rope_layer_interval", 4)
    # Despite its name, this list has a 1 for each layer that does have rotary positions.
    stated = values.get("no_rope_layers") or [n % every for n in range(1, layers + 1)]
    rotated = tuple(map(bool, stated[:layers]))
    window = values.get("sliding_window")
    has_windows = window and values.get("use_sliding_window")
    usual = [LOCAL if has_windows and not is_rotated else GLOBAL for is_rotated in rotated]
    windows = attention.read_windows(values.get("layer_types") or usual, window)
    pattern = {"rotary_layers": () if all(rotated) else rotated}
    return read_rotary(values, 2_000_000) | windows | pattern


def _write_smollm(config: TransformerConfig) -> dict[str, Any]:
    rotated = [int(config.of_layer(n).positions == "rotary") for n in range(config.layers)]
    values = write_rotary(config) | NO_PADDING | {"no_rope_layers": rotated}
    values |= {"use_sliding_window": bool(config.window), "sliding_window": config.window}
    return values | {"layer_types": attention.layer_kinds(config)}


# SmolLM3 is Llama with no positions in every fourth layer.
SMOLLM3 = dataclasses.replace(
    LLAMA,
    paper="Bakouch et al. 2025",
    class_name="SmolLM3ForCausalLM",
    classifier=Classifier("SmolLM3", SCORE),
    defaults={**LLAMA.defaults, "vocab_size": 128_256, "layers": 36, "width": 2048, "heads": 16}
    | {"key_value_heads": 4, "max_positions": 32_768, "tied_output": True},
    supported=SUPPORTED | {"mlp_bias": False},
    also_read=(*QWEN2.also_read, "no_rope_layers", "no_rope_layer_interval"),
    read=_read_smollm,
    write=_write_smollm,
)


def _read_neox(values: Values) -> dict[str, Any]:
    """Read the rotary settings, for which this architecture has older names of its own."""
    base, share = values.get("rotary_emb_base", 10_000), values.get("rotary_pct", 0.25)
    stated = {"rope_theta": base, attention.SHARE: share}
    return read_partly_rotary({**values, **stated}, base, share)


def _write_neox(config: TransformerConfig) -> dict[str, Any]:
    values = write_rotary(config)
    return values | {"rotary_emb_base": values.pop("rope_theta"), "rotary_pct": config.rotary_share}


# GPT-NeoX, which Pythia is, has GPT-2's sublayers side by side, and rotates a part of each head.
_NEOX_BLOCK = table.projections("attention.{}", *3 * ["query_key_value"], "dense") | {
    "attention_norm": "input_layernorm",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.down": "mlp.dense_4h_to_h",
    "feed_forward_norm": "post_attention_layernorm",
}
GPT_NEOX = Architecture(
    family="decoder",
    paper="Black et al. 2022",
    class_name="GPTNeoXForCausalLM",
    classifier=Classifier("GPTNeoX", SCORE),
    prefix="gpt_neox.",
    keys={
        **table.USUAL_KEYS,
        "norm_epsilon": "layer_norm_eps",
        "parallel_residual": "use_parallel_residual",
        "tied_output": "tie_word_embeddings",
        "dropout": "hidden_dropout",
        "attention_dropout": "attention_dropout",
    },
    defaults=vars(PRESETS["gpt2-124m"])
    | {"vocab_size": 50_432, "layers": 44, "width": 6144, "heads": 64, "max_positions": 2048}
    | {"feed_forward_width": 24_576, "activation": "gelu", "positions": "rotary", "dropout": 0.0}
    | {"parallel_residual": True, "tied_output": False},
    supported=SUPPORTED | {"attention_bias": True, "sliding_window": None, "layer_types": None},
    also_read=(*attention.ROTARY_KEYS, "rotary_emb_base", "rotary_pct"),
    output_table="embed_out.weight",
    read=_read_neox,
    write=_write_neox,
    interleaves_heads=True,
    modules={
        "embeddings.tokens": "{base}embed_in",
        "stack.final_norm": "{base}final_layer_norm",
        "logits.tokens": "embed_out",
        **_llama_blocks(_NEOX_BLOCK),
    },
)
