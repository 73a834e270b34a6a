"""BERT and its relatives."""

import dataclasses
from typing import Any

from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures import attention_fields as attention
from nlm_jax.hub.architectures import table
from nlm_jax.hub.architectures.attention_fields import GLOBAL, LOCAL
from nlm_jax.hub.architectures.table import Architecture, Head, Names, Values

SUPPORTED = {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False}
SUPPORTED |= {"add_cross_attention": False, "is_encoder_decoder": False}


def _modules(of_a_block: Names, layer: str = "{base}encoder.layer.{layer}") -> Names:
    return {
        "encoder.embeddings.tokens": "{base}embeddings.word_embeddings",
        "encoder.embeddings.positions": "{base}embeddings.position_embeddings",
        "encoder.embeddings.types": "{base}embeddings.token_type_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.LayerNorm",
    } | table.blocks("encoder.stack", layer, of_a_block)


def _word_head(transform: str, norm: str, bias: str) -> Names:
    return {"word_head.transform": transform, "word_head.norm": norm, "word_head": bias}


_FOR_TEXTS = ("classify", "regress", "choose")  # the tasks whose head reads one vector
_POOLER = {"head.hidden": "{base}pooler.dense"}
_OUTPUT = {"head.output": "classifier"}
_SPANS = {"head.output": "qa_outputs"}
_BERT_WORDS = _word_head(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions"
)
_BERT_BLOCK = {
    **table.projections("attention.{}", "self.query", "self.key", "self.value", "output.dense"),
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
BERT = Architecture(
    paper="Devlin et al. 2019",
    class_name="Bert",
    prefix="bert.",
    can_store_pooling=True,
    keys={
        **table.USUAL_KEYS,
        "norm_epsilon": "layer_norm_eps",
        "token_types": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    defaults={},
    supported=SUPPORTED,
    also_read=("classifier_dropout",),
    stored_as={"cls.predictions.bias": ("cls.predictions.decoder.bias",)},
    output_table="cls.predictions.decoder.weight",
    modules=_modules(_BERT_BLOCK),
    heads={
        **dict.fromkeys(_FOR_TEXTS, Head(_POOLER | _OUTPUT)),
        "tag": Head(_OUTPUT),
        "answer": Head(_SPANS, None),
        "mlm": Head(_BERT_WORDS | _POOLER | {"head.output": "cls.seq_relationship"}),
    },
)

_DISTILBERT_HEAD = Head({"head.hidden": "pre_classifier"} | _OUTPUT, "seq_classif_dropout", "relu")
_DISTILBERT_BLOCK = table.projections("attention.{}_lin", "q", "k", "v", "out") | {
    "attention_norm": "sa_layer_norm",
    "feed_forward.up": "ffn.lin1",
    "feed_forward.down": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}
DISTILBERT = Architecture(
    paper="Sanh et al. 2019",
    class_name="DistilBert",
    prefix="distilbert.",
    can_store_pooling=True,
    keys={
        **table.USUAL_KEYS,
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "feed_forward_width": "hidden_dim",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    defaults={"layers": 6, "token_types": 0},
    supported=SUPPORTED,
    aliases={"hidden_size": "dim", "num_attention_heads": "n_heads"}
    | {"num_hidden_layers": "n_layers"},
    also_read=("seq_classif_dropout", "qa_dropout"),
    output_table="vocab_projector.weight",
    modules=_modules(_DISTILBERT_BLOCK, "{base}transformer.layer.{layer}"),
    heads={
        **dict.fromkeys(_FOR_TEXTS, _DISTILBERT_HEAD),
        "tag": Head(_OUTPUT, "dropout"),
        "answer": Head(_SPANS, "qa_dropout"),
        "mlm": Head(_word_head("vocab_transform", "vocab_layer_norm", "vocab_projector")),
    },
)


def _read_positions(values: Values, padding_id: int) -> dict[str, Any]:
    """Read positions that count from after the padding token, as RoBERTa's and MPNet's do."""
    offset = padding_id + 1
    rows = values.get("max_position_embeddings") or 512
    return {"padding_id": padding_id, "position_offset": offset, "max_positions": rows - offset}


def _write_positions(config: Any) -> dict[str, Any]:
    rows = config.max_positions + config.position_offset
    return {"pad_token_id": config.padding_id, "max_position_embeddings": rows}


_ROBERTA_HEAD = Head(
    {"head.hidden": "classifier.dense", "head.output": "classifier.out_proj"}, drops_input=True
)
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
        **dict.fromkeys(("classify", "regress"), _ROBERTA_HEAD),
        "mlm": Head(_word_head("lm_head.dense", "lm_head.layer_norm", "lm_head")),
    },
    read=lambda values: _read_positions(values, values.get("pad_token_id", 1) or 0),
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
        **dict.fromkeys(("classify", "regress"), _ELECTRA_HEAD),
        "choose": Head(
            {"head.hidden": "sequence_summary.summary"} | _OUTPUT, "summary_last_dropout", "gelu"
        ),
        "mlm": Head(
            _word_head(f"{_GENERATOR}.dense", f"{_GENERATOR}.LayerNorm", "generator_lm_head")
        ),
    },
)

