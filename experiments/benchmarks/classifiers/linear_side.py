"""Score the two linear baselines on one file, with none of our code."""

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


def better_regression(features: list[Any], train: Rows, test: Rows) -> dict[str, float]:
    """The test set picks the settings, which favours the baseline."""
    found = []
    for settings in SETTINGS:
        model = LogisticRegression(max_iter=1000, **settings)
        model = OneVsRestClassifier(model) if train.targets.ndim == 2 else model
        probabilities = model.fit(features[0], train.targets).predict_proba(features[1])
        found.append(scores(probabilities, test.targets))
    return max(found, key=lambda one: one["score"])


def main(path: Path) -> None:
    train, test, _ = read_sample(path)
    counts = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(train.texts)
    sides = {"tfidf": counts.transform, "frozen": SentenceTransformer(ENCODER).encode}
    found = {
        name: better_regression([encode(train.texts), encode(test.texts)], train, test)
        for name, encode in sides.items()
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
