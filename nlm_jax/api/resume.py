"""Whether a run folder holds the run that is being asked for."""

import json
from typing import Any

from jax.sharding import Mesh

from nlm_jax import __version__
from nlm_jax.api.defaults import resolve, with_kernel
from nlm_jax.config.run import ModelConfig, OptimConfig, RunConfig
from nlm_jax.config.settings import KEYS, apply, as_settings, as_tables, flatten
from nlm_jax.hardware import present_devices
from nlm_jax.tasks import task_named
from nlm_jax.tasks.base.job import Job
from nlm_jax.training.changes import MAY_CHANGE, changed_settings, refuse_changes

# These say where and how to read. What they lead to is compared instead, by its fingerprint.
READING = {key for key in KEYS if key.startswith("data.")} - {
    "data.max_length",
    "data.eval_share",
    "data.prefix",
    "data.windows",
}
# A job reads these to divide its rows, which is before the other automatic settings are settled.
DIVIDING = ("train.recipe", "train.folds", "train.class_weights", "data.eval_share")


def migrated(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """Fill in what format 1 left unsaid: its optimizer was AdamW, and its only recipe `plain`."""
    if stored is None:
        return None
    stored = stored | {
        "optim": vars(OptimConfig()) | stored["optim"],
        "model": vars(ModelConfig()) | stored["model"],
    }
    if "recipe" in stored["train"] or "train.recipe" not in task_named(stored["task"]).settings:
        return stored
    return stored | {
        "train": stored["train"] | {"recipe": "plain", "folds": 0, "keep_best": True},
        "data": stored["data"] | {"windows": None},
        "automatic": [*stored["automatic"], "train.recipe"],
    }


def as_begun(asked: RunConfig, stored: dict[str, Any] | None) -> RunConfig:
    """With the recipe and the division of the rows that a run chose for itself when it began."""
    if stored is None or stored["task"] != asked.task:
        return asked
    before, now = flatten(stored), as_settings(asked)
    chosen = (key for key in DIVIDING if key in stored["automatic"] and now[key] is None)
    settings = {key: before[key] for key in chosen}
    if stored["format_version"] == 1:  # which took every row for an example
        settings["data.keep_totals"] = True
    return apply(asked, settings)


def settle(
    asked: RunConfig, job: Job, mesh: Mesh, stored: dict[str, Any] | None, out: str
) -> tuple[RunConfig, dict[str, Any]]:
    """The resolved config, and what config.json is to hold. Refuses a run that has changed."""
    automatic = [key for key, value in as_settings(asked).items() if value is None]
    config = resolve(asked, job, mesh)
    if stored is not None:
        before = flatten(stored)
        # What was worked out once stays so, even if this machine or release would choose otherwise.
        kept = (set(automatic) & set(stored["automatic"])) - MAY_CHANGE - READING - {"model.name"}
        earlier = apply(config, {key: before[key] for key in kept})
        _refuse_changes(out, earlier, job, before)
        # The kernel must suit the precision that was kept.
        earlier = apply(earlier, {"train.attention_kernel": asked.train.attention_kernel})
        config, automatic = with_kernel(earlier, job.start, present_devices()), stored["automatic"]
    record = as_tables(config) | {
        "automatic": automatic,
        "fingerprints": job.fingerprints,
        "revision": job.start.revision,
        "history": job.start.history,
        "nlm_jax_version": __version__,
    }
    # A run keeps its format, which says how its starting model is read.
    return config, record | ({"format_version": stored["format_version"]} if stored else {})


def _refuse_changes(out: str, config: RunConfig, job: Job, before: dict[str, Any]) -> None:
    now = json.loads(json.dumps(as_settings(config)))
    changes = [
        f"{key} was {before[key]}, and is now {now[key]}"
        if before[key] != now[key]
        else f"what is read from {now[key]} ({key}) has changed"
        for key, fingerprint in job.fingerprints.items()
        if before.get(f"fingerprints.{key}") != fingerprint
    ]
    refuse_changes(out, changes + changed_settings(config, before, READING | {"model.name"}))
