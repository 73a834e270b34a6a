"""`nlm sweep`: a run for each variant and each combination of values, and means over seeds."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nlm_jax import console
from nlm_jax.api.comparison import SEED, mark_unlike_rows, warn_of_unlike_losses, with_bits_per_byte
from nlm_jax.api.train import train_config
from nlm_jax.config.experiment_files import read_sweep
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_settings, flatten
from nlm_jax.errors import Diverged, NlmError
from nlm_jax.files import to_json, user_path
from nlm_jax.planning.defaults import check_settings
from nlm_jax.runtime import hosts
from nlm_jax.runtime.buckets import write_anywhere
from nlm_jax.training.run import Run
from nlm_jax.training.run_folder import RunFolder

Outcome = tuple[RunConfig, dict[str, Any] | None]  # A run that diverged has no results.
LONGEST_NAME = 200  # bytes, of the 255 that file systems allow


def sweep(
    experiment: Path, out: Path | None, settings: Mapping[str, Any], data_root: Path | None
) -> list[dict[str, Any]]:
    """Train every run of a sweep, skipping those that have finished, and return the results.

    - `experiment` is a TOML file with a `sweep` table.
    - `out` is the folder that holds the runs. The default is named after the file, under `runs/`.
    - `settings` override the file's settings in every run, and must not be among those swept.
    - `data_root` is the folder to which the file's paths are relative.

    The result has a row for each combination of settings other than the seed, with the mean and
    standard deviation of each metric over the seeds.
    """
    base, points = read_sweep(experiment, data_root)
    swept = dict.fromkeys(key for point in points for key in point)
    if both := swept.keys() & settings.keys():
        raise NlmError(f"{min(both)} is swept over in {experiment}.\nLeave out its --set.")
    out = user_path(out or Path("runs", experiment.stem))
    base = apply(base, settings)
    runs = {_folder_name(point): (point, apply(base, point)) for point in points}
    if len(runs) < len(points):
        raise NlmError(f"{experiment}: two runs would share a folder.\nGive each value once.")
    for name, (_, config) in runs.items():  # No run should be refused hours later.
        try:
            if config.train.branch:
                config = Run(out / name).inherit(config)
            check_settings(config)
        except NlmError as error:
            raise NlmError(f"{experiment}, with {name}: {error}") from None

    groups: dict[str, list[Outcome]] = defaultdict(list)
    stored: dict[str, dict[str, Any]] = {}
    for number, (name, (point, config)) in enumerate(runs.items(), start=1):
        console.say(f"Run {number} of {len(runs)}: {name}")
        try:
            results = train_config(config, out / name).results
        except Diverged as error:  # That is a finding, and no reason to give up the rest.
            console.warn(str(error).partition("\n")[0])
            results = None
        groups[group := _folder_name({**point, SEED: 0})].append((config, results))
        stored[group] = flatten(RunFolder(out / name).stored_config() or {})
    rows = [_row([key for key in swept if key != SEED], group) for group in groups.values()]
    finished = [results for group in groups.values() for _, results in group if results]
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    names = with_bits_per_byte(names, finished)
    for row in rows:
        row["metrics"] = {name: row["metrics"][name] for name in names if name in row["metrics"]}
    mark_unlike_rows(rows, list(stored.values()))
    weights = {repr(config.data.weights) for _, config in runs.values()}
    warn_of_unlike_losses(len(weights) > 1, [config.data.eval for _, config in runs.values()])
    if hosts.is_first():
        write_anywhere(out / "sweep.json", to_json(rows, indent=2) + "\n")
    return rows


def _folder_name(point: Mapping[str, Any]) -> str:
    def short(value: Any) -> str:
        if isinstance(value, dict):
            return "+".join(f"{short(name)}_{item}" for name, item in value.items())
        if isinstance(value, list | tuple):
            return "+".join(map(short, value))
        text = "/".join(value.parts[-2:]) if isinstance(value, Path) else str(value)
        return re.sub(r"[^\w.+-]+", "_", text)

    name = ",".join(f"{key}={short(value)}" for key, value in sorted(point.items())) or "base"
    if len(name.encode()) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME // 2]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _row(keys: Sequence[str], runs: Sequence[Outcome]) -> dict[str, Any]:
    finished = [results for _, results in runs if results is not None]
    first = finished[0] if finished else {}
    names = [name for name in ("loss", *first.get("baseline", ())) if name in first]
    metrics = {}
    for name in dict.fromkeys(names):
        values = [results[name] for results in finished]
        deviation = statistics.stdev(values) if len(values) > 1 else None
        metrics[name] = {"mean": statistics.mean(values), "deviation": deviation}
    settings = as_settings(runs[0][0])
    return {
        "settings": {key: settings[key] for key in keys},
        "runs": len(finished),
        "diverged": len(runs) - len(finished),
        "metrics": metrics,
    }
