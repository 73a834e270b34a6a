"""DeBERTa-v2, whose architecture version 3 has too: BERT's block with disentangled scores."""

import dataclasses
from typing import Any

from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures.encoders import BERT, word_head
from nlm_jax.hub.architectures.table import Architecture, Head, Values, activation_in, blocks

_AS_PUBLISHED = {"share_att_key": True, "norm_rel_ebd": "layer_norm"}


def _read(values: Values) -> dict[str, Any]:
    width = values.get("hidden_size", 1536)
    terms = values.get("pos_att_type") or []
    terms = {term.strip() for term in terms.lower().split("|")} if isinstance(terms, str) else terms
    head_width = width // values.get("num_attention_heads", 24)
    # These may be stated only as what they are anyway.
    sizes = {
        "embedding_size": width,
        "pooler_hidden_size": width,
        "attention_head_size": head_width,
    }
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


def _write(config: Any) -> dict[str, Any]:
    """State the kinds of position that the model has."""
    values = {"position_biased_input": config.has_last_position, "pooler_hidden_size": config.width}
    if config.positions != "disentangled":
        return values
    sizes = {
        "position_buckets": config.relative_buckets,
        "max_relative_positions": config.relative_distance,
    }
    return values | sizes | _AS_PUBLISHED | {"relative_attention": True, "pos_att_type": "p2c|c2p"}


def _read_pooler(values: Values, _network: Any) -> dict[str, Any]:
    activation = activation_in(values, "pooler_hidden_act", "gelu")
    return {"activation": activation, "input_dropout": values.get("pooler_dropout", 0.0)}


_POOLER = Head(
    {"head.hidden": "pooler.dense", "head.output": "classifier"}, "cls_dropout", read=_read_pooler
)
_OLDER, _NEWER = "cls.predictions", "lm_predictions.lm_head"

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
        *(
            "position_biased_input",
            "embedding_size",
            "attention_head_size",
            "cls_dropout",
            "legacy",
        ),
    ),
    read=_read,
    write=_write,
    variant=lambda values: None if values.get("legacy", True) else _WITH_NEWER_NAMES,
    modules={
        **BERT.modules,
        "encoder.stack.distances": "{base}encoder.rel_embeddings",
        "encoder.stack.distance_norm": "{base}encoder.LayerNorm",
    }
    | blocks(
        "encoder.stack",
        "{base}encoder.layer.{layer}",
        {f"attention.{name}": f"attention.self.{name}_proj" for name in ("query", "key", "value")},
    ),
    heads={
        **BERT.heads,
        **dict.fromkeys(("classify", "regress", "choose"), _POOLER),
        "mlm": Head(
            word_head(f"{_OLDER}.transform.dense", f"{_OLDER}.transform.LayerNorm", _OLDER)
        ),
    },
)

_WITH_NEWER_NAMES: Architecture = dataclasses.replace(
    DEBERTA,
    heads={
        **DEBERTA.heads,
        "mlm": Head(word_head(f"{_NEWER}.dense", f"{_NEWER}.LayerNorm", _NEWER)),
    },
)
