"""A tiny model and a toy task that need no download."""

import csv
import dataclasses
import functools
import itertools
import json
import random
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import typer
from flax import nnx
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import nlm_jax
from nlm_jax.api.train import configured, plan
from nlm_jax.cli.commands import app
from nlm_jax.models import PRESETS, Decoder, EncoderDecoder
from nlm_jax.parameters import join_parameters, split_parameters

RELEASED = Path(__file__).parent / "released"
INPUTS = Path(__file__).parent / "inputs"  # small files of awkward kinds, with model-made labels
NLM = [sys.executable, "-m", "nlm_jax"]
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
SMALL = {  # a preset cut down to what trains in seconds
    "model.layers": 1,
    "model.width": 32,
    "model.heads": 2,
    "model.dropout": 0,
    "train.precision": "float32",
    "optim.lr": 1e-2,
    "mesh.data": 1,
}


def _tiny(preset, **changes):
    sizes = {"vocab_size": 12, "layers": 2, "width": 16, "heads": 4, "feed_forward_width": 24}
    return dataclasses.replace(PRESETS[preset], **sizes, **changes)


SHAPES = {
    "gpt2": _tiny("nanogpt"),
    "llama": _tiny("llama-tiny", key_value_heads=2, tied_output=False),
    "window": _tiny("llama-tiny", window=3),
    "local and global": _tiny(
        "llama-tiny", window=3, layer_types=("local", "global"), local_rotary_base=50.0
    ),
    "original": _tiny("transformer-tiny", start_id=1),
    "t5": _tiny(
        "transformer-tiny", positions="relative", norm_first=True, head_width=6, decoder_layers=3
    ),
}


@functools.cache
def random_model(shape):
    """Build a generative model with weights large enough for attention to matter."""
    kind = Decoder if SHAPES[shape].causal else EncoderDecoder
    return randomised(lambda rngs: kind(SHAPES[shape], rngs=rngs))


def randomised(make):
    graph, outlines = split_parameters(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    generator = np.random.default_rng(0)
    values = {
        name: generator.normal(name.endswith("scale"), 0.3, outline.shape).astype(np.float32)
        for name, outline in outlines.items()
    }
    return join_parameters(graph, {name: jnp.asarray(value) for name, value in values.items()})


@nnx.jit
def run(module, *inputs):
    """Call a module as one program, which compiles sooner than each operation on its own."""
    return module(*inputs)


def write_tiny_bert(folder, width=16, layers=2, positions=32):
    """Write a random BERT with no head, under the names that Transformers uses."""
    generator, tensors = np.random.default_rng(0), {}

    def add(name, *shape, bias=True):
        scale = np.ones(shape) if len(shape) == 1 else generator.normal(0, 0.1, shape)
        tensors[f"bert.{name}.weight"] = scale.astype(np.float32)
        if bias:
            tensors[f"bert.{name}.bias"] = generator.normal(0, 0.02, shape[0]).astype(np.float32)

    for name, rows in {"word": len(VOCABULARY), "position": positions, "token_type": 2}.items():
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
        "max_position_embeddings": positions,
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def reviews(count, seed=0):
    """Make texts of unequal length, each with one word that decides its label."""
    generator, rows = random.Random(seed), []
    for number in range(count):
        label, words = ("positive", GOOD) if number % 2 else ("negative", BAD)
        text = [*generator.choices(FILLER, k=generator.randint(2, 9)), generator.choice(words)]
        generator.shuffle(text)
        rows.append((" ".join(text), label))
    return rows


def story(lines, seed=0):
    return "".join(f"{text}.\n" for text, _ in reviews(lines, seed))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def shown(task, path, *flags):
    """Return what `nlm data` reads from a file, or its message if it refuses the file."""
    result = nlm("data", task, path, "--json", *flags)
    assert result.exit_code in (0, 2), result.exception
    return result.stderr if result.exit_code else json.loads(result.stdout)


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def train(model, data, out, settings=None, task="classify", **arguments):
    settings = QUICK | (settings or {})
    return nlm_jax.train(task, model=model, data=data, out=out, settings=settings, **arguments)


def planned(task, settings, devices=None):
    return plan(configured(task, None, {}, settings), devices)


def as_flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def nlm(*arguments, env=None):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], env=env)


def commands(command=None, name="nlm"):
    command = command or typer.main.get_command(app)
    yield name, command
    for own, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {own}")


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


def _labels(drawing):
    """List each text that is drawn, with its box and size, but not an axis's spare ones."""
    from matplotlib.text import Text

    from nlm_jax.figures.drawing import styled

    found, draw = {}, Text.draw

    def recording(text, renderer):
        if text.get_visible() and text.get_text().strip():
            box = text.get_window_extent(renderer).padded(-1)
            found[id(text)] = text.get_text(), box, text.get_fontsize()
        draw(text, renderer)

    with styled(), mock.patch.object(Text, "draw", recording), warnings.catch_warnings():
        warnings.filterwarnings("error", message="Glyph")
        drawing.figure.draw_without_rendering()
    return list(found.values())


def texts_in(drawing):
    return [text for text, *_ in _labels(drawing)]


def assert_legible(drawing, least_size=0):
    """Check that no label is clipped, on another, or too small."""
    labels, page = _labels(drawing), drawing.figure.bbox
    assert labels
    for text, box, size in labels:
        assert size >= least_size or text == drawing.origin, (drawing.name, text, size)
        assert page.contains(*box.p0) and page.contains(*box.p1), (drawing.name, text)
    for (text, box, _), (other, beside, _) in itertools.combinations(labels, 2):
        assert not box.overlaps(beside), (drawing.name, text, other)


def assert_is_a_slide(drawing):
    assert drawing.figure.get_size_inches().tolist() == pytest.approx([40 / 3, 7.5])
    assert_legible(drawing, least_size=18)
    assert drawing.origin, drawing.name
