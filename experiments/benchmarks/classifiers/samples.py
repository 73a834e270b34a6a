"""The files of the benchmark, and the scores that every side is judged by."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BINS = 10
SETS = {
    "banking77/k10": [f"banking77/k10_s{n}.csv" for n in range(2)],
    "nlupp_banking": ["nlupp_banking/train.jsonl"],
    **{
        f"{name}/k{k}": [f"{name}/k{k}_s{n}.csv" for n in range(3)]
        for name in ("trec", "customer_reviews")
        for k in (16, 64)
    },
    "customer_reviews/imb5": ["customer_reviews/imb5.csv"],
    "long_reviews": ["long_reviews/train.csv"],
}


class Rows(NamedTuple):
    texts: list[str]
    targets: np.ndarray  # a class's index for each text or, with several labels, a row of flags


def test_file(train: Path) -> Path:
    return train.with_stem("test")


def read_sample(train: Path) -> tuple[Rows, Rows, list[str]]:
    """Return the training rows, the test rows and the classes."""
    records = [_records(train), _records(test_file(train))]
    if "labels" in records[0][0]:
        flags = MultiLabelBinarizer().fit(row["labels"] for row in records[0])
        classes = list(flags.classes_)
        targets = [flags.transform(row["labels"] for row in rows) for rows in records]
    else:
        classes = sorted({row["label"] for row in records[0]})
        targets = [np.array([classes.index(row["label"]) for row in rows]) for rows in records]
    texts = ([row["text"] for row in rows] for rows in records)
    return (*map(Rows, texts, targets), classes)


def _records(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def scores(probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Score predictions. `score` is the accuracy or, with several labels, the micro-F1."""
    if targets.ndim == 2:
        chosen, confidence = probabilities > 0.5, np.maximum(probabilities, 1 - probabilities)
        score = f1_score(targets, chosen, average="micro")
    else:
        chosen, confidence = probabilities.argmax(1), probabilities.max(1)
        score = accuracy_score(targets, chosen)
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int).ravel()
    gaps = np.bincount(bins, ((chosen == targets) - confidence).ravel())
    return {
        "score": float(score),
        "macro_f1": float(f1_score(targets, chosen, average="macro", zero_division=0)),
        "calibration_error": float(np.abs(gaps).sum() / bins.size),
    }
