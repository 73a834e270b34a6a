"""Each task's records as Transformers' examples, with the head and the collator for them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import transformers

from experiments.benchmarks.breadth.rows import WINDOW

Rows = list[dict[str, Any]]
IGNORED = -100


def classes(task: str, rows: Rows) -> list[Any]:
    if task == "tag":
        return sorted({tag for row in rows for tag in row["tags"]})
    return sorted({row["label"] for row in rows}) if task == "classify" else []


def _apart(encoded: Any, **labels: list[Any]) -> Rows:
    columns = dict(encoded) | labels
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _classify(tokenizer: Any, rows: Rows, index: dict[str, int]) -> Rows:
    encoded = tokenizer([row["text"] for row in rows], truncation=True)
    return _apart(encoded, labels=[index.get(row["label"], 0) for row in rows])


def _regress(tokenizer: Any, rows: Rows, _: dict[str, int]) -> Rows:
    encoded = tokenizer([(row["sentence1"], row["sentence2"]) for row in rows], truncation=True)
    return _apart(encoded, labels=[row["label"] for row in rows])


def _choose(tokenizer: Any, rows: Rows, _: dict[str, int]) -> Rows:
    pairs = ([(row["prompt"], choice) for choice in row["choices"]] for row in rows)
    labels = (row["label"] for row in rows)
    return [{**tokenizer(some), "labels": label} for some, label in zip(pairs, labels, strict=True)]


def _tag(tokenizer: Any, rows: Rows, index: dict[str, int]) -> Rows:
    encoded = tokenizer([row["tokens"] for row in rows], is_split_into_words=True, truncation=True)
    labels = [
        [IGNORED if word is None else index.get(row["tags"][word], 0) for word in each.word_ids]
        for row, each in zip(rows, encoded.encodings, strict=True)
    ]
    return _apart(encoded, labels=labels)


def _answer(tokenizer: Any, rows: Rows, _: dict[str, int]) -> Rows:
    encoded = tokenizer([(row["question"], row["context"]) for row in rows], truncation=True)
    starts, ends = [], []
    for row, each in zip(rows, encoded.encodings, strict=True):
        starts.append(each.char_to_token(row["answer_start"], 1) or 0)
        ends.append(each.char_to_token(row["answer_start"] + len(row["answer"]) - 1, 1) or 0)
    return _apart(encoded, start_positions=starts, end_positions=ends)


def _mlm(tokenizer: Any, rows: Rows, _: dict[str, int]) -> Rows:
    return _apart(tokenizer([row["text"] for row in rows], truncation=True, max_length=WINDOW))


def _lm(tokenizer: Any, rows: Rows, _: dict[str, int]) -> Rows:
    ids = tokenizer("".join(row["text"] + tokenizer.eos_token for row in rows)).input_ids
    return [{"input_ids": ids[start : start + WINDOW]} for start in range(0, len(ids), WINDOW)]


def _translate(tokenizer: Any, rows: Rows, _: dict[str, int]) -> Rows:
    sources, targets = ([row[key] for row in rows] for key in ("source", "target"))
    return _apart(tokenizer(sources, text_target=targets, truncation=True))


class Kind(NamedTuple):
    head: str  # the end of the name of its AutoModel class
    examples: Callable[[Any, Rows, dict[str, int]], Rows]
    collator: Callable[[Any], Any] = transformers.DataCollatorWithPadding


KINDS = {
    "classify": Kind("SequenceClassification", _classify),
    "regress": Kind("SequenceClassification", _regress),
    "choose": Kind("MultipleChoice", _choose, transformers.DataCollatorForMultipleChoice),
    "tag": Kind("TokenClassification", _tag, transformers.DataCollatorForTokenClassification),
    "answer": Kind("QuestionAnswering", _answer),
    "mlm": Kind("MaskedLM", _mlm, transformers.DataCollatorForLanguageModeling),
    "lm": Kind("CausalLM", _lm, partial(transformers.DataCollatorForLanguageModeling, mlm=False)),
    "translate": Kind("Seq2SeqLM", _translate, transformers.DataCollatorForSeq2Seq),
}
