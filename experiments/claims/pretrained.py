"""Word vectors and a biLM from one small corpus, for the experiments that compare them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import nlm_jax
from experiments.claims import DATA

WORD2VEC = {"model.window": 8, "train.subsample": 1e-4, "train.epochs": 10, "data.eval_share": 0}
BILM = {"model.name": "elmo-tiny", "train.epochs": 1, "data.eval_share": 0.01}


def corpus(out: Path) -> Path:
    """PTB's training set, WikiText-2, SQuAD's paragraphs and Tatoeba's English, as small words."""
    if not (path := out / "corpus.txt").exists():
        lines = (plain_words(text.replace("<unk>", "")) for text in _texts())
        path.write_text("".join(f"{line}\n" for line in lines if line), encoding="utf-8")
    return path


def plain_words(text: str) -> str:
    return " ".join(re.findall("[a-z]+", text.lower()))


def _texts() -> Iterator[str]:
    for name in ("ptb/ptb.train.txt", "wikitext2/wiki.valid.tokens", "wikitext2/wiki.test.tokens"):
        yield from (DATA / name).read_text("utf-8").replace(" N ", " ").splitlines()
    pairs = (DATA / "tatoeba_en_es/spa.txt").read_text("utf-8").splitlines()
    yield from dict.fromkeys(pair.split("\t")[0] for pair in pairs)
    articles = json.loads((DATA / "squad_v1.1/dev-v1.1.json").read_text("utf-8"))["data"]
    yield from (paragraph["context"] for article in articles for paragraph in article["paragraphs"])


def word_vectors(out: Path, seed: int = 0) -> Path:
    run, settings = out / f"word2vec-seed-{seed}", WORD2VEC | {"train.seed": seed}
    nlm_jax.train("word2vec", data=corpus(out), out=run, settings=settings)
    return run


def bilm(out: Path) -> Path:
    nlm_jax.train("bilm", data=corpus(out), out=out / "bilm", settings=BILM)
    return out / "bilm"
