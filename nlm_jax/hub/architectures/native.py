"""Models that Transformers does not have. Their settings and weights keep our own names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.architecture import (
    OF_A_RUN,
    REPLACEABLE,
    Family,
    NetworkConfig,
    RotaryScaling,
    TransformerConfig,
)
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.architectures.table import Architecture, Head

# The first is a table of its own, and the classes are code.
NO_KEY = ("rotary_scaling", *OF_A_RUN, *(f"{part}_class" for part in REPLACEABLE))


def _read(values: Mapping[str, Any]) -> dict[str, Any]:
    scaling = values.get("rotary_scaling")
    return {
        "rotary_scaling": RotaryScaling(**scaling) if scaling else None,
        "layer_types": tuple(values.get("layer_types") or ()),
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
        heads=dict.fromkeys(HEADS, Head({})) if family == "encoder" else {},
    )


def native_transformer(family: Family, class_name: str) -> Architecture:
    return dataclasses.replace(
        native(family, class_name, TransformerConfig),
        also_read=("rotary_scaling",),
        read=_read,
        write=lambda config: {"rotary_scaling": dataclasses.asdict(config)["rotary_scaling"]},
    )
