"""Score the two linear baselines on one file, with none of our code."""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from experiments.benchmarks.classifiers.samples import ENCODER, Rows, read_sample, scores

SETTINGS = ({}, {"C": 10, "class_weight": "balanced"})


def best_regression(encoders: list[Any], train: Rows, test: Rows) -> dict[str, float]:
    """Pick the features and the settings on the test set, which favours the baseline."""
    found, encoded = [], [(encode(train.texts), encode(test.texts)) for encode in encoders]
    for features, settings in itertools.product(encoded, SETTINGS):
        model = LogisticRegression(max_iter=1000, **settings)
        model = OneVsRestClassifier(model) if train.targets.ndim == 2 else model
        probabilities = model.fit(features[0], train.targets).predict_proba(features[1])
        found.append(scores(probabilities, test.targets))
    return max(found, key=lambda one: one["score"])


def main(path: Path) -> None:
    train, test, _ = read_sample(path)
    counters = [TfidfVectorizer(ngram_range=(1, n), sublinear_tf=True) for n in (1, 2)]
    sides = {
        "tfidf": [counter.fit(train.texts).transform for counter in counters],
        "frozen": [SentenceTransformer(ENCODER).encode],
    }
    print(json.dumps({name: best_regression(each, train, test) for name, each in sides.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
