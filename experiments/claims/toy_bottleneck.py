"""Does one vector hurt long sources, even for a model that translates short ones well?

On Multi30k, a small RNN without attention is poor at every length. The figures' generated
sentences are easy enough for it, so here one to five of them are joined into a source.
"""

import random
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.claims import runs_folder
from experiments.claims.bottleneck import MODELS, Pair, joined
from experiments.results import record
from nlm_jax.figures.lectures.small_translator import sentence_pairs
from nlm_jax.tasks.translate import metrics

RECIPE = {"model.name": "rnn-bahdanau", "model.width": 96, "model.dropout": 0.0}
RECIPE |= {"tokenizer.name": "word", "data.eval_share": 0, "train.precision": "float32"}
RECIPE |= {"train.steps": 4000, "train.batch_size": 32, "optim.name": "muon", "optim.lr": 8e-3}
JOINED = (1, 1, 1, 2, 2, 3, 4, 5)  # Short sources are the commoner, as in real text.
TESTS_IN_A_BAND = 200


def split_sentences() -> tuple[list[Pair], list[Pair]]:
    """Keep one translation of each sentence, and hold a tenth of the sentences out."""
    pairs = list(dict(sentence_pairs()).items())
    random.Random(0).shuffle(pairs)
    return pairs[len(pairs) // 10 :], pairs[: len(pairs) // 10]


def measure(attention: dict[str, str], out: Path) -> dict[str, Any]:
    (training, unseen), draws = split_sentences(), random.Random(0)
    rows = [joined(draws.sample(training, draws.choice(JOINED))) for _ in range(30_000)]
    (data := out / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows), "utf-8")
    run = out / attention["model.attention"]
    model = nlm_jax.train("translate", data=data, out=run, settings=RECIPE | attention)
    bands = []
    for count in sorted({*JOINED}):
        tests = [joined(draws.sample(unseen, count)) for _ in range(TESTS_IN_A_BAND)]
        sources, targets = zip(*tests, strict=True)
        bleu = metrics([each["text"] for each in model(sources)], targets, lowercase=True)["bleu"]
        words = round(sum(len(source.split()) for source in sources) / len(sources))
        bands.append({"words": str(words), "sentences": len(tests), "bleu": bleu})
    return {"attention": attention, "test_by_length": bands}


if __name__ == "__main__":
    (out := runs_folder(__doc__) / "toy-bottleneck").mkdir(exist_ok=True)
    models = {name: measure(attention, out) for name, attention in MODELS.items()}
    record("toy-bottleneck", {"settings": RECIPE, "models": models})
