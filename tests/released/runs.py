"""The tiny runs that are stored for each format. Those of a released format never change.

python -m tests.released.runs    # writes those of a new format, when it is released
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx

import nlm_jax
from nlm_jax.files import FORMAT_VERSION, write_json

HERE = Path(__file__).resolve().parent
TEXTS = ["the film was great", "film"]
SETTINGS = {"train.steps": 6, "train.checkpoint_every": 3, "train.eval_every": 6}
SETTINGS |= {"train.batch_size": 4, "train.precision": "float32", "mesh.data": 1, "model.width": 8}
NETWORK = {"model.layers": 1, "model.dropout": 0.1, "tokenizer.name": "word"}
NETWORK |= {"data.max_length": 16, "optim.lr": 0.01, "decode.max_new_tokens": 4}
TRANSFORMER = NETWORK | {"model.heads": 2}
DEEP = TRANSFORMER | {"model.layers": 3, "model.attention_dropout": 0.1}
TUNED = {"model.width": None, "optim.lr": 0.01, "decode.max_new_tokens": 4}
RUNS = {  # the task, the model, the data and the settings
    "encoder": ("classify", "bert-tiny", "reviews.csv", TRANSFORMER),
    "decoder": ("lm", "llama-tiny", "story.txt", TRANSFORMER),
    "encoder-decoder": ("translate", "transformer-tiny", "pairs.tsv", TRANSFORMER),
    "deep-encoder": ("classify", "bert-tiny", "reviews.csv", DEEP),
    "deep-encoder-decoder": (
        "translate",
        "transformer-tiny",
        "pairs.tsv",
        DEEP | {"model.window": 2},
    ),
    "rnn": ("translate", "rnn-bahdanau", "pairs.tsv", NETWORK),
    "bilm": ("bilm", "elmo-tiny", "story.txt", NETWORK),
    "word2vec": ("word2vec", "skip-gram", "story.txt", {}),
    "masked": ("mlm", "bert-tiny", "story.txt", TRANSFORMER),
    "folds": ("classify", "masked/model", "reviews.csv", TUNED | {"train.eval_every": None}),
    "lora": ("lm", "decoder/model", "story.txt", TUNED | {"train.lora_rank": 2}),
    "triplets": ("embed", "masked/model", "triplets.jsonl", TUNED | {"data.eval_share": 0.2}),
    "tagger": ("tag", "masked/model", "spans.jsonl", TUNED | {"train.eval_every": None}),
}


def train(name):
    """In the working folder, which has the data."""
    task, model, data, settings = RUNS[name]
    return nlm_jax.train(task, model=model, data=data, out=name, settings=SETTINGS | settings)


def fit():
    """Train a bare module with Muon, and return what it gives for one input."""

    def loss(module, x, key):
        return ((module(x) - np.pi * x[:, :2]) ** 2).mean()

    def batch(step):
        return np.random.RandomState(step).normal(size=(8, 4))

    settings = {"train.checkpoint_every": 3, "optim.name": "muon", "optim.lr": 0.1, "mesh.data": 1}
    module = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    trained = nlm_jax.fit(module, loss, batch, steps=6, out="fit", settings=settings)
    return trained(np.ones(4)).tolist()


def outputs(model):
    settings = {"decode.max_new_tokens": 4}
    texts = [f"{text} [MASK]" for text in TEXTS] if model.task == "mlm" else TEXTS
    predictions = [] if model.task in ("bilm", "embed") else model(texts, settings=settings)
    return {"predictions": predictions, "embeddings": model.embed(TEXTS).tolist()}


def write_records(reviews):
    triplets = ({"answer": text[4:], "question": text, "negative": "dull"} for text, _ in reviews)
    spans = (
        {"text": f"{text} films", "label": [[len(text) + 1, len(text) + 5, "X"]]}
        for text, _ in reviews
    )
    for name, records in {"triplets": triplets, "spans": spans}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def main():
    from tests import helpers

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        reviews = helpers.reviews(40)
        helpers.write_csv(Path("reviews.csv"), [("text", "label"), *reviews])
        Path("story.txt").write_text(helpers.story(40))
        pairs = (f"{text}\t{' '.join(text.split()[::-1])}\n" for text, _ in reviews)
        Path("pairs.tsv").write_text("source\ttarget\n" + "".join(pairs))
        write_records(reviews)
        found = {name: outputs(train(name)) for name in RUNS}
        write_json(Path("outputs.json"), found | {"fit": fit()})
        # Orbax notes a checkpoint's whole path, and an adapter that of its base.
        for file in (*Path().rglob("commit_success.txt"), *Path().rglob("adapter_config.json")):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        never_read = shutil.ignore_patterns("tensorboard", "report.html", ".lock")
        shutil.copytree(scratch, HERE / f"format-{FORMAT_VERSION}", ignore=never_read)


if __name__ == "__main__":
    main()
