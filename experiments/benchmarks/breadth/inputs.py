"""The public data sets as records that every side reads."""

import csv
import json
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any] | str  # A string is a line of plain text.


def _text(name: str) -> str:
    return Path(os.environ["NLM_DATA"], name).read_text(encoding="utf-8")


def _cells(name: str) -> Iterator[list[str]]:
    return (line.split("\t") for line in _text(name).splitlines())


def intents() -> Iterator[Record]:
    return csv.DictReader(_text("banking77/train.csv").splitlines(keepends=True))


def similarities() -> Iterator[Record]:
    _, *rows = _cells("glue/STS-B/train.tsv")
    return ({"sentence1": row[7], "sentence2": row[8], "label": float(row[9])} for row in rows)


def endings() -> Iterator[Record]:
    for _, prompt, *choices, label in _cells("codah/full_data.tsv"):
        yield {"prompt": prompt, "choices": choices, "label": int(label)}


def names() -> Iterator[Record]:
    for sentence in _text("conll2003/eng.train").strip().split("\n\n"):
        rows = [line.split() for line in sentence.splitlines()]
        if rows[0][0] != "-DOCSTART-":
            yield {"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]}


def questions() -> Iterator[Record]:
    articles = json.loads(_text("squad_v1.1/dev-v1.1.json"))["data"]
    for paragraph in (each for article in articles for each in article["paragraphs"]):
        for asked in paragraph["qas"]:
            answer = asked["answers"][0]
            texts = {"question": asked["question"], "context": paragraph["context"]}
            yield texts | {"answer": answer["text"], "answer_start": answer["answer_start"]}


def matches() -> Iterator[Record]:
    for _, question, sentence, label in _cells("glue/QNLI/dev.tsv"):
        if label == "entailment":
            yield {"query": question, "pos": sentence}


def translations() -> Iterator[Record]:
    sides = (_text(f"multi30k/train.{language}").split("\n") for language in ("en", "de"))
    for source, target in zip(*sides, strict=True):
        if len(target.split()) > 2:
            yield {"source": f"translate English to German: {source}", "target": target}


def lines() -> Iterator[Record]:
    return (
        line.replace("<unk>", "unknown").strip() for line in _text("ptb/ptb.train.txt").splitlines()
    )


def sentences() -> Iterator[Record]:
    return ({"text": line} for line in lines())


def masked() -> Iterator[Record]:
    return ({"text": " ".join([*str(line).split()[:-1], "[MASK]"])} for line in lines())


def words() -> Iterator[Record]:
    """Yield words so common that the smallest corpus gives each a vector."""
    return ({"text": word} for word in ("market", "company", "year", "stock", "said") * 2000)


def analogies() -> Iterator[Record]:
    rows = _text("word_vectors_eval/questions-words.txt").lower().splitlines()
    return (row for row in rows if not row.startswith(":"))


def write(source: Callable[[], Iterator[Record]], part: slice, stem: Path) -> str:
    """Write a part of the shuffled records, and return the file's path."""
    records = list(source())
    random.Random(0).shuffle(records)
    is_plain = isinstance(records[0], str)
    path = stem.with_suffix(".txt" if is_plain else ".jsonl")
    written = (each if is_plain else json.dumps(each) for each in records[part])
    path.write_text("".join(f"{line}\n" for line in written), encoding="utf-8")
    return str(path)


def read(path: str) -> list[Any]:
    with Path(path).open(encoding="utf-8") as file:
        return [line.strip() if path.endswith(".txt") else json.loads(line) for line in file]
