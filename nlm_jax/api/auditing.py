"""`nlm audit`: the rows of a file whose labels are likely to be wrong."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from nlm_jax.api.train import resolved
from nlm_jax.config.run import FOLDS, RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.errors import NlmError
from nlm_jax.outputs.predictions import TABLES, write_table
from nlm_jax.outputs.replacing import output_file
from nlm_jax.recipes.audit import Audit, audit
from nlm_jax.tasks import task_of
from nlm_jax.tasks.classify import Classify

EVERY_ROW = {"data.eval": None, "data.eval_share": 0, "train.folds": FOLDS}
FIELDS = ("line", "text", "label", "suggested", "score", "copies")


def audit_labels(config: RunConfig, fine_tunes: bool, out: Path | None, overwrite: bool) -> Audit:
    if not isinstance(task_of(config), Classify):
        raise NlmError(f"The labels of {config.task} cannot be audited.\nThose of classify can.")
    weights = {"train.class_weights": config.train.class_weights or "none"}
    config = apply(config, EVERY_ROW | weights)
    source = config.data.train or ()
    inputs = [source] if isinstance(source, str) else source
    with output_file(out, TABLES, overwrite, inputs) if out else nullcontext():
        found = audit(resolved(config), fine_tunes)
        if out:
            header = list(found.suspects[0]) if found.suspects else list(FIELDS)
            write_table(out, [header, *(map(_cell, row.values()) for row in found.suspects)])
    return found


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return round(value, 4) if isinstance(value, float) else value
