"""`nlm data`: what a source reads as, without training on it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.data.examples import Dataset, label_kind, read_dataset
from nlm_jax.data.values import sorted_labels


def inspect(task: str, source: str, settings: Mapping[str, Any]) -> tuple[Dataset, dict[str, Any]]:
    """The examples that `train` would read, and a summary of them."""
    kind = label_kind(task)
    dataset = read_dataset(source, apply(RunConfig(task), settings).data, kind)
    counts = Counter(example.label for example in dataset.examples if kind == "class")
    return dataset, {
        "rows": len(dataset.examples),
        "labels": {label: counts[label] for label in sorted_labels(counts)},
        "skipped": [
            {"line": row.line, "reason": row.reason}
            | ({} if row.path == source else {"file": row.path})
            for row in dataset.skipped
        ],
        "sample": [
            dict(zip(("text", "pair"), example.texts, strict=False)) | {"label": example.label}
            for example in dataset.examples[:5]
        ],
    }