_MPNET_BLOCK = _BERT_BLOCK | table.projections("attention.attn.{}", "q", "k", "v", "o")
MPNET = dataclasses.replace(
    ROBERTA,
    paper="Song et al. 2020",
    class_name="MPNet",
    prefix="mpnet.",
    can_store_pooling=False,  # Its bias by distance would be in that block too.
    keys=table.without(BERT.keys, "token_types"),
    defaults={"vocab_size": 30_527, "token_types": 0, "word_head_activation": "gelu"}
    | {"positions": "relative", "absolute_positions": True},
    supported={"relative_attention_num_buckets": 32, "is_causal": False, "is_decoder": False},
    read=lambda values: _read_positions(values, 1),  # whatever pad_token_id says
    modules={"encoder.stack.distances": "{base}encoder.relative_attention_bias"}
    | _modules(_MPNET_BLOCK | {"attention_norm": "attention.LayerNorm"}),
)

_AS_PUBLISHED = {"share_att_key": True, "norm_rel_ebd": "layer_norm"}


def _read_deberta(values: Values) -> dict[str, Any]:
    width = values.get("hidden_size", 1536)
    terms = values.get("pos_att_type") or []
    terms = {term.strip() for term in terms.lower().split("|")} if isinstance(terms, str) else terms
    head_width = width // values.get("num_attention_heads", 24)
    # These may be stated only as what they are anyway.
    sizes = dict.fromkeys(("embedding_size", "pooler_hidden_size"), width)
    sizes["attention_head_size"] = head_width
    wrong = [key for key, size in sizes.items() if values.get(key, size) != size]
    has_absolute = values.get("position_biased_input", True)
    fields = {"score_width": (1 + len({"c2p", "p2c"} & {*terms})) * head_width}
    if not (values.get("relative_attention") and terms):
        fields["positions"] = "learned" if has_absolute else "none"
    else:
        wrong += [key for key, value in _AS_PUBLISHED.items() if values.get(key) != value]
        if {*terms} != {"c2p", "p2c"}:
            wrong.append("pos_att_type")
        if (buckets := values.get("position_buckets", -1)) < 2:
            wrong.append("position_buckets")
        longest = values.get("max_relative_positions", -1)
        longest = longest if longest > 0 else values.get("max_position_embeddings", 512)
        if longest - 1 <= buckets // 2:
            wrong.append("max_relative_positions")
        fields |= {"positions": "disentangled", "absolute_positions": has_absolute}
        fields |= {"relative_buckets": buckets, "relative_distance": longest}
    if wrong:
        raise NlmError(f"{wrong[0]} is {values.get(wrong[0])!r}, which is not supported.")
    return fields


def _write_deberta(config: Any) -> dict[str, Any]:
    """State the kinds of position that the model has."""
    values = {"position_biased_input": config.has_last_position, "pooler_hidden_size": config.width}
    if config.positions == "disentangled":
        values["position_buckets"] = config.relative_buckets
        values["max_relative_positions"] = config.relative_distance
        values |= _AS_PUBLISHED | {"relative_attention": True, "pos_att_type": "p2c|c2p"}
    return values


def _read_pooler(values: Values, _network: Any) -> dict[str, Any]:
    activation = table.activation_in(values, "pooler_hidden_act", "gelu")
    return {"activation": activation, "input_dropout": values.get("pooler_dropout", 0.0)}


