"""`nlm data`: what a source reads as, without training on it."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply
from nlm_jax.data.corpus import read_corpus
from nlm_jax.data.examples import LABEL_KINDS, read_dataset
from nlm_jax.data.pairs import read_pairs
from nlm_jax.data.reading import Reading, check_task
from nlm_jax.data.values import sorted_labels

SAMPLE = 5
SHOWN_OF_A_DOCUMENT = 200  # characters


def inspect(
    task: str, source: Source, settings: Mapping[str, Any]
) -> tuple[Reading, dict[str, Any]]:
    """What `train` would read, and a summary of it."""
    check_task(task)
    config, counts = apply(RunConfig(task), settings).data, Counter[str]()
    reading: Reading
    if task == "lm":
        reading = read_corpus(source, config)
        documents = (p.text[:SHOWN_OF_A_DOCUMENT] for p in reading.passages() if p.first)
        sample: Any = ({"text": text, "label": None} for text in documents)
        more = {"characters": reading.characters}
    elif task == "translate":
        reading, more = read_pairs(source, config), {}
        sample = ({"text": text, "label": target} for text, target in reading.read())
    else:
        reading, more = read_dataset(source, config, LABEL_KINDS[task]), {}
        counts.update(example.label for example in reading.examples if task == "classify")
        sample = (
            dict(zip(("text", "pair"), example.texts, strict=False)) | {"label": example.label}
            for example in reading.examples
        )
    return reading, {
        "rows": reading.rows,
        **more,
        "labels": {label: counts[label] for label in sorted_labels(counts)},
        "skipped": [
            {"line": row.line, "reason": row.reason}
            | ({} if row.path == reading.source else {"file": row.path})
            for row in reading.skipped
        ],
        "sample": list(itertools.islice(sample, min(SAMPLE, reading.rows))),
    }
