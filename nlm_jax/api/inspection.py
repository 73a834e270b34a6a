"""`nlm data`: what a source reads as, without training on it."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply
from nlm_jax.config.task_names import check_task
from nlm_jax.data.corpus import read_corpus
from nlm_jax.data.examples import Example
from nlm_jax.data.pairs import read_pairs
from nlm_jax.data.readers import READERS
from nlm_jax.data.reading import Reading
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
    if task in ("lm", "mlm", "word2vec", "bilm"):
        reading = read_corpus(source, config, chats=task == "lm")
        documents = (p.text[:SHOWN_OF_A_DOCUMENT] for p in reading.passages() if p.first)
        sample: Any = ({"text": text, "label": None} for text in documents)
        more = {"characters": reading.characters}
    elif task == "translate":
        reading, more = read_pairs(source, config), {}
        sample = ({"text": text, "label": target} for text, target in reading.read())
    else:
        reading, more = READERS[task](source, config, None), {}
        counts.update(label for example in reading.examples for label in _classes(task, example))
        sample = (_shown(task, example) for example in reading.examples)
    return reading, {
        "rows": reading.rows,
        **more,
        "labels": {label: counts[label] for label in sorted_labels(counts)},
        "skipped": [
            {"line": row.line, "reason": row.reason}
            | ({"row": row.name} if row.name else {})
            | ({} if row.path == reading.source else {"file": row.path})
            for row in reading.skipped
        ],
        "sample": list(itertools.islice(sample, min(SAMPLE, reading.rows))),
    }


def _classes(task: str, example: Example) -> list[str]:
    if task == "tag":
        return [entity.label for entity in example.label.entities]
    if task in ("regress", "answer"):
        return []
    return list(example.label) if isinstance(example.label, tuple) else [str(example.label)]


def _shown(task: str, example: Example) -> dict[str, Any]:
    (text, *others), label = example.texts, example.label
    if task == "choose":
        return {"text": text, "choices": others, "label": str(label)}
    if task == "tag":
        label = [{"text": text[e.start : e.end]} | e._asdict() for e in label.entities]
    elif task == "answer":
        label = label[0].text
    return {"text": text} | ({"pair": others[0]} if others else {}) | {"label": label}
