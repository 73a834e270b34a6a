"""Whether a run folder holds the run that is being asked for."""

import json
from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from nlm_jax import __version__
from nlm_jax.config.architecture import UNSTATED, Unstated
from nlm_jax.config.run import ModelConfig, OptimConfig, RunConfig
from nlm_jax.config.settings import (
    KEYS,
    OPTIMIZER,
    apply,
    as_settings,
    as_tables,
    automatic_settings,
    flatten,
)
from nlm_jax.errors import NlmError
from nlm_jax.planning.defaults import PATIENCE, resolve
from nlm_jax.planning.device_settings import fitted
from nlm_jax.runtime.hardware import Devices, present_devices
from nlm_jax.tasks import task_named
from nlm_jax.tasks.base.job import Job
from nlm_jax.training.branching import Parent, inherited, parent_of
from nlm_jax.training.changes import check_resume
from nlm_jax.training.run_folder import RunFolder

# These say where and how to read. What they lead to is compared instead, by its fingerprint.
READING = {key for key in KEYS if key.startswith("data.")} - {
    "data.max_length",
    "data.eval_share",
    "data.prefix",
    "data.windows",
    "data.truncation_side",
    "data.weights",
}
# A job reads these to divide its rows, which is before the other automatic settings are settled.
DIVIDING = (
    "train.recipe",
    "train.folds",
    "train.class_weights",
    "data.eval_share",
    "train.loss_on",
)


