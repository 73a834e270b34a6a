"""T5 and its version 1.1, which Flan-T5 and mT5 are; Marian, the original Transformer; and BART."""

import dataclasses
from typing import Any

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures import table
from nlm_jax.hub.architectures.table import Architecture, Classifier, Head, Names, Values

_TABLES = ("{base}encoder.embed_tokens.weight", "{base}decoder.embed_tokens.weight")
_SHARED_TABLE = {"{base}shared.weight": _TABLES}
LAST_TOKEN = Head(
    {"head.hidden": "classification_head.dense", "head.output": "classification_head.out_proj"},
    drops_input=True,
    read=lambda values, network: {"pooling": "last"},
)


def _read_t5(values: Values, usual_kind: str = "relu") -> dict[str, Any]:
    kind = values.get("feed_forward_proj", usual_kind)
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    if (activation := values.get("dense_act_fn", activation)) not in table.ACTIVATIONS:
        key = "dense_act_fn" if "dense_act_fn" in values else "feed_forward_proj"
        raise NlmError(f"{key} is {values[key]!r}, which is not supported.")
    # Version 1.1 neither ties nor scales. Transformers 5 writes only the latter down.
    first_version = values.get("tie_word_embeddings", True)
    return {
        "activation": table.ACTIVATIONS[activation],
        "gated": values.get("is_gated_act", kind.startswith("gated-")),
        "scale_output": values.get("scale_decoder_outputs", first_version),
        "tied_output": first_version,
        "attention_dropout": values.get("dropout_rate", 0.1),
    }


def _write_t5(config: Any) -> dict[str, Any]:
    """State the feed-forward network and the output layer."""
    activation = table.THEIR_ACTIVATIONS[config.activation]
    return {
        "feed_forward_proj": f"gated-{activation}" if config.gated else activation,
        "dense_act_fn": activation,
        "is_gated_act": config.gated,
        "tie_word_embeddings": config.tied_output,
        "scale_decoder_outputs": config.scale_output,
    }


def _t5_stack(stack: str, side: str) -> Names:
    """Name a stack's layers. A block numbers each attention, and then the feed-forward network."""
    block = table.projections("0.SelfAttention.{}", "q", "k", "v", "o")
    block["attention_norm"] = "0.layer_norm"
    last = 1
    if side == "decoder":
        block |= table.projections("1.EncDecAttention.{}", "q", "k", "v", "o", of="cross_attention")
        block["cross_attention_norm"] = "1.layer_norm"
        last = 2
    block["feed_forward_norm"] = f"{last}.layer_norm"
    for ours, theirs in {"gate": "wi_0", "up": "wi{gated}", "down": "wo"}.items():
        block[f"feed_forward.{ours}"] = f"{last}.DenseReluDense.{theirs}"
    side = "{base}" + side
    return {
        f"{stack}.distances": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}.final_norm": f"{side}.final_layer_norm",
    } | table.blocks(stack, f"{side}.block.{{layer}}.layer", block)


T5: Architecture = Architecture(
    family="encoder-decoder",
    paper="Raffel et al. 2020",
    class_name="T5ForConditionalGeneration",
    classifier=Classifier("T5", LAST_TOKEN, "transformer."),
    variant=lambda values: (
        T5_ENCODER if values.get("architectures") == ["T5EncoderModel"] else None
    ),
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "width": "d_model",
        "heads": "num_heads",
        "head_width": "d_kv",
        "feed_forward_width": "d_ff",
        "norm_epsilon": "layer_norm_epsilon",
        "max_positions": "n_positions",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_distance": "relative_attention_max_distance",
        "start_id": "decoder_start_token_id",
        "dropout": "dropout_rate",
    },
    defaults={"vocab_size": 32_128, "layers": 6, "width": 512, "feed_forward_width": 2048}
    | {"heads": 8, "head_width": 64, "scale_scores": False, "biases": False}
    | {"norm": "rms", "norm_first": True, "norm_epsilon": 1e-6, "embedding_norm": False}
    | {"positions": "relative", "token_types": 0},
    aliases={"hidden_size": "d_model", "num_attention_heads": "num_heads"}
    | {"num_hidden_layers": "num_layers", "head_dim": "d_kv"},
    supported={"is_encoder_decoder": True, "is_decoder": False, "is_causal": None}
    | {"sliding_window": None, "layer_types": None},
    also_read=("feed_forward_proj", "dense_act_fn", "is_gated_act", "scale_decoder_outputs"),
    stored_as=_SHARED_TABLE,
    output_table="lm_head.weight",
    read=_read_t5,
    write=_write_t5,
    modules={"embeddings.tokens": "{base}shared", "logits.tokens": "lm_head"}
    | _t5_stack("encoder", "encoder")
    | _t5_stack("decoder", "decoder"),
)

T5_ENCODER: Architecture = dataclasses.replace(
    T5,
    family="encoder",
    class_name="T5EncoderModel",
    classifier=None,
    supported={"is_decoder": False, "is_causal": None},
    modules={"encoder.embeddings.tokens": "shared"} | _t5_stack("encoder.stack", "encoder"),
)

