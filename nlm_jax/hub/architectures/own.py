"""Models that Transformers does not have. Their settings and weights keep our own names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.architecture import Family, RotaryScaling, TransformerConfig
from nlm_jax.hub.architectures.table import HEAD_CLASSES, Architecture, Head

FIELDS = [field.name for field in dataclasses.fields(TransformerConfig)]
# The first is a table of its own, the second is code, and the rest are of a run.
NO_KEY = ("rotary_scaling", "attention", "precision", "attention_kernel", "rematerialize")


def _read(values: Mapping[str, Any]) -> dict[str, Any]:
    scaling = values.get("rotary_scaling")
    return {"rotary_scaling": RotaryScaling(**scaling) if scaling else None}


def own(family: Family, class_name: str) -> Architecture:
    return Architecture(
        family=family,
        class_name=class_name,
        keys={field: field for field in FIELDS if field not in NO_KEY},
        defaults={},
        read=_read,
        write=lambda config: {"rotary_scaling": dataclasses.asdict(config)["rotary_scaling"]},
        modules={},
        heads=dict.fromkeys(HEAD_CLASSES, Head({})) if family == "encoder" else {},
    )
