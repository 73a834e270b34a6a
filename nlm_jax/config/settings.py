"""Dotted settings such as `optim.lr`, from a file, flags or Python, checked and applied."""

import dataclasses
import functools
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter

from nlm_jax.config.run import NO_OVERRIDES, RunConfig, SwitchOrNames, Weights
from nlm_jax.errors import NlmError, suggestion

Settings = Mapping[str, Any]

KEYS: dict[str, Any] = {
    f"{section.name}.{field.name}": field.type
    for section in dataclasses.fields(RunConfig)
    if dataclasses.is_dataclass(section.type)
    for field in dataclasses.fields(section.type)
}
CODE = tuple(f"code.{part}" for part in NO_OVERRIDES._fields)  # stored beside the keys
OPTIMIZER = "optim.name"
# These have defaults, and yet are left to the task unless they are given.
OF_A_RECIPE = (OPTIMIZER, "optim.warmup", "optim.weight_decay")


def apply(config: RunConfig, settings: Settings, where: str = "") -> RunConfig:
    """Return the config with each key set, refusing unknown keys and unfit values."""
    for key, value in flatten(settings).items():
        if key not in KEYS:
            raise NlmError(f"{where}{key} is not a known setting. {_nearest_key(key)}")
        try:
            value = converted(value, KEYS[key])
        except ValueError:
            message = f"{where}{key} is {reprlib.repr(value)}, but must be {_wording(KEYS[key])}."
            raise NlmError(message) from None
        section, name = key.split(".")
        changed = dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{section: changed}, given=config.given | {key})
    return config


def flatten(settings: Settings) -> dict[str, Any]:
    """Turn {"optim": {"lr": 1}} into {"optim.lr": 1}. Keys that are dotted already stay."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and "." not in key:
            flat.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat


def given(arguments: Settings) -> dict[str, Any]:
    """The arguments that were not left out."""
    return {key: value for key, value in arguments.items() if value is not None}


def as_tables(config: RunConfig) -> dict[str, Any]:
    tables = dataclasses.asdict(dataclasses.replace(config, code=NO_OVERRIDES))
    del tables["given"]
    return tables | {"code": given(config.code.names())}


def as_settings(config: RunConfig) -> dict[str, Any]:
    return flatten(as_tables(config))


def automatic_settings(config: RunConfig) -> list[str]:
    """The keys whose values are left to be worked out."""
    unset = set(OF_A_RECIPE) - config.given
    return [key for key, value in as_settings(config).items() if value is None or key in unset]


def stated_settings(config: RunConfig) -> set[str]:
    """The keys that ask for something other than the default."""
    unset = as_settings(RunConfig(config.task))
    stated = {key for key, value in as_settings(config).items() if value != unset.get(key)}
    # Having no class weights suits every task.
    return stated - {"train.class_weights"} if config.train.class_weights == "none" else stated


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Split each KEY=VALUE. Values stay text here: a key's own type says how to read it."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise NlmError(f"--set {assignment} has no value.\nWrite --set KEY=VALUE.")
        settings[key.strip()] = value
    return settings


def _nearest_key(key: str) -> str:
    same_name = [known for known in KEYS if known.split(".")[1] == key.rpartition(".")[2]]
    return f"Did you mean {same_name[0]}?" if same_name else suggestion(key, KEYS)


def converted(value: Any, kind: Any) -> Any:
    """The value as the annotation `kind` asks, or a ValueError. --set gives a table as TOML."""
    if isinstance(value, str) and value == "auto" and NoneType in get_args(kind):
        return None
    if kind == SwitchOrNames and isinstance(value, str) and value.lower() not in ("true", "false"):
        kind = tuple[str, ...]
    is_optional_list = [*map(get_origin, get_args(kind))] == [tuple, None]
    is_list = get_origin(kind) is tuple or (value is not None and is_optional_list)
    openers = "[" * is_list + "{" * _takes_a_table(kind) + "[{" * (Weights in get_args(kind))
    if isinstance(value, str) and value.startswith(tuple(openers)):
        value = tomllib.loads(f"value = {value}")["value"]
    if is_list and not isinstance(value, list | tuple):
        value = [value]
    return validator(kind).validate_python(_as_typed(value))


validator = functools.cache(TypeAdapter)


def _takes_a_table(kind: Any) -> bool:
    return get_origin(kind) is dict or any(map(_takes_a_table, get_args(kind)))


def _as_typed(value: Any) -> Any:
    """Numbers and paths as text, so that Python's values are read just as --set's are."""
    if isinstance(value, Mapping):
        return {str(name): _as_typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_typed, value))
    return str(value) if isinstance(value, Real | Path) else value


def _wording(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(map(_wording, arguments))
    if origin is Annotated:
        return str(arguments[1].description)
    if origin is tuple and get_origin(arguments[0]) is Literal:
        return f"one or a list of {_wording(arguments[0])}"
    if origin is Literal:
        *others, last = arguments
        return f"{', '.join(others)} or {last}" if others else last
    return {
        NoneType: "auto",
        bool: "true or false",
        str: "a name or a path",
        tuple: "a name or a list of names",
        dict: "a table of numbers above 0, such as {spam = 3, ham = 1}",
    }[origin or kind]
