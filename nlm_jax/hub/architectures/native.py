"""Models that Transformers does not have. Their settings and weights keep our own names."""

import dataclasses
from typing import Any

from nlm_jax.config import architecture
from nlm_jax.config.architecture import Family, HeadConfig, NetworkConfig, TransformerConfig
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.architectures.table import Architecture, Head, Values

# These fields are no part of what a model computes, or are code.
NOT_STORED = (
    *architecture.OF_A_RUN,
    *architecture.OF_LEARNING,
    *(f"{part}_class" for part in architecture.REPLACEABLE),
)
NO_KEY = ("rotary_scaling", *NOT_STORED)  # The first is a table of its own.
OF_A_NORM = ("norm", "norm_epsilon", "norm_bias")
MODULE_CLASS = "module_class"  # the key that names a user's class
HEAD = "nlm_head"  # the key that describes a head which is not BERT's
OF_A_HEAD = ("activation", "pooling", "padding_id", "hidden", "output_bias", "hidden_bias")


def head_values(head: HeadConfig) -> dict[str, Any]:
    """State what a head computes, for config.json."""
    stated = {name: getattr(head, name) for name in OF_A_HEAD}
    if head.pooling == "mean_block":  # That has a key of its own.
        stated["pooling"] = "first"
    if not head.hidden:
        del stated["activation"], stated["hidden_bias"]
    if like := head.norm_like:
        stated["norm"] = {name: getattr(like, name) for name in OF_A_NORM}
    return {HEAD: stated}


def _read_head(values: Values, network: Any) -> dict[str, Any]:
    """Read what `head_values` wrote."""
    stated = values.get(HEAD) or {}
    fields = {name: stated[name] for name in OF_A_HEAD if name in stated}
    if "norm" in stated:
        like = network if isinstance(network, TransformerConfig) else None
        like = like or TransformerConfig(width=network.width, heads=1)
        fields["norm_like"] = dataclasses.replace(like, **stated["norm"])
    return fields


def _read(values: Values) -> dict[str, Any]:
    scaling = values.get("rotary_scaling")
    return {
        "rotary_scaling": architecture.RotaryScaling(**scaling) if scaling else None,
        "layer_types": tuple(values.get("layer_types") or ()),
        "rotary_layers": tuple(values.get("rotary_layers") or ()),
    }


def native(
    family: Family, class_name: str, network: type[NetworkConfig], task: str | None = None
) -> Architecture:
    return Architecture(
        family=family,
        network=network,
        task=task,
        class_name=class_name,
        keys={f.name: f.name for f in dataclasses.fields(network) if f.name not in NO_KEY},
        defaults={},
        modules={},
        also_read=(HEAD,),
        heads=dict.fromkeys(HEADS, Head({}, read=_read_head)) if family == "encoder" else {},
    )


def own_module(family: Family) -> Architecture:
    """Describe a user's module, of which we know only what it reads."""
    return dataclasses.replace(
        native(family, "NlmModule", NetworkConfig),
        keys={name: name for name in ("vocab_size", "max_positions", "start_id")},
        defaults={"layers": 0, "width": 0},
        also_read=(MODULE_CLASS,),
    )


def native_transformer(family: Family, class_name: str) -> Architecture:
    return dataclasses.replace(
        native(family, class_name, TransformerConfig),
        also_read=("rotary_scaling", HEAD),
        read=_read,
        write=lambda config: {"rotary_scaling": dataclasses.asdict(config)["rotary_scaling"]},
    )
