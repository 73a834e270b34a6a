"""`nlm data`: what a source reads as, without training on it."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply, given
from nlm_jax.data.formats.values import sorted_labels
from nlm_jax.data.reading import Reading
from nlm_jax.tasks.task import Task

SAMPLE = 5


def inspect(
    task: Task, source: Source, settings: Mapping[str, Any]
) -> tuple[Reading, dict[str, Any]]:
    """Return what `train` would read, and a summary of it."""
    reading = task.read(source, apply(RunConfig(task.name), settings).data)
    summary = task.summary(reading)
    counts = Counter(summary.labels)
    return reading, {
        "rows": reading.rows,
        **given({"characters": summary.characters}),
        "labels": {label: counts[label] for label in sorted_labels(counts)},
        "skipped": [
            {"line": row.line, "reason": row.reason}
            | ({"row": row.name} if row.name else {})
            | ({} if row.path == reading.source else {"file": row.path})
            for row in reading.skipped
        ],
        "sample": list(itertools.islice(summary.rows, min(SAMPLE, reading.rows))),
    }
