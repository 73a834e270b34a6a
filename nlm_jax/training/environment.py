"""What a run was made with, for whoever reads its folder later."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import jax
from jax.sharding import Mesh

PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


def environment(mesh: Mesh) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    devices = {
        "count": mesh.size,
        "kind": jax.devices()[0].device_kind,
        "hosts": jax.process_count(),
    }
    return {"versions": versions, "devices": devices, "git_commit": _commit()}


def _commit() -> str | None:
    """Of the working folder, with -dirty after it if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=10
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None
