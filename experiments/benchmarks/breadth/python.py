"""Our side through the public functions."""

import json
import sys

import nlm_jax
from experiments.benchmarks.breadth.inputs import read
from experiments.benchmarks.breadth.rows import (
    VOCABULARY,
    Job,
    decoding_settings,
    training_settings,
)


def train(job: Job) -> None:
    held_out = None if job.task == "word2vec" else job.held_out
    settings = training_settings(job.task) | decoding_settings(job.task)
    nlm_jax.train(
        job.task, model=job.model, data=job.data, eval_data=held_out, out=job.out, settings=settings
    )


def evaluate(job: Job) -> None:
    print(nlm_jax.load(job.model, settings=decoding_settings(job.task)).evaluate(job.data))


def predict(job: Job) -> None:
    model = nlm_jax.load(job.model, settings=decoding_settings(job.task))
    print(json.dumps(model(read(job.data))))


def explain(job: Job) -> None:
    model = nlm_jax.load(job.model)
    for row in read(job.data):
        print(model.explain(row["text"]))


def score(job: Job) -> None:
    pairs = [(row["prompt"], f" {choice}") for row in read(job.data) for choice in row["choices"]]
    print(nlm_jax.load(job.model).score(*zip(*pairs, strict=True)))


def estimator(job: Job) -> None:
    from nlm_jax.sklearn import TextClassifier

    rows = read(job.data)
    classifier = TextClassifier(model=job.model, settings=training_settings(job.task))
    classifier.fit([row["text"] for row in rows], [row["label"] for row in rows])
    print(classifier.predict([row["text"] for row in read(job.held_out)]))


def tokenizer(job: Job) -> None:
    from nlm_jax.tokenizers import train_tokenizer

    train_tokenizer(job.task, read(job.data), vocab_size=VOCABULARY).save(job.out)


if __name__ == "__main__":
    job = Job(*sys.argv[1:])
    globals()[job.work](job)
