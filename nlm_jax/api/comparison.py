"""`nlm compare`: how some runs differ, and how they went."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.config.settings import CODE, KEYS, flatten
from nlm_jax.errors import NlmError
from nlm_jax.files import read_json, user_path, write_text
from nlm_jax.outputs.replacing import output_file
from nlm_jax.training.run_folder import RunFolder


def compare(
    paths: Sequence[Path], out: Path | None, overwrite: bool = False
) -> list[dict[str, Any]]:
    """For each run, finished or not: the `settings` that not all share, and its `results`."""
    given = [user_path(path) for path in paths]
    folders = [path for path in given if not path.is_file()] or given  # a glob finds sweep.json too
    runs = [RunFolder(run).fetched(with_model=False) for run in _with_sweeps_opened(folders)]
    configs = []
    for run in runs:
        if (stored := run.stored_config() if run.path.is_dir() else None) is None:
            raise NlmError(f"{run.name} is not a run folder.\nGive the --out of nlm train.")
        configs.append(dict.fromkeys(CODE, "none") | flatten(stored))
    # A key that an earlier release lacked has no value, which is no difference.
    differing = [
        key
        for key in ("task", *CODE, *KEYS)
        if len({repr(c[key]) for c in configs if key in c}) > 1
    ]
    places = [Path(run.name).resolve() for run in runs]
    common = os.path.commonpath([place.parent for place in places])
    rows: list[dict[str, Any]] = [
        {
            "run": str(place.relative_to(common)),
            "settings": {key: config.get(key) for key in differing},
            "results": _numbers(read_json(run.results)) if run.results.exists() else {},
        }
        for run, place, config in zip(runs, places, configs, strict=True)
    ]
    for row, run in zip(rows, runs, strict=True):
        if not run.results.exists():
            step = max((line["step"] for line in run.logged()), default=0)
            console.warn(
                f"{row['run']} is unfinished, with no results yet. It logged step {step:,}."
            )
    if out:
        from nlm_jax.report.runs import render_comparison  # Matplotlib is slow to import

        logs = {row["run"]: run.logged() for row, run in zip(rows, runs, strict=True)}
        metrics = dict.fromkeys(["loss", *(str(config["train.metric"]) for config in configs)])
        with output_file(out, [".html"], overwrite):
            write_text(out, render_comparison(rows, logs, list(metrics)))
    return rows


def _with_sweeps_opened(folders: Sequence[Path]) -> list[Path]:
    def runs_in(folder: Path) -> list[Path]:
        is_run = (folder / "config.json").exists()
        return [] if is_run else sorted(config.parent for config in folder.glob("*=*/config.json"))

    return list(dict.fromkeys(run for folder in folders for run in runs_in(folder) or [folder]))


def _numbers(results: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in results.items() if isinstance(value, int | float)}
