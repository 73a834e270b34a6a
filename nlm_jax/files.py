"""Reading JSON with clear errors, and writing so that a crash leaves no half-written output."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nlm_jax.errors import NlmError

UNFINISHED = ".unfinished"
LOCK = ".lock"  # in a folder that a process is training in


def cache_folder() -> Path:
    """For what can be made or fetched again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nlm_jax"
    return Path(os.environ.get("NLM_CACHE") or usual).expanduser()


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, and move it to `path` once it is whole."""
    draft = path.with_name(f".{path.name}{UNFINISHED}")
    _remove(draft)
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
        if draft.is_dir():
            _remove(path)
        draft.replace(path)
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a NaN or an infinity, which JSON cannot hold, becomes null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False)


def _finite(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array
        return _finite(value.tolist())
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a file that holds one JSON object, or a list if that is the `kind`."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise NlmError(f"{path} is not valid JSON: {error}.\nRestore it from a copy.") from error
    if not isinstance(value, kind):
        wanted = "object" if kind is dict else "list"
        raise NlmError(f"{path} should hold a JSON {wanted}.\nRestore it from a copy.")
    return value


def check_format(path: Path, contents: dict[str, Any], newest: int) -> None:
    """Refuse a file of ours that a later release wrote."""
    version = contents.get("format_version")
    if not isinstance(version, int) or version > newest:
        raise NlmError(
            f"{path} has format_version {version}, and this release reads up to {newest}.\n"
            "Upgrade nlm-jax."
        )
