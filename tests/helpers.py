"""A tiny model and a toy task that need no download."""

import csv
import json
import random

import numpy as np
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import nlm_jax
from nlm_jax.cli.commands import app

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GOOD, BAD = ["great", "lovely", "fine"], ["awful", "dull", "poor"]
FILLER = ["the", "a", "film", "book", "plot", "was", "is", "very", "quite", "and", "this", "it"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER, "##s", "."]
QUICK = {
    "train.steps": 200,
    "train.batch_size": 16,
    "train.precision": "float32",
    "train.eval_every": 50,
    "optim.lr": 5e-3,
    "mesh.data": 1,
}


def write_tiny_bert(folder, width=16, layers=2):
    """A random BERT with no head, under the names that Transformers uses."""
    generator, tensors = np.random.default_rng(0), {}

    def add(name, *shape, bias=True):
        scale = np.ones(shape) if len(shape) == 1 else generator.normal(0, 0.1, shape)
        tensors[f"bert.{name}.weight"] = scale.astype(np.float32)
        if bias:
            tensors[f"bert.{name}.bias"] = generator.normal(0, 0.02, shape[0]).astype(np.float32)

    for name, rows in {"word": len(VOCABULARY), "position": 32, "token_type": 2}.items():
        add(f"embeddings.{name}_embeddings", rows, width, bias=False)
    add("embeddings.LayerNorm", width)
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            add(f"{layer}.attention.{name}", width, width)
        add(f"{layer}.attention.output.LayerNorm", width)
        add(f"{layer}.intermediate.dense", 2 * width, width)
        add(f"{layer}.output.dense", width, 2 * width)
        add(f"{layer}.output.LayerNorm", width)
    add("pooler.dense", width, width)
    config = {
        "model_type": "bert",
        "vocab_size": len(VOCABULARY),
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "intermediate_size": 2 * width,
        "max_position_embeddings": 32,
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def reviews(count, seed=0):
    """Texts of unequal length, each with one word that decides its label."""
    generator, rows = random.Random(seed), []
    for number in range(count):
        label, words = ("positive", GOOD) if number % 2 else ("negative", BAD)
        text = [*generator.choices(FILLER, k=generator.randint(2, 9)), generator.choice(words)]
        generator.shuffle(text)
        rows.append((" ".join(text), label))
    return rows


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def train(model, data, out, settings=None, task="classify", **arguments):
    settings = QUICK | (settings or {})
    return nlm_jax.train(task, model=model, data=data, out=out, settings=settings, **arguments)


def as_flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def nlm(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def logged(run):
    return json_lines((run / "metrics.jsonl").read_text())


def saved_weights(run):
    return load_file(run / "model" / "model.safetensors")


def assert_same_weights(one, other):
    one, other = saved_weights(one), saved_weights(other)
    assert one.keys() == other.keys()
    for name in one:
        assert one[name].tobytes() == other[name].tobytes(), name


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
