"""From text to tokens."""

import itertools
import os
import re
import textwrap
from typing import Any

from nlm_jax.config.run import DataConfig
from nlm_jax.console import visible
from nlm_jax.data.corpus import read_corpus
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, aside, column, grid, label, paragraph, row, titled
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import BERT, name_of
from nlm_jax.figures.shapes import chip, chips, matrix
from nlm_jax.hub.fetch import find_tokenizer
from nlm_jax.report.style import GREY
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.bpe import Merge, learn_merges, merged

GPT2 = "openai-community/gpt2"
TOKENIZERS = GPT2, BERT, "google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"
STRINGS = "unhappiness", "Pneumonoultramicroscopicsilicovolcanoconiosis", "大型语言模型", "🤗❤️🍾🎉"
QUESTIONS = (
    "Where is the library?",
    "¿Dónde está la biblioteca?",
    "Wo ist die Bibliothek?",
    "Kde je knihovna?",
    "Где находится библиотека?",
    "Πού είναι η βιβλιοθήκη;",
    "图书馆在哪里？",
    "図書館はどこですか？",
)
EXERCISE = "aab baac aab baac caaba aac"
MOST_MERGES, SHOWN_OF_A_CORPUS, READ_OF_A_CORPUS = 30, 60, 200_000
LEGEND = "_ is a space, ## goes on with a word, and \\xe5 is one byte of a character."


def token_splits(text: tuple[str, ...] = STRINGS, model: Any = GPT2) -> Sheet:
    """The slide's strings as words, characters and subwords."""
    tokenizer, lines, numbers = _tokenizer(model), [], {}

    def is_known(word: str) -> bool:
        forms = tokenizer.encode_bare([word, f" {word}"])
        return any(len(ids) == 1 and ids != [tokenizer.unknown_id] for ids in forms)

    for string in text:
        words = re.findall(r"[.,;:!?]|[^\s.,;:!?]+", string)
        numbers[string] = splits = {
            "words": [word if is_known(word) else "<unk>" for word in words],
            "characters": [*map(visible, string)],
            "subwords": _split(tokenizer, string),
        }
        levels = [[aside(f"{level}: {len(own)}"), chips(own, 620)] for level, own in splits.items()]
        heading = paragraph(string, 700, 12, bold=True)
        lines.append(column(heading, grid(levels, (10, 4), across=START), gap=4, align=START))
    return Sheet(
        "Subwords lie between too many unknown words and too many characters",
        column(*lines, gap=16, align=START),
        numbers,
        f"The subwords are those of {name_of(model)}, and a word is known if it is one of them. "
        + LEGEND,
    )


def bpe_merges(text: str = EXERCISE, data: Any = None, merges: int = 4) -> Sheet:
    """The BPE exercise, merge by merge, under both rules."""
    if merges > MOST_MERGES:
        raise NlmError(f"merges is {merges}.\nThe figure has room for {MOST_MERGES}.")
    texts = [text] if data is None else _beginning_of(os.fspath(data))
    sample, panels, numbers = "\n".join(texts)[:SHOWN_OF_A_CORPUS], [], {}
    for rule, crossing in {"across spaces": True, "within words": False}.items():
        found: list[Merge] = list(
            itertools.islice(learn_merges(texts, cross_spaces=crossing), merges)
        )
        lines = [[label(""), aside("at first"), label(""), chips([*map(visible, sample)], 640)]]
        for step, merge in enumerate(found, start=1):
            pair = row(chip(visible(merge.left), GREY), chip(visible(merge.right), GREY), gap=2)
            tokens = merged(sample, found[:step], cross_spaces=crossing)
            count = label(f"{merge.times:,} times")
            lines.append([label(str(step)), pair, count, chips([*map(visible, tokens)], 640)])
        if len(found) < merges:
            lines.append([label(""), label(""), label(""), aside("no pair is left that repeats")])
        panels.append(titled(f"Merging {rule}", grid(lines, (14, 6), [END, END, END, START])))
        numbers[rule] = [{"token": merge.token, "count": merge.times} for merge in found]
    about = (
        "The slide's table is the first. The rule of its next slide, never to cross words, gives "
        "another fourth merge."
        if texts == [EXERCISE]
        else f"The counts are of {sum(map(len, texts)):,} characters, of which the first are shown."
    )
    return Sheet(
        "BPE makes the commonest pair of neighbours a token, again and again",
        column(*panels, gap=22, align=START),
        numbers,
        f"_ is a space, and a tie goes to the pair that comes first. {about}",
    )


def playground(text: tuple[str, ...] = QUESTIONS[::3], model: tuple = TOKENIZERS) -> Sheet:
    """How real tokenizers split the same question."""
    splits = _splits(text, model)
    panels = []
    for string in text:
        lines = [
            [aside(name), label(str(len(own[string]))), chips(own[string])]
            for name, own in splits.items()
        ]
        heading = paragraph(string, 700, 12, bold=True)
        panels.append(column(heading, grid(lines, (10, 4), [START, END, START]), align=START))
    return Sheet(
        "Each tokenizer splits a text in its own way",
        column(*panels, gap=18, align=START),
        splits,
        f"The number is that of the tokens, without special ones. {LEGEND}",
    )


def token_counts(text: tuple[str, ...] = QUESTIONS, model: tuple = TOKENIZERS) -> Sheet:
    """Tokens for one question, in eight languages."""
    splits = _splits(text, model)
    counts = {name: {string: len(own[string]) for string in text} for name, own in splits.items()}
    columns = [
        matrix(
            [[own[string]] for string in text], "", text if number == 0 else (), digits=0, full=40
        )
        for number, own in enumerate(counts.values())
    ]
    names = [label(textwrap.fill(name, 14), 11) for name in counts]
    return Sheet(
        "The same meaning can cost very different numbers of tokens",
        grid([names, columns], (18, 6), across=END, down=END),
        counts,
        "A low count is not always good: one unknown token can stand for what is lost. The default "
        "questions are a model's translations of the first.",
    )


def _tokenizer(model: Any) -> Tokenizer:
    return getattr(model, "tokenizer", None) or Tokenizer.load(find_tokenizer(str(model)))


def _split(tokenizer: Tokenizer, text: str) -> list[str]:
    return tokenizer.labels(tokenizer.encode_bare([text])[0])


def _splits(texts: tuple[str, ...], models: tuple) -> dict[str, dict[str, list[str]]]:
    names = [name_of(model) for model in models]
    short = [name.rpartition("/")[2] for name in names]
    tokenizers = zip(short if len({*short}) == len(short) else names, models, strict=True)
    return {
        name: {text: _split(tokenizer, text) for text in texts}
        for name, tokenizer in ((name, _tokenizer(model)) for name, model in tokenizers)
    }


def _beginning_of(source: str) -> list[str]:
    texts, room = [], READ_OF_A_CORPUS
    for passage in read_corpus(source, DataConfig()).passages():
        texts.append(passage.text[:room])
        if (room := room - len(passage.text)) <= 0:
            break
    return texts


FIGURES = token_splits, bpe_merges, playground, token_counts
