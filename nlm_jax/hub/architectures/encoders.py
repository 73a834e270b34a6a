"""BERT and its relatives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nlm_jax.hub.architectures.table import PROJECTIONS, Architecture, Head, Values, blocks

SUPPORTED = {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False}
SUPPORTED |= {"add_cross_attention": False, "is_encoder_decoder": False}


def _encoder_modules(layer: str, of_a_block: Mapping[str, str]) -> dict[str, str]:
    return {
        "encoder.embeddings.tokens": "{base}embeddings.word_embeddings",
        "encoder.embeddings.positions": "{base}embeddings.position_embeddings",
        "encoder.embeddings.types": "{base}embeddings.token_type_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.LayerNorm",
    } | blocks("encoder.stack", layer, of_a_block)


def word_head(transform: str, norm: str, bias: str) -> dict[str, str]:
    return {"word_head.transform": transform, "word_head.norm": norm, "word_head": bias}


_POOLER = {"head.hidden": "{base}pooler.dense"}
_OUTPUT = {"head.output": "classifier"}
_SPANS = {"head.output": "qa_outputs"}
_BERT_WORDS = word_head(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions"
)
_DISTILBERT_HEAD = Head({"head.hidden": "pre_classifier"} | _OUTPUT, "seq_classif_dropout", "relu")
_ROBERTA_HEAD = Head(
    {"head.hidden": "classifier.dense", "head.output": "classifier.out_proj"}, drops_input=True
)

BERT = Architecture(
    paper="Devlin et al. 2019",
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
    paper="Sanh et al. 2019",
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
        "mlm": Head(word_head("vocab_transform", "vocab_layer_norm", "vocab_projector")),
    },
)


def _write_positions(config: Any) -> dict[str, Any]:
    """State positions that count from after the padding token, as RoBERTa's and MPNet's do."""
    rows = config.max_positions + config.position_offset
    return {"pad_token_id": config.padding_id, "max_position_embeddings": rows}


ROBERTA = dataclasses.replace(
    BERT,
    paper="Liu et al. 2019",
    class_name="Roberta",
    prefix="roberta.",
    defaults={"vocab_size": 50_265, "word_head_activation": "gelu"},
    stored_as={"lm_head.bias": ("lm_head.decoder.bias",)},
    output_table="lm_head.decoder.weight",
    heads={
        **BERT.heads,
        "classify": _ROBERTA_HEAD,
        "regress": _ROBERTA_HEAD,
        "mlm": Head(word_head("lm_head.dense", "lm_head.layer_norm", "lm_head")),
    },
    positions_follow_padding_id=True,
    write=_write_positions,
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    paper="Conneau et al. 2020",
    class_name="XLMRoberta",
    defaults={"word_head_activation": "gelu"},
)

CAMEMBERT = dataclasses.replace(XLM_ROBERTA, paper="Martin et al. 2020", class_name="Camembert")

_ELECTRA_HEAD = dataclasses.replace(_ROBERTA_HEAD, activation="gelu")
_GENERATOR = "generator_predictions"
ELECTRA = dataclasses.replace(
    BERT,
    paper="Clark et al. 2020",
    class_name="Electra",
    prefix="electra.",
    keys={**BERT.keys, "embedding_width": "embedding_size"},
    defaults={"width": 256, "heads": 4, "feed_forward_width": 1024, "embedding_width": 128}
    | {"word_head_activation": "gelu"},
    supported=SUPPORTED
    | {"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
    stored_as={},
    output_table="generator_lm_head.weight",
    modules={**BERT.modules, "encoder.embeddings.projection": "{base}embeddings_project"},
    heads={
        **BERT.heads,
        "classify": _ELECTRA_HEAD,
        "regress": _ELECTRA_HEAD,
        "choose": Head(
            {"head.hidden": "sequence_summary.summary"} | _OUTPUT, "summary_last_dropout", "gelu"
        ),
        "mlm": Head(
            word_head(f"{_GENERATOR}.dense", f"{_GENERATOR}.LayerNorm", "generator_lm_head")
        ),
    },
)


def _read_mpnet(values: Values) -> dict[str, Any]:
    """Count positions as RoBERTa does, but from the token 1, whatever pad_token_id says."""
    positions = values.get("max_position_embeddings", 512)
    return {"padding_id": 1, "position_offset": 2, "max_positions": positions - 2}


MPNET = dataclasses.replace(
    ROBERTA,
    paper="Song et al. 2020",
    class_name="MPNet",
    prefix="mpnet.",
    can_store_pooling=False,  # Its bias by distance would be in that block too.
    positions_follow_padding_id=False,
    keys={field: key for field, key in BERT.keys.items() if field != "token_types"},
    defaults={"vocab_size": 30_527, "token_types": 0, "word_head_activation": "gelu"}
    | {"positions": "relative", "absolute_positions": True},
    supported={"relative_attention_num_buckets": 32, "is_causal": False, "is_decoder": False},
    read=_read_mpnet,
    modules={"encoder.stack.distances": "{base}encoder.relative_attention_bias"}
    | _encoder_modules(
        "{base}encoder.layer.{layer}",
        {f"attention.{name}": f"attention.attn.{name[0]}" for name in PROJECTIONS}
        | {
            "attention_norm": "attention.LayerNorm",
            "feed_forward.up": "intermediate.dense",
            "feed_forward.down": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    ),
)
