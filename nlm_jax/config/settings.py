"""Dotted keys such as `optim.lr`, from TOML, flags or Python, checked and applied to a config."""

import dataclasses
import os
import re
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from nlm_jax.config.run import NO_CODE, RunConfig, Source
from nlm_jax.errors import NlmError, suggestion
from nlm_jax.files import user_path

Settings = Mapping[str, Any]

KEYS: dict[str, Any] = {
    f"{section.name}.{field.name}": field.type
    for section in dataclasses.fields(RunConfig)
    if dataclasses.is_dataclass(section.type)
    for field in dataclasses.fields(section.type)
}
CODE = tuple(f"code.{part}" for part in NO_CODE._fields)  # stored beside the keys
BACKSLASH = 'Between double quotes a backslash is an escape, so write a path as "data/train.csv".'


def apply(config: RunConfig, settings: Settings, where: str = "") -> RunConfig:
    """Return the config with each key set, refusing unknown keys and unfit values."""
    for key, value in flatten(settings).items():
        if key not in KEYS:
            raise NlmError(f"{where}{key} is not a known key. {_nearest_key(key)}")
        try:
            value = _convert(value, KEYS[key])
        except ValueError:
            message = f"{where}{key} is {reprlib.repr(value)}, but must be {_wording(KEYS[key])}."
            raise NlmError(message) from None
        section, name = key.split(".")
        changed = dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{section: changed})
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
    tables = dataclasses.asdict(dataclasses.replace(config, code=NO_CODE))
    return tables | {"code": given(config.code.names())}


def as_settings(config: RunConfig) -> dict[str, Any]:
    return flatten(as_tables(config))


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Split each KEY=VALUE. Values stay text here: a key's own type says how to read it."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise NlmError(f"--set {assignment} has no value.\nWrite --set KEY=VALUE.")
        settings[key.strip()] = value
    return settings


def read_experiment(path: Path, data_root: Path | None = None) -> RunConfig:
    """Read a TOML file, whose paths are relative to `data_root`, NLM_DATA or the working folder."""
    config, grid = _read_toml(path, data_root)
    if grid:
        raise NlmError(f"{path} is a sweep of several runs.\nRun them with: nlm sweep {path}")
    return config


def read_sweep(path: Path, data_root: Path | None = None) -> tuple[RunConfig, dict[str, list[Any]]]:
    """An experiment, and the values that its `sweep` table gives each of some keys."""
    config, grid = _read_toml(path, data_root)
    if not grid:
        raise NlmError(f"{path} has no sweep.\nAdd a [sweep] table, with train.seed = [0, 1, 2].")
    return config, grid


def _read_toml(path: Path, data_root: Path | None) -> tuple[RunConfig, dict[str, list[Any]]]:
    tables = _tables_in(path)
    swept = tables.pop("sweep") if isinstance(tables.get("sweep"), dict) else {}
    settings, root = flatten(tables), data_root or Path(os.environ.get("NLM_DATA", ""))
    if "task" not in settings:
        raise NlmError(f'{path} names no task.\nStart it with a line such as task = "classify".')
    config = RunConfig(task=str(settings.pop("task")))

    def placed(key: str, value: Any) -> Any:
        value = as_settings(apply(config, {key: value}, where=f"{path}: "))[key]
        is_data = key in ("data.train", "data.eval")
        if not value or not (is_data or key in ("model.name", "tokenizer.name")):
            return value
        if any(control in "".join(value) for control in "\b\t\n\f\r"):
            raise NlmError(f"{path}: {key} is {value!r}, with a control character.\n{BACKSLASH}")
        return _under(root, value) if is_data or _under(root, value).is_dir() else value

    grid = {}
    for key, values in flatten(swept).items():
        if not (isinstance(values, list) and values):
            raise NlmError(f"{path}: the sweep's {key} is not a list.\nWrite its values in [ ].")
        grid[key] = [placed(key, value) for value in values]
    return apply(config, {key: placed(key, value) for key, value in settings.items()}), grid


def _tables_in(path: Path) -> dict[str, Any]:
    """TOML is UTF-8, but Notepad and PowerShell save it in other ways too."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        raise NlmError(f"{path} does not exist.\nCheck the experiment file's path.") from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", "replace")
    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", text))
    except (ValueError, RecursionError) as error:
        remedy = BACKSLASH if "\\" in text else "Mend it."
        raise NlmError(f"{path} is not valid TOML: {error}.\n{remedy}") from error


def _under(root: Path, source: Source) -> Any:
    if not isinstance(source, str):
        return [_under(root, path) for path in source]
    if source.startswith(("tfds:", "hf://")):
        return source
    written, from_windows = (root / user_path(p) for p in (source, source.replace("\\", "/")))
    return written if os.path.lexists(written) else from_windows


def _nearest_key(key: str) -> str:
    same_name = [known for known in KEYS if known.split(".")[1] == key.rpartition(".")[2]]
    return f"Did you mean {same_name[0]}?" if same_name else suggestion(key, KEYS)


def _convert(value: Any, kind: Any) -> Any:
    """Return the value as the annotation `kind` asks, or raise ValueError."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if NoneType in arguments and value in (None, "auto"):
            return None
        for option in arguments:
            with suppress(ValueError):
                return _convert(value, option)
    elif origin is Annotated:
        number = _convert(value, arguments[0])
        if arguments[1].low <= number < arguments[1].high:
            return number
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, str) and value.startswith("["):
            value = _toml_value(value)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, arguments[0]) for item in items)
    elif origin is dict:
        table = _toml_value(value) if isinstance(value, str) else value
        if isinstance(table, Mapping):
            return {str(name): _convert(item, arguments[1]) for name, item in table.items()}
    else:
        return _convert_scalar(value, kind)
    raise ValueError(value)


def _convert_scalar(value: Any, kind: type) -> Any:
    accepted: dict[type, Any] = {int: Integral | str, float: Real | str, str: str | int | Path}
    if kind is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if isinstance(value, accepted.get(kind, ())) and not isinstance(value, bool):
        return kind(value)
    raise ValueError(value)


def _toml_value(text: str) -> Any:
    return tomllib.loads(f"value = {text}")["value"]


def _wording(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(map(_wording, arguments))
    if origin is Annotated:
        return str(arguments[1].wording)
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
