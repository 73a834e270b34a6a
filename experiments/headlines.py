"""Does a classifier's headline hold its score on new texts, also on awkward files?

NLM_DATA=... python -m experiments.headlines [CASE ...]
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nlm_jax
from experiments.results import record, recorded
from nlm_jax.files import read_json

NAME = "headlines"
QUOTES = [
    "{}",
    "Re: {}",
    "Any news on this?\n\n> {}",
    "Fwd: {}\n\nKind regards\nSent from my phone",
]
UNSCORED = {"data.eval_share": 0}


def table(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["NLM_DATA"], name), dtype=str, keep_default_na=False)


def run(train: pd.DataFrame, test: pd.DataFrame, settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        model = nlm_jax.train("classify", data=train, out=out, settings=settings)
        stored, results = read_json(Path(out, "config.json")), model.results or {}
        headline = results.get("headline", {})
        return {
            "encoder": stored["model"]["name"],
            "precision": stored["train"]["precision"],
            "settings": settings,
            "headline": {key: value for key, value in headline.items() if key != "basis"},
            "own_accuracy": results.get("accuracy"),
            "test_accuracy": model.evaluate(test)["accuracy"],
        }


def published(train: str, settings: dict[str, Any] | None = None) -> dict[str, Any]:
    return run(table(train), table(f"{train.partition('/')[0]}/test.csv"), settings or {})


def quoted() -> dict[str, Any]:
    """Give 60 reviews random labels, and quote each in four ways."""
    reviews, draws = table("customer_reviews/test.csv")[["text"]], np.random.RandomState(0)
    reviews["label"] = draws.choice(["a", "b"], len(reviews))
    threads = (reviews[:60].assign(text=reviews["text"][:60].map(form.format)) for form in QUOTES)
    return run(pd.concat(threads, ignore_index=True), reviews[60:], {})


def few_rows(count: int) -> dict[str, Any]:
    """Take so many rows of each of 30 of Banking77's classes."""
    train, test = table("banking77/k10_s0.csv"), table("banking77/test.csv")
    classes = np.random.RandomState(0).choice(sorted({*train["label"]}), 30, replace=False)
    train, test = (rows[rows["label"].isin(classes)] for rows in (train, test))
    return run(train.groupby("label").head(count), test, {})


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "german_news": partial(published, "german_news/train.csv"),
    **{
        f"german_news-seed-{seed}": partial(
            published, "german_news/train.csv", {"train.seed": seed}
        )
        for seed in (1, 2)
    },
    "german_news-float32": partial(
        published, "german_news/train.csv", {"train.precision": "float32"}
    ),
    "tweet_emotion": partial(published, "tweet_emotion/train.csv"),
    "quoted": quoted,
    "banking77": partial(published, "banking77/train.csv"),
    "banking77-k10": partial(published, "banking77/k10_s0.csv"),
    "trec-k64": partial(published, "trec/k64_s0.csv"),
    "3-rows": partial(few_rows, 3),
    "6-rows": partial(few_rows, 6),
    "long_reviews-left": partial(
        published, "long_reviews/train.csv", UNSCORED | {"data.truncation_side": "left"}
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="by default, all")
    nlm_jax.heap.tune_for_training()
    results = recorded(NAME).get("cases", {})
    for name in parser.parse_args().cases:
        results[name] = CASES[name]()
        record(NAME, {"cases": results})


if __name__ == "__main__":
    main()
