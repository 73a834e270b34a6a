"""Measured results. Only `record` writes the JSON files here."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nlm_jax import __version__
from nlm_jax.files import read_json, write_json


def record(name: str | Path, result: dict[str, Any], peers: Sequence[str] = ()) -> None:
    """Write a result with the hardware and the versions that gave it, by name or to a path."""
    versions = {"nlm-jax": __version__} | {name: version(name) for name in ("jax", "flax", *peers)}
    machine = {"cpu": cpu(), "cores": os.cpu_count(), "python": platform.python_version()}
    path = name if isinstance(name, Path) else Path(__file__).with_name(f"{name}.json")
    write_json(path, result | {"machine": machine, "versions": versions})
    print(f"Recorded in {path}")


def recorded(name: str) -> dict[str, Any]:
    """What has been written under a name, if anything."""
    path = Path(__file__).with_name(f"{name}.json")
    return read_json(path) if path.exists() else {}


def cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text(encoding="utf-8") if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in text]
    return ", ".join([name[1] if name else platform.processor(), *features])
