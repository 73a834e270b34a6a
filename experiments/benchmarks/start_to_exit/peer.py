"""Transformers' side: train with its Trainer, or score either side's saved model."""

import csv
import random
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import AutoTokenizer

TUNED = {
    "train_sampling_strategy": "group_by_length",
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "learning_rate": 1e-4,
}


def _rows(path: str) -> list[dict[str, str]]:
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fetch(encoder: str) -> None:
    """Download the encoder, so that no side is timed on that."""
    AutoTokenizer.from_pretrained(encoder)
    transformers.AutoModel.from_pretrained(encoder)


def train(encoder: str, data: str, out: str, side: str, precision: str) -> None:
    """Train on nine tenths of the rows, evaluate once on the rest, and save once."""
    options = TUNED | {"bf16": precision == "bfloat16"} if side == "tuned" else {}
    rows = _rows(data)
    random.Random(0).shuffle(rows)
    classes = sorted({row["label"] for row in rows})
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    ids = tokenizer([row["text"] for row in rows], truncation=True).input_ids
    examples = [
        {"input_ids": each, "labels": classes.index(row["label"])}
        for each, row in zip(ids, rows, strict=True)
    ]
    held_out = len(rows) // 10
    transformers.set_seed(0)
    model = Classifier.from_pretrained(encoder, id2label=dict(enumerate(classes)))
    if side == "tuned":  # Our recipe freezes them on such files, which saves time.
        model.get_input_embeddings().requires_grad_(False)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(out, use_cpu=True, save_strategy="no", **options),
        train_dataset=examples[held_out:],
        eval_dataset=examples[:held_out],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()


@torch.inference_mode()
def score(folder: str, data: str) -> None:
    """Print a saved model's accuracy."""
    rows = sorted(_rows(data), key=lambda row: len(row["text"]))
    tokenizer, model = AutoTokenizer.from_pretrained(folder), Classifier.from_pretrained(folder)
    right = 0
    for start in range(0, len(rows), 64):
        batch = rows[start : start + 64]
        texts = [row["text"] for row in batch]
        logits = model(
            **tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        ).logits
        names = (model.config.id2label[index] for index in logits.argmax(-1).tolist())
        right += sum(name == row["label"] for name, row in zip(names, batch, strict=True))
    print(right / len(rows))


if __name__ == "__main__":
    {"fetch": fetch, "train": train, "score": score}[sys.argv[1]](*sys.argv[2:])
