"""Marian, which is the original Transformer, and BART, which is that with BERT's embeddings."""

import dataclasses
from typing import Any

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.hub.architectures.t5 import LAST_TOKEN
from nlm_jax.hub.architectures.table import PROJECTIONS, Architecture, Classifier, Values, blocks

# Each size's key, after encoder_ or decoder_, and its default.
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


def _read(values: Values) -> dict[str, Any]:
    fields = {}
    for field, (key, usual) in _SIZES.items():
        encoder, decoder = (values.get(f"{side}_{key}", usual) for side in ("encoder", "decoder"))
        fields[f"decoder_{field}"] = None if decoder == encoder else int(decoder)
    return fields


def _write(config: TransformerConfig) -> dict[str, Any]:
    sizes = {
        f"decoder_{key}": getattr(config, f"decoder_{field}") or getattr(config, field)
        for field, (key, _) in _SIZES.items()
    }
    # Its defaults for these are tokens of the published models.
    return sizes | {"pad_token_id": None, "forced_eos_token_id": None}


def _stack(side: str, attentions: dict[str, str]) -> dict[str, str]:
    names = {"feed_forward.up": "fc1", "feed_forward.down": "fc2"}
    names["feed_forward_norm"] = "final_layer_norm"
    for ours, theirs in attentions.items():
        names[f"{ours}_norm"] = f"{theirs}_layer_norm"
        for part, short in zip(PROJECTIONS, ("q", "k", "v", "out"), strict=True):
            names[f"{ours}.{part}"] = f"{theirs}.{short}_proj"
    return blocks(side, f"{{base}}{side}.layers.{{layer}}", names)


_TABLES = ("{base}encoder.embed_tokens.weight", "{base}decoder.embed_tokens.weight")
MARIAN = Architecture(
    family="encoder-decoder",
    paper="Vaswani et al. 2017",
    class_name="MarianMTModel",
    prefix="model.",
    keys={field: f"encoder_{key}" for field, (key, _) in _SIZES.items()}
    | {
        "vocab_size": "vocab_size",
        "width": "d_model",
        "activation": "activation_function",
        "max_positions": "max_position_embeddings",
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
    stored_as={"{base}shared.weight": _TABLES},
    output_table="lm_head.weight",
    rows={"logits.bias": "final_logits_bias"},
    read=_read,
    write=_write,
    modules={"embeddings.tokens": "{base}shared", "logits.tokens": "lm_head"}
    | _stack("encoder", {"attention": "self_attn"})
    | _stack("decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
)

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
