"""BERT and its relatives."""

import dataclasses
from collections.abc import Mapping

from nlm_jax.hub.architectures.table import Architecture, Head

SUPPORTED = {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False}
SUPPORTED |= {"add_cross_attention": False, "is_encoder_decoder": False}


def _encoder_modules(layer: str, blocks: Mapping[str, str]) -> dict[str, str]:
    return {
        "encoder.embeddings.tokens": "{base}embeddings.word_embeddings",
        "encoder.embeddings.positions": "{base}embeddings.position_embeddings",
        "encoder.embeddings.types": "{base}embeddings.token_type_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.LayerNorm",
    } | {f"encoder.stack.blocks.{ours}": f"{layer}.{theirs}" for ours, theirs in blocks.items()}


def _word_head(transform: str, norm: str, bias: str) -> dict[str, str]:
    return {"word_head.transform": transform, "word_head.norm": norm, "word_head": bias}


_POOLER = {"head.hidden": "{base}pooler.dense"}
_OUTPUT = {"head.output": "classifier"}
_SPANS = {"head.output": "qa_outputs"}
_BERT_WORDS = _word_head(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions"
)
_DISTILBERT_HEAD = Head({"head.hidden": "pre_classifier"} | _OUTPUT, "seq_classif_dropout", "relu")
_ROBERTA_HEAD = Head(
    {"head.hidden": "classifier.dense", "head.output": "classifier.out_proj"}, drops_input=True
)

BERT = Architecture(
    class_name="Bert",
    prefix="bert.",
    can_store_pooling=True,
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
    also_read=("classifier_dropout",),
    stored_as={"cls.predictions.bias": ("cls.predictions.decoder.bias",)},
    output_table="cls.predictions.decoder.weight",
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
    ),
    heads=dict.fromkeys(("classify", "regress", "choose"), Head(_POOLER | _OUTPUT))
    | {
        "tag": Head(_OUTPUT),
        "answer": Head(_SPANS, None),
        "mlm": Head(_BERT_WORDS | _POOLER | {"head.output": "cls.seq_relationship"}),
    },
)

DISTILBERT = Architecture(
    class_name="DistilBert",
    prefix="distilbert.",
    can_store_pooling=True,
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
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    also_read=("seq_classif_dropout", "qa_dropout"),
    output_table="vocab_projector.weight",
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
    ),
    heads=dict.fromkeys(("classify", "regress", "choose"), _DISTILBERT_HEAD)
    | {
        "tag": Head(_OUTPUT, "dropout"),
        "answer": Head(_SPANS, "qa_dropout"),
        "mlm": Head(_word_head("vocab_transform", "vocab_layer_norm", "vocab_projector")),
    },
)

ROBERTA = dataclasses.replace(
    BERT,
    class_name="Roberta",
    prefix="roberta.",
    defaults={"vocab_size": 50_265, "word_head_activation": "gelu"},
    stored_as={"lm_head.bias": ("lm_head.decoder.bias",)},
    output_table="lm_head.decoder.weight",
    heads={
        **BERT.heads,
        "classify": _ROBERTA_HEAD,
        "regress": _ROBERTA_HEAD,
        "mlm": Head(_word_head("lm_head.dense", "lm_head.layer_norm", "lm_head")),
    },
    positions_follow_padding_id=True,
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA, class_name="XLMRoberta", defaults={"word_head_activation": "gelu"}
)
