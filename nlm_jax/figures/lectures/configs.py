"""The config that a diagram is drawn from."""

from typing import Any, TypeVar

from nlm_jax.config.architecture import Family, NetworkConfig
from nlm_jax.config.presets import ALL_PRESETS, BY_FAMILY
from nlm_jax.errors import NlmError, listing
from nlm_jax.figures.lectures.subjects import name_of
from nlm_jax.hub.fetch import find_config

Config = TypeVar("Config", bound=NetworkConfig)


def config_of(model: Any, kind: type[Config], *families: Family) -> Config:
    """Of a preset or of any model, whose weights are not needed."""
    presets = {n: own for f in families for n, own in BY_FAMILY[f].items() if isinstance(own, kind)}
    if (name := name_of(model)) in presets:
        return presets[name]
    if name not in ALL_PRESETS:
        found = find_config(name)
        if found.family in families and isinstance(found.network, kind):
            return found.network
    raise NlmError(
        f"{name} is another kind of model.\n"
        f"Give one of the {' or '.join(families)} family, such as {listing(presets)}."
    )
