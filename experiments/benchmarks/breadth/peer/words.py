"""word2vec in gensim."""

import os
from pathlib import Path

from gensim.models import KeyedVectors, Word2Vec

from experiments.benchmarks.breadth.inputs import read
from experiments.benchmarks.breadth.rows import Job


def train(job: Job) -> None:
    Word2Vec(corpus_file=job.data, sg=1, workers=os.cpu_count()).wv.save_word2vec_format(job.out)


def _vectors(job: Job) -> KeyedVectors:
    return KeyedVectors.load_word2vec_format(f"{job.model}/vectors.txt")


def evaluate(job: Job) -> None:
    Path(job.out).write_text("\n".join([": all", *read(job.data)]), encoding="utf-8")
    print(_vectors(job).evaluate_word_analogies(job.out)[0])


def predict(job: Job) -> None:
    vectors = _vectors(job)
    print([vectors.most_similar(row["text"]) for row in read(job.data)])
