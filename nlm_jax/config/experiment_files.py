"""Experiments as TOML files, and the sweeps in them."""

import os
import tomllib
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import KEYS, Settings, apply, as_settings, converted, flatten
from nlm_jax.errors import NlmError
from nlm_jax.files import user_path

BACKSLASH = 'Between double quotes a backslash is an escape, so write a path as "data/train.csv".'


def read_experiment(path: Path, data_root: Path | None = None) -> RunConfig:
    """Read a TOML file, whose paths are relative to `data_root`, NLM_DATA or the working folder."""
    config, points = _read_toml(path, data_root)
    if any(points):
        raise NlmError(f"{path} is a sweep of several runs.\nRun them with: nlm sweep {path}")
    return config


def read_sweep(path: Path, data_root: Path | None = None) -> tuple[RunConfig, list[Settings]]:
    """Return an experiment, and the settings of each run that its `sweep` table stands for."""
    config, points = _read_toml(path, data_root)
    if not any(points):
        raise NlmError(f"{path} has no sweep.\nAdd a [sweep] table, with train.seed = [0, 1, 2].")
    return config, points


def _read_toml(path: Path, data_root: Path | None) -> tuple[RunConfig, list[Settings]]:
    tables = _tables_in(path)
    swept = tables.pop("sweep") if isinstance(tables.get("sweep"), dict) else {}
    settings = flatten(tables)
    root = data_root or Path(os.environ.get("NLM_DATA", ""))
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

    points = [{key: placed(key, v) for key, v in point.items()} for point in _points(path, swept)]
    return apply(config, {key: placed(key, value) for key, value in settings.items()}), [*points]


def _points(path: Path, swept: dict[str, Any]) -> list[dict[str, Any]]:
    """Combine each variant's settings with every combination of the values in the lists."""
    variants = swept.pop("variants", [{}])
    grid = flatten(swept)
    points = []
    if not (isinstance(variants, list) and {*map(type, variants)} == {dict}):
        raise NlmError(f"{path}: the variants are not tables.\nHead each with [[sweep.variants]].")
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise NlmError(f"{path}: the sweep's {key} is not a list.\nWrite its values in [ ].")
    for variant in map(flatten, variants):
        if both := variant.keys() & grid.keys():
            raise NlmError(f"{path}: {min(both)} is in a variant and the grid.\nKeep one of them.")
        lists = {key: [v] if _is_one_value(key, v) else v for key, v in variant.items()} | grid
        points += [dict(zip(lists, each, strict=True)) for each in product(*lists.values())]
    return points


def _is_one_value(key: str, value: Any) -> bool:
    """Return whether it is a single value, as a list is for a key such as data.weights."""
    with suppress(KeyError, ValueError):
        converted(value, KEYS[key])
        return True
    return not (isinstance(value, list) and value)


def _tables_in(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise NlmError(f"{path} does not exist.\nCheck the experiment file's path.") from None
    except UnicodeDecodeError:
        raise NlmError(f"{path} is not in UTF-8, as TOML must be.\nSave it as UTF-8.") from None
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