# mT5 is T5 1.1, whose outputs Transformers never scales, with other defaults.
MT5: Architecture = dataclasses.replace(
    T5,
    paper="Xue et al. 2021",
    class_name="MT5ForConditionalGeneration",
    classifier=Classifier("MT5", LAST_TOKEN, "transformer."),
    variant=lambda values: None,
    defaults={**T5.defaults, "vocab_size": 250_112, "layers": 8, "heads": 6}
    | {"feed_forward_width": 1024},
    read=lambda values: _read_t5(values, "gated-gelu") | {"scale_output": False},
)

# Each of Marian's sizes has this key, after encoder_ or decoder_, and this default.
_SIZES = {
    "layers": ("layers", 12),
    "heads": ("attention_heads", 16),
    "feed_forward_width": ("ffn_dim", 4096),
}
# Transformers reads none of these in a trained model.
_NO_EFFECT = """
    activation_dropout add_bias_logits add_final_layer_norm classif_dropout decoder_layerdrop
    decoder_vocab_size encoder_layerdrop extra_pos_embeddings force_bos_token_to_be_generated
    init_std normalize_before normalize_embedding static_position_embeddings
"""


def _read_marian(values: Values) -> dict[str, Any]:
    fields = {}
    for field, (key, usual) in _SIZES.items():
        encoder, decoder = (values.get(f"{side}_{key}", usual) for side in ("encoder", "decoder"))
        fields[f"decoder_{field}"] = None if decoder == encoder else int(decoder)
    return fields


def _write_marian(config: TransformerConfig) -> dict[str, Any]:
    sizes = {
        f"decoder_{key}": getattr(config, f"decoder_{field}") or getattr(config, field)
        for field, (key, _) in _SIZES.items()
    }
    # Its defaults for these are tokens of the published models.
    return sizes | {"pad_token_id": None, "forced_eos_token_id": None}


def _marian_stack(side: str, attentions: Names) -> Names:
    names = {"feed_forward.up": "fc1", "feed_forward.down": "fc2"}
    names["feed_forward_norm"] = "final_layer_norm"
    for ours, theirs in attentions.items():
        names[f"{ours}_norm"] = f"{theirs}_layer_norm"
        names |= table.projections(f"{theirs}.{{}}_proj", "q", "k", "v", "out", of=ours)
    return table.blocks(side, f"{{base}}{side}.layers.{{layer}}", names)


MARIAN = Architecture(
    family="encoder-decoder",
    paper="Vaswani et al. 2017",
    class_name="MarianMTModel",
    prefix="model.",
    keys={
        **table.USUAL_KEYS,
        **{field: f"encoder_{key}" for field, (key, _) in _SIZES.items()},
        "width": "d_model",
        "activation": "activation_function",
        "scale_embeddings": "scale_embedding",
        "start_id": "decoder_start_token_id",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    defaults={field: usual for field, (_, usual) in _SIZES.items()}
    | {"vocab_size": 58_101, "start_id": 58_100, "width": 1024, "max_positions": 1024}
    | {"positions": "sinusoidal_halves", "token_types": 0, "embedding_norm": False}
    | {"norm_epsilon": 1e-5, "attention_dropout": 0.0},
    aliases={"hidden_size": "d_model", "num_hidden_layers": "encoder_layers"}
    | {"num_attention_heads": "encoder_attention_heads"},
    supported={"is_encoder_decoder": True, "is_causal": None, "tie_word_embeddings": True}
    | {"share_encoder_decoder_embeddings": True, "sliding_window": None, "layer_types": None},
    also_read=(*(f"decoder_{key}" for key, _ in _SIZES.values()), *_NO_EFFECT.split()),
    stored_as=_SHARED_TABLE,
    output_table="lm_head.weight",
    rows={"logits.bias": "final_logits_bias"},
    read=_read_marian,
    write=_write_marian,
    modules={"embeddings.tokens": "{base}shared", "logits.tokens": "lm_head"}
    | _marian_stack("encoder", {"attention": "self_attn"})
    | _marian_stack("decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
)

# BART is Marian with BERT's embeddings.
BART = dataclasses.replace(
    MARIAN,
    paper="Lewis et al. 2020",
    class_name="BartForConditionalGeneration",
    classifier=Classifier("Bart", LAST_TOKEN),
    defaults={**MARIAN.defaults, "vocab_size": 50_265, "start_id": 2, "embedding_norm": True}
    | {"positions": "learned", "position_offset": 2, "decoder_embeddings": True},
    modules={
        **MARIAN.modules,
        "embeddings.positions": "{base}encoder.embed_positions",
        "embeddings.norm": "{base}encoder.layernorm_embedding",
        "embeddings.target_positions": "{base}decoder.embed_positions",
        "embeddings.target_norm": "{base}decoder.layernorm_embedding",
    },
)
