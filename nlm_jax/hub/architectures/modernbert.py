"""ModernBERT: an encoder with Llama's ideas, whose layers are mostly local."""

from typing import Any

from nlm_jax.hub.architectures.attention_fields import (
    GLOBAL,
    LOCAL,
    read_local_and_global,
    write_local_and_global,
)
from nlm_jax.hub.architectures.encoders import word_head
from nlm_jax.hub.architectures.table import (
    THEIR_ACTIVATIONS,
    Architecture,
    Head,
    Values,
    activation_in,
    blocks,
)


def _read(values: Values) -> dict[str, Any]:
    every = values.get("global_attn_every_n_layers", 3)
    layers = values.get("num_hidden_layers", 22)
    kinds = values.get("layer_types") or [LOCAL if n % every else GLOBAL for n in range(layers)]
    reach = values.get("sliding_window") or values.get("local_attention", 128) // 2  # on each side
    bases = values.get("local_rope_theta", 10_000), values.get("global_rope_theta", 160_000)
    activation = activation_in(values, "classifier_activation", "gelu")
    return read_local_and_global(values, kinds, reach + 1, bases) | {
        "word_head_activation": activation
    }


def _write(config: Any) -> dict[str, Any]:
    activation = THEIR_ACTIVATIONS[config.word_head_activation or config.activation]
    values = {"local_attention": 2 * ((config.window or 65) - 1), "pad_token_id": 0}
    return write_local_and_global(config) | values | {"classifier_activation": activation}


def _read_head(values: Values, network: Any) -> dict[str, Any]:
    """Read a task's head, which begins as the one for masks does."""
    return {
        "activation": network.word_head_activation,
        "hidden_bias": network.word_head_bias,
        "norm_like": network,
        "pooling": "mean" if values.get("classifier_pooling") == "mean" else "first",
    }


_HEAD = Head(
    {"head.hidden": "head.dense", "head.norm": "head.norm", "head.output": "classifier"},
    read=_read_head,
)

MODERNBERT = Architecture(
    paper="Warner et al. 2024",
    class_name="ModernBert",
    prefix="model.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "biases": "attention_bias",
        "heads": "num_attention_heads",
        "feed_forward_width": "intermediate_size",
        "activation": "hidden_activation",
        "word_head_bias": "classifier_bias",
        "norm_epsilon": "norm_eps",
        "norm_bias": "norm_bias",
        "max_positions": "max_position_embeddings",
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
    },
    defaults={"vocab_size": 50_368, "layers": 22, "feed_forward_width": 1152, "gated": True}
    | {"biases": False, "norm_bias": False, "word_head_bias": False, "token_types": 0}
    | {"norm_first": True, "first_attention_norm": False, "norm_epsilon": 1e-5}
    | {"positions": "rotary", "max_positions": 8192, "dropout": 0.0, "attention_dropout": 0.0},
    supported={"mlp_bias": False, "decoder_bias": True, "is_causal": False, "rope_scaling": None},
    also_read=(
        *("layer_types", "global_attn_every_n_layers", "local_attention", "sliding_window"),
        *("rope_parameters", "local_rope_theta", "global_rope_theta"),
        *("classifier_activation", "classifier_pooling", "embedding_dropout", "cls_token_id"),
        *("deterministic_flash_attn", "initializer_cutoff_factor", "layer_norm_eps"),
        *("position_embedding_type", "reference_compile", "repad_logits_with_grad"),
        *("sparse_prediction", "sparse_pred_ignore_index"),
    ),
    output_table="decoder.weight",
    read=_read,
    write=_write,
    absent=("{base}layers.0.attn_norm.weight", "{base}layers.0.attn_norm.bias"),
    modules={
        "encoder.embeddings.tokens": "{base}embeddings.tok_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.norm",
        "encoder.stack.final_norm": "{base}final_norm",
    }
    | blocks(
        "encoder.stack",
        "{base}layers.{layer}",
        {
            "attention.query": "attn.Wqkv",
            "attention.key": "attn.Wqkv",
            "attention.value": "attn.Wqkv",
            "attention.output": "attn.Wo",
            "attention_norm": "attn_norm",
            "feed_forward.gate": "mlp.Wi",
            "feed_forward.up": "mlp.Wi",
            "feed_forward.down": "mlp.Wo",
            "feed_forward_norm": "mlp_norm",
        },
    ),
    heads=dict.fromkeys(("classify", "regress", "choose", "tag", "answer"), _HEAD)
    | {"mlm": Head(word_head("head.dense", "head.norm", "decoder"))},
)
