"""The GLUE table's ladder at a small scale: SST-2 with word vectors, a biLM and BERT.

A rung that is already recorded is not trained again. Delete ladder.json to train them all.
"""

import random
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.claims import DATA, SEEDS, runs_folder
from experiments.claims.pretrained import bilm, word_vectors
from experiments.results import record, recorded
from experiments.run import BERT_TINY

EXAMPLES = 10_000
RECIPE = {"train.epochs": 3, "train.eval_every": 1_000_000}  # so that dev chooses nothing
RECIPE |= {"train.recipe": "plain"}


def rung(
    name: str, model: str | Path, train: Path, frozen: bool, seeds: Sequence[int]
) -> dict[str, Any]:
    runs = []
    for seed in seeds:
        trained = nlm_jax.train(
            "classify",
            model=model,
            data=train,
            eval_data=DATA / "glue/SST-2/dev.tsv",
            out=train.with_name(f"{name}-{seed}"),
            settings=RECIPE | {"train.seed": seed, "train.freeze": frozen},
        )
        runs.append((trained.results or {})["accuracy"])
    return {"name": name, "frozen": frozen, "mean": statistics.mean(runs), "runs": runs}


if __name__ == "__main__":
    out = runs_folder(__doc__)
    header, *rows = (DATA / "glue/SST-2/train.tsv").read_text("utf-8").splitlines(keepends=True)
    (train := out / "ladder/train.tsv").parent.mkdir(exist_ok=True)
    train.write_text(header + "".join(random.Random(0).sample(rows, EXAMPLES)), encoding="utf-8")
    vectors, elmo = partial(word_vectors, out), partial(bilm, out)
    starts = {
        "word2vec-frozen": (vectors, SEEDS),
        "word2vec": (vectors, SEEDS),
        "bilm-frozen": (elmo, SEEDS),
        "bilm": (elmo, SEEDS),
        "bert-tiny": (lambda: BERT_TINY, SEEDS),
        "minilm": (lambda: "sentence-transformers/all-MiniLM-L6-v2", SEEDS[:1]),
    }
    done = {own["name"]: own for own in recorded("ladder").get("rungs", ())}
    rungs = [
        done.get(name) or rung(name, start(), train, name.endswith("frozen"), seeds)
        for name, (start, seeds) in starts.items()
    ]
    record("ladder", {"examples": EXAMPLES, "settings": RECIPE, "seeds": SEEDS, "rungs": rungs})
