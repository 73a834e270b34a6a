"""The recipe of Transformers' Trainer in a bare loop, for any shape."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from experiments.peer.shapes import IGNORED, SHAPES, Features

CONLL_TAGS = ["O", *(f"{c}-{name}" for name in ("LOC", "MISC", "ORG", "PER") for c in "BI")]


def fine_tuned_score(task: str, settings: dict[str, Any], seed: int) -> float:
    """`settings` are nlm_jax's keys. The last model is scored."""
    transformers.set_seed(seed)
    shape, labels = SHAPES[task], CONLL_TAGS if task == "tag" else []
    model, tokenizer = _load(task, settings["model.name"], num_labels=len(labels) or 2)
    train, dev = (
        shape.features(settings[key], tokenizer, settings["data.max_length"], labels)
        for key in ("data.train", "data.eval")
    )
    size, epochs = settings["train.batch_size"], settings["train.epochs"]
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.01), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings["optim.lr"], fused=True)
    steps = epochs * math.ceil(len(train) / size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for _ in range(epochs):
        for chosen in torch.randperm(len(train)).split(size):
            model(**_batch([train[index] for index in chosen])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return shape.score(dev, _logits(model, dev), labels)


def published_score(task: str, name: str, data: Path, max_length: int) -> float:
    shape, (model, tokenizer) = SHAPES[task], _load(task, name)
    labels = [label for _, label in sorted(model.config.id2label.items())]
    features = shape.features(data, tokenizer, max_length, labels)
    features.sort(key=lambda one: len(one["input_ids"]))  # which spares padding
    return shape.score(features, _logits(model, features), labels)


def _load(task: str, name: str, **options: Any) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, SHAPES[task].model_class).from_pretrained(name, **options)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def _batch(features: Features) -> dict[str, torch.Tensor]:
    """Padded to the longest. The padding token of these models is 0."""
    batch = {}
    for name in features[0].keys() - {"about"}:
        values = [one[name] for one in features]
        if not isinstance(values[0], list):
            batch[name] = torch.tensor(values)
            continue
        nested = isinstance(values[0][0], list)
        rows = [torch.tensor(row) for value in values for row in (value if nested else [value])]
        padded = torch.nn.utils.rnn.pad_sequence(rows, True, IGNORED if name == "labels" else 0)
        batch[name] = padded.view(len(values), -1, padded.shape[1]) if nested else padded
    return batch


@torch.no_grad()
def _logits(model: Any, features: Features) -> list[np.ndarray]:
    model.eval()
    found: list[np.ndarray] = []
    for start in range(0, len(features), 16):
        outputs = model(**_batch(features[start : start + 16]))
        spans = "start_logits" in outputs
        logits = (
            torch.stack([outputs.start_logits, outputs.end_logits], -1) if spans else outputs.logits
        )
        found.extend(logits.numpy())
    return found
