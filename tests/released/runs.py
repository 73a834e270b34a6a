"""The tiny runs that are stored for each format. Those of a released format never change.

python -m tests.released.runs    # writes those of a new format, when it is released
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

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
RUNS = {  # the task, the preset, the data and the settings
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
}


def train(name):
    """In the working folder, which has the data."""
    task, preset, data, settings = RUNS[name]
    return nlm_jax.train(task, model=preset, data=data, out=name, settings=SETTINGS | settings)


def outputs(model):
    settings = {"decode.max_new_tokens": 4}
    predictions = [] if model.task == "bilm" else model(TEXTS, settings=settings)
    return {"predictions": predictions, "embeddings": model.embed(TEXTS).tolist()}


def main():
    from tests import helpers

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        reviews = helpers.reviews(40)
        helpers.write_csv(Path("reviews.csv"), [("text", "label"), *reviews])
        Path("story.txt").write_text(helpers.story(40))
        pairs = (f"{text}\t{' '.join(text.split()[::-1])}\n" for text, _ in reviews)
        Path("pairs.tsv").write_text("source\ttarget\n" + "".join(pairs))
        write_json(Path("outputs.json"), {name: outputs(train(name)) for name in RUNS})
        for mark in Path().rglob("commit_success.txt"):  # where Orbax notes the whole path
            mark.write_text(mark.read_text().replace(f"{Path.cwd()}/", ""))
        never_read = shutil.ignore_patterns("tensorboard", "report.html", ".lock")
        shutil.copytree(scratch, HERE / f"format-{FORMAT_VERSION}", ignore=never_read)


if __name__ == "__main__":
    main()
