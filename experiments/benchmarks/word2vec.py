"""Skip-gram here and in gensim, in turn, on one corpus with the same settings.

NLM_DATA=... python -m experiments.benchmarks.word2vec

Both sides' vectors are scored by gensim. The seconds are from the text to vectors in a file.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from gensim.models import KeyedVectors, Word2Vec

from experiments.claims import DATA, SEEDS
from experiments.claims.pretrained import WORD2VEC, corpus, word_vectors
from experiments.results import record
from nlm_jax.files import read_json

SETS = DATA / "word_vectors_eval"


def ours(out: Path, seed: int) -> tuple[Path, float]:
    """Train, and return the file of vectors and the known words a second of training alone."""
    os.environ["NLM_CACHE"] = str(out / f"cache-{seed}")  # so that each run tokenises
    run = word_vectors(out, seed)
    return run / "model/vectors.txt", read_json(run / "results.json")["tokens_per_second"]


def theirs(out: Path, seed: int) -> tuple[Path, float]:
    """Train from a `corpus_file`, which is gensim's fastest way."""
    options = {"window": WORD2VEC["model.window"], "sample": WORD2VEC["train.subsample"]}
    model = Word2Vec(sg=1, seed=seed, workers=os.cpu_count(), **options)
    model.build_vocab(corpus_file=(text := str(corpus(out))))
    began, epochs = time.perf_counter(), WORD2VEC["train.epochs"]
    model.train(corpus_file=text, total_words=model.corpus_total_words, epochs=epochs)
    known = sum(int(model.wv.get_vecattr(word, "count")) for word in model.wv.index_to_key)
    speed = epochs * known / (time.perf_counter() - began)
    model.wv.save_word2vec_format(path := out / f"gensim-{seed}.txt")
    return path, speed


def scores(path: Path) -> dict[str, float]:
    vectors = KeyedVectors.load_word2vec_format(path)
    return {
        "wordsim353": float(vectors.evaluate_word_pairs(SETS / "wordsim353.tsv")[1].statistic),
        "simlex999": float(vectors.evaluate_word_pairs(SETS / "simlex999.txt")[1].statistic),
        "analogies": vectors.evaluate_word_analogies(SETS / "questions-words.txt")[0],
        "vocabulary": len(vectors),
    }


def main(out: Path) -> None:
    words, runs = len(corpus(out).read_text("utf-8").split()), {"nlm_jax": [], "gensim": []}
    for seed in SEEDS:
        for side, train in zip(runs, (ours, theirs), strict=True):
            began = time.perf_counter()
            path, speed = train(out, seed)
            timing = {"words_per_second": speed, "seconds_in_all": time.perf_counter() - began}
            runs[side].append(timing | scores(path))
            print(side, runs[side][-1], flush=True)
    sides = {
        side: {"mean": {k: statistics.mean(run[k] for run in own) for k in own[0]}, "runs": own}
        for side, own in runs.items()
    }
    result = {"words": words, "settings": WORD2VEC, "seeds": SEEDS} | sides
    record("benchmark-word2vec", result, peers=("gensim",))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
