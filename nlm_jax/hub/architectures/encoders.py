"""BERT and its relatives."""

import dataclasses
from collections.abc import Mapping

from nlm_jax.hub.architectures.table import Architecture

SUPPORTED = {"position_embedding_type": "absolute", "is_decoder": False}


def _encoder_modules(layer: str, blocks: Mapping[str, str]) -> dict[str, str]:
    return {
        "encoder.embeddings.tokens": "{base}embeddings.word_embeddings",
        "encoder.embeddings.positions": "{base}embeddings.position_embeddings",
        "encoder.embeddings.types": "{base}embeddings.token_type_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.LayerNorm",
    } | {f"encoder.stack.blocks.{ours}": f"{layer}.{theirs}" for ours, theirs in blocks.items()}


BERT = Architecture(
    class_name="BertForSequenceClassification",
    prefix="bert.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "feed_forward_width": "intermediate_size",
        "activation": "hidden_act",
        "norm_epsilon": "layer_norm_eps",
        "max_positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    defaults={},
    supported=SUPPORTED,
    modules=_encoder_modules(
        "{base}encoder.layer.{layer}",
        {
            "attention.query": "attention.self.query",
            "attention.key": "attention.self.key",
            "attention.value": "attention.self.value",
            "attention.output": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "feed_forward.up": "intermediate.dense",
            "feed_forward.down": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    )
    | {"head.hidden": "{base}pooler.dense", "head.output": "classifier"},
)

DISTILBERT = Architecture(
    class_name="DistilBertForSequenceClassification",
    prefix="distilbert.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "feed_forward_width": "hidden_dim",
        "activation": "activation",
        "max_positions": "max_position_embeddings",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    defaults={"layers": 6, "token_types": 0},
    supported=SUPPORTED,
    modules=_encoder_modules(
        "{base}transformer.layer.{layer}",
        {
            "attention.query": "attention.q_lin",
            "attention.key": "attention.k_lin",
            "attention.value": "attention.v_lin",
            "attention.output": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "feed_forward.up": "ffn.lin1",
            "feed_forward.down": "ffn.lin2",
            "feed_forward_norm": "output_layer_norm",
        },
    )
    | {"head.hidden": "pre_classifier", "head.output": "classifier"},
    head_activation="relu",
    head_dropout_key="seq_classif_dropout",
)

ROBERTA = dataclasses.replace(
    BERT,
    class_name="RobertaForSequenceClassification",
    prefix="roberta.",
    defaults={"vocab_size": 50_265},
    modules={
        **BERT.modules,
        "head.hidden": "classifier.dense",
        "head.output": "classifier.out_proj",
    },
    head_drops_input=True,
    positions_follow_padding_id=True,
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA, class_name="XLMRobertaForSequenceClassification", defaults={}
)
