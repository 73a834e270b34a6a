"""T5 (Raffel et al. 2020), and its version 1.1, which Flan-T5 is."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures.table import (
    ACTIVATIONS,
    PROJECTIONS,
    THEIR_ACTIVATIONS,
    Architecture,
    Classifier,
    Head,
)

SELF = {"attention": "SelfAttention"}
LAST_TOKEN = Head(
    {"head.hidden": "classification_head.dense", "head.output": "classification_head.out_proj"},
    drops_input=True,
    read=lambda values, network: {"pooling": "last"},
)


def _read(values: Mapping[str, Any]) -> dict[str, Any]:
    kind = values.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    if (activation := values.get("dense_act_fn", activation)) not in ACTIVATIONS:
        key = "dense_act_fn" if "dense_act_fn" in values else "feed_forward_proj"
        raise NlmError(f"{key} is {values[key]!r}, which is not supported.")
    # Version 1.1 neither ties nor scales. Transformers 5 writes only the latter down.
    first_version = values.get("tie_word_embeddings", True)
    scaled = values.get("scale_decoder_outputs", first_version)
    return {
        "activation": ACTIVATIONS[activation],
        "gated": values.get("is_gated_act", kind.startswith("gated-")),
        "scale_output": scaled,
        "tied_output": first_version,
        "attention_dropout": values.get("dropout_rate", 0.1),
    }


def _write(config: Any) -> dict[str, Any]:
    """State the feed-forward network and the output layer."""
    activation = THEIR_ACTIVATIONS[config.activation]
    return {
        "feed_forward_proj": f"gated-{activation}" if config.gated else activation,
        "dense_act_fn": activation,
        "is_gated_act": config.gated,
        "tie_word_embeddings": config.tied_output,
        "scale_decoder_outputs": config.scale_output,
    }


def _stack(stack: str, side: str, attentions: Mapping[str, str]) -> dict[str, str]:
    """Name a stack's layers. A block numbers each attention, and then the feed-forward network."""
    side = "{base}" + side
    ours, theirs = f"{stack}.blocks", f"{side}.block.{{layer}}.layer"
    modules = {
        f"{stack}.distances": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}.final_norm": f"{side}.final_layer_norm",
    }
    for number, (attention, name) in enumerate(attentions.items()):
        modules[f"{ours}.{attention}_norm"] = f"{theirs}.{number}.layer_norm"
        for part in PROJECTIONS:
            modules[f"{ours}.{attention}.{part}"] = f"{theirs}.{number}.{name}.{part[0]}"
    last = f"{theirs}.{len(attentions)}"
    return modules | {
        f"{ours}.feed_forward_norm": f"{last}.layer_norm",
        f"{ours}.feed_forward.gate": f"{last}.DenseReluDense.wi_0",
        f"{ours}.feed_forward.up": f"{last}.DenseReluDense.wi{{gated}}",
        f"{ours}.feed_forward.down": f"{last}.DenseReluDense.wo",
    }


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
    stored_as={
        "{base}shared.weight": (
            "{base}encoder.embed_tokens.weight",
            "{base}decoder.embed_tokens.weight",
        )
    },
    output_table="lm_head.weight",
    read=_read,
    write=_write,
    modules={"embeddings.tokens": "{base}shared", "logits.tokens": "lm_head"}
    | _stack("encoder", "encoder", SELF)
    | _stack("decoder", "decoder", SELF | {"cross_attention": "EncDecAttention"}),
)

T5_ENCODER: Architecture = dataclasses.replace(
    T5,
    family="encoder",
    class_name="T5EncoderModel",
    classifier=None,
    supported={"is_decoder": False, "is_causal": None},
    modules={"encoder.embeddings.tokens": "shared"} | _stack("encoder.stack", "encoder", SELF),
)
