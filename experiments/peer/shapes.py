"""Each fine-tuning shape as Transformers' example scripts do it: features, and a score."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Features = list[dict[str, Any]]  # the model's inputs and labels; "about" is for scoring
IGNORED = -100


class Shape(NamedTuple):
    model_class: str
    features: Callable[[Path, Any, int, list[str]], Features]
    score: Callable[[Features, list[np.ndarray], list[str]], float]


def rows_of(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8-sig").rstrip("\n").split("\n")]


def texts(path: Path, tokenizer: Any, length: int, labels: list[str]) -> Features:
    """SST-2's layout or MRPC's."""
    rows = [(row[:1], row[1]) if len(row) == 2 else (row[3:], row[0]) for row in rows_of(path)[1:]]
    return [
        {**tokenizer(*own, truncation=True, max_length=length), "labels": int(label)}
        for own, label in rows
    ]


def choices(path: Path, tokenizer: Any, length: int, labels: list[str]) -> Features:
    """CODAH's layout."""
    return [
        {
            **tokenizer([prompt] * 4, endings, truncation=True, max_length=length),
            "labels": int(gold),
        }
        for _, prompt, *endings, gold in rows_of(path)
    ]


def accuracy(features: Features, logits: list[np.ndarray], labels: list[str]) -> float:
    return float(np.mean(np.argmax(logits, -1) == [one["labels"] for one in features]))


def words(path: Path, tokenizer: Any, length: int, labels: list[str]) -> Features:
    """CoNLL-2003, turned into IOB2. Each word's first token has its tag."""
    features = []
    for block in path.read_text("utf-8").strip().split("\n\n"):
        rows = [line.split() for line in block.split("\n")]
        if rows[0][0] == "-DOCSTART-":
            continue
        tags = [row[-1] for row in rows]
        tags = [
            "B" + tag[1:] if tag[0] == "I" and tag[1:] != before[1:] else tag
            for before, tag in zip(["O", *tags], tags, strict=False)
        ]
        encoding = tokenizer([row[0] for row in rows], is_split_into_words=True)
        owners = encoding.word_ids()
        targets = [
            IGNORED if word in (None, before) else labels.index(tags[word])
            for before, word in zip([None, *owners], owners, strict=False)
        ]
        features.append({**encoding, "labels": targets})
    return features


def chunks(tags: list[str]) -> Iterator[tuple[int, int, str]]:
    start = 0
    for at, (before, tag) in enumerate(zip(["O", *tags], [*tags, "O"], strict=True)):
        if tag != "I" + before[1:]:
            if before != "O":
                yield start, at, before[2:]
            start = at


def entity_f1(features: Features, logits: list[np.ndarray], labels: list[str]) -> float:
    right = total = 0
    for one, scores in zip(features, logits, strict=True):
        firsts = [at for at, target in enumerate(one["labels"]) if target != IGNORED]
        true = set(chunks([labels[one["labels"][at]] for at in firsts]))
        found = set(chunks([labels[scores[at].argmax()] for at in firsts]))
        right, total = right + len(true & found), total + len(true) + len(found)
    return 2 * right / total


def windows(path: Path, tokenizer: Any, length: int, labels: list[str]) -> Features:
    """SQuAD's questions, each with the windows of its paragraph."""
    articles, features = json.loads(path.read_text("utf-8"))["data"], []
    for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
        for qa in paragraph["qas"]:
            context, answer = paragraph["context"], qa["answers"][0]
            encoding = tokenizer(
                qa["question"].lstrip(),
                context,
                truncation="only_second",
                max_length=length,
                stride=128,
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
            ends = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
            for number, offsets in enumerate(encoding["offset_mapping"]):
                found = [encoding.char_to_token(number, at, sequence_index=1) for at in ends]
                first, last = (0, 0) if None in found else found
                own = [at for at, text in enumerate(encoding.sequence_ids(number)) if text == 1]
                inputs = {name: encoding[name][number] for name in tokenizer.model_input_names}
                targets = {"start_positions": first, "end_positions": last}
                features.append(inputs | targets | {"about": (qa, context, offsets, own)})
    return features


def bag(text: str) -> Counter[str]:
    plain = "".join(c for c in text.lower() if c not in string.punctuation)
    return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())


def answer_f1(features: Features, logits: list[np.ndarray], labels: list[str]) -> float:
    """Of the best span of up to 30 tokens, among each window's 20 best starts and ends."""
    best: dict[str, tuple[float, float]] = {}
    for one, scores in zip(features, logits, strict=True):
        qa, context, offsets, own = one["about"]
        starts, ends = (sorted(own, key=lambda at: -side[at])[:20] for side in scores.T)
        spans = [
            (scores[s, 0] + scores[e, 1], s, e) for s in starts for e in ends if 0 <= e - s < 30
        ]
        score, first, last = max(spans, default=(-np.inf, 0, 0))
        ours = bag(context[offsets[first][0] : offsets[last][1]])
        f1 = max(
            2 * (ours & true).total() / max(ours.total() + true.total(), 1)
            for true in (bag(answer["text"]) for answer in qa["answers"])
        )
        best[qa["id"]] = max(best.get(qa["id"], (-np.inf, 0.0)), (score, f1))
    return float(np.mean([f1 for _, f1 in best.values()]))


SHAPES = {
    "classify": Shape("AutoModelForSequenceClassification", texts, accuracy),
    "choose": Shape("AutoModelForMultipleChoice", choices, accuracy),
    "tag": Shape("AutoModelForTokenClassification", words, entity_f1),
    "answer": Shape("AutoModelForQuestionAnswering", windows, answer_f1),
}