def migrated(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """Fill in what format 1 left unsaid: its optimizer was AdamW, and its only recipe `plain`."""
    if stored is None:
        return None
    stored = stored | {
        "optim": vars(OptimConfig()) | stored["optim"],
        "model": vars(ModelConfig()) | stored["model"],
    }
    if stored["task"] == "fit":
        return stored
    if "loss_on" not in stored["train"]:
        stored = _with_new_defaults(stored)
    if "recipe" in stored["train"] or "train.recipe" not in task_named(stored["task"]).settings:
        return stored
    return stored | {
        "train": stored["train"] | {"recipe": "plain", "folds": 0, "keep_best": True},
        "data": stored["data"] | {"windows": None},
        "automatic": [*stored["automatic"], "train.recipe"],
    }


def _with_new_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Every token had a loss, and no task had an optimizer or a patience of its own."""
    has_chats = "train.loss_on" in task_named(stored["task"]).settings
    automatic = ["train.loss_on", "optim.warmup_steps", "optim.cooldown_steps"]
    automatic += ["train.patience"] * (stored["train"]["patience"] == PATIENCE)
    automatic += [OPTIMIZER] * (stored["optim"]["name"] == "adamw")
    return stored | {
        "train": stored["train"] | {"loss_on": "all" if has_chats else None, "branch": None},
        "automatic": [*stored["automatic"], *automatic],
    }


def as_inherited(
    asked: RunConfig, run: RunFolder
) -> tuple[RunConfig, dict[str, Any] | None, Parent | None]:
    """The config with what a branch inherits, the run that it goes on from, and any parent."""
    stored, parent = migrated(run.fetched().stored_config()), parent_of(asked, run)
    if parent and stored and stored["train"].get("branch") != asked.train.branch:
        parent = None  # The folder holds another run, which is refused as usual.
    stored = _at_the_branch(parent) if parent else stored
    if stored and asked.train.branch:
        if stored["task"] != asked.task:
            raise NlmError(
                f"A branch has its parent's task, which is {stored['task']}.\n"
                f"For another task, give --model {asked.train.branch} in place of --from."
            )
        asked = inherited(asked, stored)
    return as_begun(asked, stored), stored, parent


def as_begun(asked: RunConfig, stored: dict[str, Any] | None) -> RunConfig:
    """With the recipe and the division of the rows that a run chose for itself when it began."""
    if stored is None or stored["task"] != asked.task:
        return asked
    before, now = flatten(stored), as_settings(asked)
    chosen = (key for key in DIVIDING if key in stored["automatic"] and now[key] is None)
    settings = {key: before[key] for key in chosen}
    if stored["format_version"] == 1:  # which took every row for an example
        settings["data.keep_totals"] = True
    network: Any = asked.code.network
    is_unstated = isinstance(getattr(network, "attention_dropout", None), Unstated)
    if stored["format_version"] < 3 and is_unstated:  # which did not make it follow `dropout`
        rate = {"attention_dropout": float(UNSTATED)}
        asked = replace(asked, code=asked.code._replace(network=replace(network, **rate)))
    return apply(asked, settings)


def _at_the_branch(parent: Parent) -> dict[str, Any]:
    """The parent's config.json, with the weights that its mixture has had up to that step."""
    stored = migrated(parent.stored)
    assert stored is not None
    stages = [*stored.get("earlier_weights", []), [parent.step, stored["data"].get("weights")]]
    last = next(number for number, (until, _) in enumerate(stages) if until >= parent.step)
    return stored | {"earlier_weights": [*stages[:last], [parent.step, stages[last][1]]]}


def settle(
    asked: RunConfig,
    job: Job,
    mesh: Mesh,
    stored: dict[str, Any] | None,
    run: RunFolder,
    parent: Parent | None,
) -> tuple[RunConfig, dict[str, Any]]:
    """The resolved config, and what config.json is to hold. Refuses a run that has changed.

    For a new branch, `stored` is its parent's.
    """
    devices, automatic = present_devices(), automatic_settings(asked)
    config = resolve(_with_its_batch(asked, stored), job, mesh, devices)
    if stored is not None:
        changes = _changed_inputs(config, job, flatten(stored))
        config = check_resume(config, asked, stored, run, parent, changes, READING | {"model.name"})
        config = _with_its_parts(config, stored, devices) if run.has_checkpoints() else config
        is_new = parent or config.train.steps != stored["train"]["steps"]
        automatic = [k for k in stored["automatic"] if not is_new or k in (*automatic, *DIVIDING)]
    config = fitted(config, job.task, job.start, job.load(config), mesh, devices)
    record = as_tables(config) | {
        "automatic": automatic,
        "fingerprints": job.fingerprints,
        "revision": job.start.revision,
        "history": job.start.history,
        "earlier_weights": (stored or {}).get("earlier_weights", []),
        "nlm_jax_version": __version__,
    }
    # A run keeps its format, which says how its starting model is read.
    return config, record | ({"format_version": stored["format_version"]} if stored else {})


def _with_its_batch(asked: RunConfig, stored: dict[str, Any] | None) -> RunConfig:
    """Keep the run's batch, by which its steps are counted, where these devices would differ."""
    keys = {"train.batch_size", "train.batch_tokens"}
    if (
        not stored
        or stored["task"] != asked.task
        or not keys <= {*stored["automatic"]} & {*automatic_settings(asked)}
    ):
        return asked
    return apply(asked, {key: flatten(stored)[key] for key in keys})


def _with_its_parts(config: RunConfig, stored: dict[str, Any], devices: Devices) -> RunConfig:
    """Keep the micro-batches on the same devices, since dropout's masks depend on them."""
    is_same = stored.get("devices", {}).get("kind") == devices.kind
    if config.train.accumulate or not is_same or stored["mesh"] != vars(config.mesh):
        return config
    is_automatic = "train.accumulate" in stored["automatic"]
    return (
        apply(config, {"train.accumulate": stored["train"]["accumulate"]})
        if is_automatic
        else config
    )


def _changed_inputs(config: RunConfig, job: Job, before: dict[str, Any]) -> list[str]:
    now = json.loads(json.dumps(as_settings(config)))
    return [
        f"{key} was {before[key]}, and is now {now[key]}"
        if before[key] != now[key]
        else f"what is read from {now[key]} ({key}) has changed"
        for key, fingerprint in job.fingerprints.items()
        if before.get(f"fingerprints.{key}") != fingerprint
    ]
