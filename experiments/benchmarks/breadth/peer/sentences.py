"""Embeddings of pairs in sentence-transformers."""

import numpy as np
from sentence_transformers import SentenceTransformer

from experiments.benchmarks.breadth.inputs import read
from experiments.benchmarks.breadth.rows import Job, batch_size


def _cosines(model: SentenceTransformer, data: str) -> np.ndarray:
    rows = read(data)
    queries, passages = (model.encode([row[key] for row in rows]) for key in ("query", "pos"))
    return queries @ passages.T


def _mean_reciprocal_rank(cosines: np.ndarray) -> float:
    return float(np.mean(1 / (cosines >= cosines.diagonal()[:, None]).sum(1)))


def train(job: Job) -> None:
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer(job.model)
    arguments = SentenceTransformerTrainingArguments(
        job.out,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=1,
        per_device_train_batch_size=batch_size(job.task),
        bf16=job.precision == "bfloat16",
    )
    pairs, loss = Dataset.from_list(read(job.data)), MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, arguments, pairs, loss=loss).train()
    print(_mean_reciprocal_rank(_cosines(model, job.held_out)))
    model.save(job.out)


def evaluate(job: Job) -> None:
    print(_mean_reciprocal_rank(_cosines(SentenceTransformer(job.model), job.data)))


def predict(job: Job) -> None:
    print(_cosines(SentenceTransformer(job.model), job.data).diagonal().tolist())