_DEBERTA_HEAD = Head({"head.hidden": "pooler.dense"} | _OUTPUT, "cls_dropout", read=_read_pooler)
_DEBERTA_BLOCK = _BERT_BLOCK | table.projections(
    "attention.{}", "self.query_proj", "self.key_proj", "self.value_proj", "output.dense"
)
# DeBERTa-v2, whose architecture version 3 has too, is BERT's block with disentangled scores.
DEBERTA: Architecture = dataclasses.replace(
    BERT,
    paper="He et al. 2021",
    class_name="DebertaV2",
    prefix="deberta.",
    defaults={"vocab_size": 128_100, "layers": 24, "width": 1536, "heads": 24}
    | {"feed_forward_width": 6144, "norm_epsilon": 1e-7, "token_types": 0},
    supported={"conv_kernel_size": 0, "is_causal": False, "is_decoder": False},
    also_read=(
        *_AS_PUBLISHED,
        *("relative_attention", "pos_att_type", "position_buckets", "max_relative_positions"),
        *("position_biased_input", "embedding_size", "attention_head_size"),
        *("cls_dropout", "legacy"),
    ),
    read=_read_deberta,
    write=_write_deberta,
    variant=lambda values: None if values.get("legacy", True) else _WITH_NEWER_NAMES,
    modules={
        **_modules(_DEBERTA_BLOCK),
        "encoder.stack.distances": "{base}encoder.rel_embeddings",
        "encoder.stack.distance_norm": "{base}encoder.LayerNorm",
    },
    heads=BERT.heads | dict.fromkeys(_FOR_TEXTS, _DEBERTA_HEAD) | {"mlm": Head(_BERT_WORDS)},
)
_NEWER = "lm_predictions.lm_head"
_NEWER_WORDS = Head(_word_head(f"{_NEWER}.dense", f"{_NEWER}.LayerNorm", _NEWER))
_WITH_NEWER_NAMES: Architecture = dataclasses.replace(
    DEBERTA, heads=DEBERTA.heads | {"mlm": _NEWER_WORDS}
)


def _read_modernbert(values: Values) -> dict[str, Any]:
    every = values.get("global_attn_every_n_layers", 3)
    layers = values.get("num_hidden_layers", 22)
    kinds = values.get("layer_types") or [LOCAL if n % every else GLOBAL for n in range(layers)]
    reach = values.get("sliding_window") or values.get("local_attention", 128) // 2  # on each side
    bases = values.get("local_rope_theta", 10_000), values.get("global_rope_theta", 160_000)
    fields = {"word_head_activation": table.activation_in(values, "classifier_activation", "gelu")}
    return attention.read_local_and_global(values, kinds, reach + 1, bases) | fields


def _write_modernbert(config: Any) -> dict[str, Any]:
    activation = table.THEIR_ACTIVATIONS[config.word_head_activation or config.activation]
    values = {"local_attention": 2 * ((config.window or 65) - 1), "pad_token_id": 0}
    return attention.write_local_and_global(config) | values | {"classifier_activation": activation}


def _read_modernbert_head(values: Values, network: Any) -> dict[str, Any]:
    """Read a task's head, which begins as the one for masks does."""
    return {
        "activation": network.word_head_activation,
        "hidden_bias": network.word_head_bias,
        "norm_like": network,
        "pooling": "mean" if values.get("classifier_pooling") == "mean" else "first",
    }


_MODERNBERT_HEAD = Head(
    {"head.hidden": "head.dense", "head.norm": "head.norm"} | _OUTPUT, read=_read_modernbert_head
)
_MODERNBERT_BLOCK = table.projections("attn.{}", "Wqkv", "Wqkv", "Wqkv", "Wo") | {
    "attention_norm": "attn_norm",
    "feed_forward.gate": "mlp.Wi",
    "feed_forward.up": "mlp.Wi",
    "feed_forward.down": "mlp.Wo",
    "feed_forward_norm": "mlp_norm",
}
# ModernBERT is an encoder with Llama's ideas, whose layers are mostly local.
MODERNBERT = Architecture(
    paper="Warner et al. 2024",
    class_name="ModernBert",
    prefix="model.",
    keys={
        **table.USUAL_KEYS,
        "biases": "attention_bias",
        "activation": "hidden_activation",
        "word_head_bias": "classifier_bias",
        "norm_epsilon": "norm_eps",
        "norm_bias": "norm_bias",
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
    read=_read_modernbert,
    write=_write_modernbert,
    absent=("{base}layers.0.attn_norm.weight", "{base}layers.0.attn_norm.bias"),
    modules={
        "encoder.embeddings.tokens": "{base}embeddings.tok_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.norm",
        "encoder.stack.final_norm": "{base}final_norm",
        **table.blocks("encoder.stack", "{base}layers.{layer}", _MODERNBERT_BLOCK),
    },
    heads=dict.fromkeys((*_FOR_TEXTS, "tag", "answer"), _MODERNBERT_HEAD)
    | {"mlm": Head(_word_head("head.dense", "head.norm", "decoder"))},
)
