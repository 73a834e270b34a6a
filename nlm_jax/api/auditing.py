"""`nlm audit`: the rows of a file whose labels are likely to be wrong."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from nlm_jax import console, in_memory
from nlm_jax.api.train import prepared, train_config
from nlm_jax.config.run import DataConfig, RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError
from nlm_jax.outputs.predictions import TABLES, write_table
from nlm_jax.outputs.replacing import output_file
from nlm_jax.planning.defaults import resolve_config
from nlm_jax.planning.resolved import ResolvedRun
from nlm_jax.recipes.adaptive_data import AdaptiveData, Chosen
from nlm_jax.recipes.audit import Audit, audit, probed
from nlm_jax.runtime.hardware import present_devices
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.tasks import task_of
from nlm_jax.tasks.classify import Classify
from nlm_jax.tasks.task import Prediction

EVERY_ROW = {"data.eval": None, "data.eval_share": 0, "train.folds": 0}
FIELDS = ("line", "text", "label", "suggested", "score", "copies")


def audit_labels(config: RunConfig, fine_tunes: bool, out: Path | None, overwrite: bool) -> Audit:
    if not isinstance(task_of(config), Classify):
        raise NlmError(f"The labels of {config.task} cannot be audited.\nThose of classify can.")
    config = apply(config, EVERY_ROW)
    source = config.data.train or ()
    inputs = [source] if isinstance(source, str) else source
    with output_file(out, TABLES, overwrite, inputs) if out else nullcontext():
        data = cast(AdaptiveData, prepared(config))
        if config.model.name is None:  # Each fold is to have the whole file's encoder.
            config = apply(config, {"model.name": data.spec.name})
        for warning in data.warnings:
            console.warn(warning)
        # Frozen vectors say little of how two texts relate, and a preset's say nothing.
        fine_tunes = fine_tunes or not data.probes
        found = audit(data, partial(_fine_tuned if fine_tunes else _probed, config, data))
        if out:
            header = list(found.suspects[0]) if found.suspects else list(FIELDS)
            write_table(out, [header, *(map(_cell, row.values()) for row in found.suspects)])
    if found.agreement < found.baseline + (1 - found.baseline) / 3:
        console.warn(
            f"The judge agrees with only {found.agreement:.0%} of the labels, where a constant "
            f"guess agrees with {found.baseline:.0%}. The listed labels may be correct. "
            + ("Give more rows." if fine_tunes else "Try --fine-tune.")
        )
    return found


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return round(value, 4) if isinstance(value, float) else value


def _probed(
    config: RunConfig, data: AdaptiveData, folds: Sequence[Chosen]
) -> list[list[Prediction]]:
    mesh = make_mesh(**vars(config.mesh))
    config = resolve_config(config, data, mesh, present_devices(), None)
    return probed(data, ResolvedRun(config, data, mesh).module(), mesh, folds)


def _fine_tuned(
    config: RunConfig, data: AdaptiveData, folds: Sequence[Chosen]
) -> list[list[Prediction]]:
    found = []
    for number, fold in enumerate(folds, start=1):
        console.say(f"Fine-tuning without fold {number} of {len(folds)}")
        learned, judged = (list(compress(data.train.examples, some)) for some in (~fold, fold))
        found.append(_judged(config, data.max_length, learned, judged))
    return found


def _judged(
    config: RunConfig, max_length: int, learned: Sequence[Example], judged: Sequence[Example]
) -> list[Prediction]:
    """Fine-tune on some examples as `train` would, and predict for others."""
    texts = dict(zip(("text", "pair"), zip(*(e.texts for e in learned), strict=True), strict=False))
    table = texts | {"label": [example.label for example in learned]}
    reading = {"text": list(texts), "label": "label", "exact_labels": True, "keep_totals": True}
    reading |= {"eval_share": 0, "max_length": max_length, "windows": config.data.windows}
    reading["truncation_side"] = config.data.truncation_side
    with in_memory.as_sources(rows=table) as (source,), TemporaryDirectory() as out:
        config = apply(replace(config, data=DataConfig(source)), {"data": reading})
        with console.quietly():
            model = train_config(config, Path(out))
        return model(*map(list, zip(*(example.texts for example in judged), strict=True)))
