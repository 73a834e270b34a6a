"""What the diagrams share: a config to draw, and the boxes of its parts."""

from itertools import pairwise
from typing import Any, TypeVar

from nlm_jax.config.architecture import Family, NetworkConfig
from nlm_jax.config.presets import ALL_PRESETS, BY_FAMILY
from nlm_jax.errors import NlmError, listing
from nlm_jax.figures.boxes import Box, Wire, column, framed, label, wired
from nlm_jax.figures.lectures.subjects import name_of
from nlm_jax.hub.fetch import find_config

Config = TypeVar("Config", bound=NetworkConfig)


def config_of(model: Any, kind: type[Config], family: Family) -> Config:
    """Of a preset or of any model, whose weights are not needed."""
    presets = {name: own for name, own in BY_FAMILY[family].items() if isinstance(own, kind)}
    if (name := name_of(model)) in presets:
        return presets[name]
    if name not in ALL_PRESETS:
        found = find_config(name)
        if found.family == family and isinstance(found.network, kind):
            return found.network
    raise NlmError(f"{name} is another kind of model.\nGive one such as {listing(presets)}.")


def part(name: str, colour: str, detail: str = "", width: float = 0) -> Box:
    lines = [label(name), *[label(detail, 10.5, "#555555")] * bool(detail)]
    return framed(column(*lines, gap=0), colour, width, pad=5)


def upwards(*parts: Box, gap: float = 16) -> Box:
    """Each feeds the next, from the bottom of the page."""
    return wired(column(*reversed(parts), gap=gap), (Wire(*ends) for ends in pairwise(parts)))
