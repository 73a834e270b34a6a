"""The inputs of each kind of work, made once and given to every side.

python -m experiments.benchmarks.speed.jobs ROW FOLDER
"""

import json
import math
import os
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from experiments.benchmarks.speed.rows import ROWS
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.examples import read_dataset
from nlm_jax.hub.opening import find_model, find_tokenizer
from nlm_jax.tokenizers import Tokenizer, train_tokenizer

Job = dict[str, Any]
DATA = Path(os.environ.get("NLM_DATA", ""))
GROUP = 50  # batches that Transformers' Trainer sorts together, with group_by_length
CONTEXT = 64
NEW_TOKENS = 64


def fine_tune(job: Job, folder: Path) -> Job:
    tokenizer = Tokenizer.load(find_tokenizer(job["model"]))
    train, held_out = (_glue(job["data"], split) for split in ("train", "dev"))
    batches = _batches(train, lambda example: len(tokenizer.encode(*example[:-1])), job)
    names = ["sentence1", "sentence2", "label"] if len(train[0]) == 3 else ["text", "label"]
    return _with_files(batches, held_out[: job["held_out"]], names, folder)


def train_lm(job: Job, folder: Path) -> Job:
    """Prepare one epoch of the start of the text."""
    text = (DATA / "tinyshakespeare/input.txt").read_text(encoding="utf-8")
    size = job["steps"] * job["batch_size"] * CONTEXT + 1
    parts = {"train": text[:size], "held_out": text[-200 * CONTEXT - 1 :]}
    train_tokenizer("character", text, 1000).save(folder / "tokenizer")
    for name, part in parts.items():
        (folder / f"{name}.txt").write_text(part, encoding="utf-8")
    files = {name: str(folder / f"{name}.txt") for name in parts}
    return {"files": files, "tokenizer": str(folder / "tokenizer"), "context": CONTEXT}


def train_translator(job: Job, folder: Path) -> Job:
    train, held_out = (
        list(zip(_lines(f"{split}.de"), _lines(f"{split}.en"), strict=True))
        for split in ("train", "val")
    )
    tokenizer = train_tokenizer("sentencepiece-bpe", (t for pair in train for t in pair), 6000)
    tokenizer.framed("end").save(folder / "tokenizer")
    batches = _batches(train, lambda pair: max(map(len, tokenizer.encode_bare(pair))), job)
    made = _with_files(batches, held_out[:128], ["source", "target"], folder)
    return made | {"tokenizer": str(folder / "tokenizer")}


def embed(job: Job, folder: Path) -> Job:
    onnx = hf_hub_download(job["onnx"], "onnx/model.onnx")
    return _texts(job) | {"onnx": onnx, "tokenizer_file": _tokenizer_file(job)}


def _texts(job: Job) -> Job:
    """Choose whole sentences for single calls, since most of the training set is short phrases."""
    split = "dev" if job.get("singly") else "train"
    return {"texts": [text for text, _ in _glue("SST-2", split)[: job["texts"]]]}


def _tokenizer_file(job: Job) -> str:
    return hf_hub_download(job["model"], "tokenizer.json")


def predict(job: Job, folder: Path) -> Job:
    return _texts(job) | _classifier(job["model"], folder)


def continue_text(job: Job, folder: Path) -> Job:
    from ctranslate2.converters import TransformersConverter

    converted = TransformersConverter(job["model"]).convert(str(folder / "ctranslate2"))
    files = {"ctranslate2": converted, "tokenizer_file": _tokenizer_file(job)}
    starts = (" ".join(line.split()[:6]) for line in _lines("val.en"))
    return {"texts": list(starts)[: job["prompts"]], "new_tokens": NEW_TOKENS} | files


def translate(job: Job, folder: Path) -> Job:
    texts = [f"translate English to German: {line}" for line in _lines("val.en")[: job["texts"]]]
    return {"texts": texts, "new_tokens": NEW_TOKENS}


def predict_once(job: Job, folder: Path) -> Job:
    return _classifier(job["model"], folder) | {"texts": ["This movie is great"]}


def train_once(job: Job, folder: Path) -> Job:
    train, size = _glue("MRPC", "train"), 32
    batches = {"shuffled": [train[at : at + size] for at in range(0, len(train), size)]}
    made = _with_files(batches, _glue("MRPC", "dev"), ["sentence1", "sentence2", "label"], folder)
    return made | {"batch_size": size}


def _batches(examples: Sequence[Any], length: Callable[[Any], int], job: Job) -> Job:
    """Batch the same examples in two ways: by like lengths, and shuffled.

    A short run takes evenly spaced batches of a whole group, so it has a long run's padding.
    """
    draws, size, steps = random.Random(0), job["batch_size"], job["steps"]
    pool = draws.sample(examples, math.ceil(steps / GROUP) * GROUP * size)
    groups = (
        sorted(pool[at : at + GROUP * size], key=length) for at in range(0, len(pool), GROUP * size)
    )
    alike = [group[at : at + size] for group in groups for at in range(0, len(group), size)]
    grouped = [alike[int((step + 0.5) * len(alike) / steps)] for step in range(steps)]
    draws.shuffle(grouped)
    mixed = draws.sample([example for batch in grouped for example in batch], steps * size)
    return {"grouped": grouped, "shuffled": [mixed[step::steps] for step in range(steps)]}


def _with_files(batches: Job, held_out: Sequence[Any], names: list[str], folder: Path) -> Job:
    parts = {"train": [e for batch in batches["shuffled"] for e in batch], "held_out": held_out}
    for name, examples in parts.items():
        lines = (json.dumps(dict(zip(names, example, strict=True))) + "\n" for example in examples)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    files = {name: str(folder / f"{name}.jsonl") for name in parts}
    return {"batches": batches, "held_out": held_out, "files": files}


def _classifier(model: str, folder: Path) -> Job:
    """Save a classifier with a random head, which costs what a trained one does."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    for kind in (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer):
        kind.from_pretrained(model).save_pretrained(folder / "classifier")
    return {"model": str(folder / "classifier")}


def _glue(name: str, split: str) -> list[tuple[Any, ...]]:
    examples = read_dataset(str(DATA / f"glue/{name}/{split}.tsv"), DataConfig(), "class").examples
    return [(*example.texts, int(example.label)) for example in examples]


def _lines(name: str) -> list[str]:
    return (DATA / "multi30k" / name).read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    row, scratch = ROWS[sys.argv[1]], Path(sys.argv[2])
    if "model" in row.job:
        find_model(row.job["model"])  # so that no side's time has the download
    whole = row.job | {"work": row.work} | globals()[row.work](row.job, scratch)
    (scratch / "job.json").write_text(json.dumps(whole), encoding="utf-8")
