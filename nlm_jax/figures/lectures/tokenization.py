"""From text to tokens."""

import itertools
import os
import re
import textwrap
from itertools import pairwise
from typing import Any

from nlm_jax.config.run import DataConfig
from nlm_jax.console import visible
from nlm_jax.data.layouts.corpus import read_corpus
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import CENTRE, END, START, Box, column, flow, grid, overlay, row
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.subjects import BERT, COMPUTED, name_of
from nlm_jax.figures.roles import MARK, TOKEN
from nlm_jax.figures.shapes import Line, bar, chip, chips, table
from nlm_jax.figures.text import aside, label, paragraph
from nlm_jax.figures.wires import Wire, wired
from nlm_jax.hub.opening import find_tokenizer
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.bpe import Merge, learn_merges, merged
from nlm_jax.tokenizers.tokenizer import BYTE_OF

GPT2 = "openai-community/gpt2"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
TOKENIZERS = GPT2, BERT, "google-bert/bert-base-multilingual-cased", XLM_ROBERTA
STRINGS = "unhappiness", "大型语言模型", "🤗🍾🎉", "Pneumonoultramicroscopicsilicovolcanoconiosis"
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
RULES = {"across spaces": True, "within words": False}
UNKNOWN = ("[UNK]", "<unk>")
MOST_MERGES = 30
MOST_APPLIED = 8
MOST_BYTES = 40
TALLEST = 350  # points, beyond which the text is shown once, and not beside each merge
SHOWN_OF_A_CORPUS, READ_OF_A_CORPUS = 30, 200_000
LEGEND = "_ is a space, ## goes on with a word, and \\xe5 is one byte of a character."


def token_splits(text: tuple[str, ...] = STRINGS, model: Any = XLM_ROBERTA) -> Sheet:
    """The slide's strings as words, subwords and characters."""
    tokenizer = _tokenizer(model)
    numbers = {}

    def whole(word: str) -> str:
        (ids,) = tokenizer.encode_bare([word])
        return word.strip() if len(ids) == 1 and ids != [tokenizer.unknown_id] else "<unk>"

    for string in text:
        numbers[string] = {
            "words": [*map(whole, re.findall(r" ?(?:[.,;:!?]|[^\s.,;:!?]+)", string))],
            "subwords": _split(tokenizer, string),
            "characters": [*map(visible, string)],
        }
    panels = [
        grid(_listed(string, numbers[string], 720, 740, "<unk>")[:-1], (14, 3), [START, END, START])
        for string in text
    ]
    counts = [[*map(len, splits.values())] for splits in numbers.values()]
    return Sheet(
        "Subwords lie between whole words and characters"
        if all(own == sorted(own) for own in counts)
        else "A text can be split into words, subwords or characters",
        flow(panels, 900, gap=18),
        numbers,
        f"The subwords are those of {name_of(model)}, and a word is known if it is one of them. "
        f"A byte-level tokenizer can take more subwords than characters. {LEGEND}",
        origin=f"The subwords of a real tokenizer: {name_of(model)}",
    )


def bpe_merges(
    text: str = EXERCISE, data: Any = None, merges: int = 4, rule: str | None = None
) -> Sheet:
    """The BPE exercise, merge by merge."""
    if merges > MOST_MERGES:
        raise NlmError(f"merges is {merges}.\nThe figure has room for {MOST_MERGES}.")
    texts = [text] if data is None else _beginning_of(os.fspath(data))
    is_exercise = texts == [EXERCISE]
    if (rule := rule or ("across spaces" if is_exercise else "within words")) not in RULES:
        raise NlmError(f"rule is {rule!r}.\nGive {' or '.join(map(repr, RULES))}.")
    learned = {
        name: list(itertools.islice(learn_merges(texts, cross_spaces=crossing), merges))
        for name, crossing in RULES.items()
    }
    found = learned[rule]
    sample = "\n".join(texts)
    if data is not None and len(sample) > SHOWN_OF_A_CORPUS:
        sample = sample[: SHOWN_OF_A_CORPUS - 1] + "…"

    def after(step: int) -> Box:
        tokens = merged(sample, found[:step], cross_spaces=RULES[rule])
        return chips([*map(visible, tokens)], 680, visible(found[step - 1].token) if step else None)

    def described(step: int, merge: Merge) -> list[Box]:
        pair = label(f"{visible(merge.left)} + {visible(merge.right)}", bold=True)
        return [from_frame(step + 1, box) for box in (pair, label(f"{merge.times:,}"))]

    listed = [described(step, merge) for step, merge in enumerate(found, start=1)]
    if not found or (len(found) + 1) * (after(0).height + 8) <= TALLEST:
        steps = [[*own, from_frame(n + 1, after(n))] for n, own in enumerate(listed, start=1)]
        gaps = 22, min(26, TALLEST / (len(found) + 1) - after(0).height)
        body = table(["pair", "count", "text"], [[Box(), Box(), after(0)], *steps], START, gaps)
    else:
        text_now = overlay(*(from_frame(n + 1, after(n), n + 1) for n in range(len(found) + 1)))
        tall = -(-len(found) // 3)
        parts = (table(["pair", "count"], listed[n : n + tall]) for n in range(0, len(found), tall))
        body = column(text_now, row(*parts, gap=50, align=START), gap=16)
    about = (
        "The slide's table merges across spaces. The rule of its next slide, never to cross words, "
        'gives another fourth merge: see it with --set "rule=within words".'
        if is_exercise
        else f"Merges are made {rule}. The counts are of {sum(map(len, texts)):,} characters."
    )
    titles = [f'Merge {n}: "{visible(m.token)}" becomes a token' for n, m in enumerate(found, 1)]
    return Sheet(
        "BPE merges the commonest pair, again and again" if found else "No pair occurs twice",
        body,
        {
            name: [{"token": m.token, "count": m.times} for m in own]
            for name, own in learned.items()
        },
        f"_ is a space, and a tie goes to the pair that comes first. {about}",
        ["BPE starts from single characters", *titles][:-1],
        origin="Counted from the text",
    )


def bpe_new_word(text: str = EXERCISE, word: str = "caabaac", merges: int = 4) -> Sheet:
    """A learned table of merges, applied to a word that it has not seen."""
    if merges > MOST_APPLIED:
        raise NlmError(f"merges is {merges}.\nThe figure has room for {MOST_APPLIED}.")
    found = list(itertools.islice(learn_merges([text], cross_spaces=text == EXERCISE), merges))
    splits = [merged(word, found[:n], cross_spaces=True) for n in range(len(found) + 1)]
    lines: list[Line] = [[aside("characters"), chips([*map(visible, splits[0])])]]
    titles = ["A new word starts as its characters"]
    for n, merge in enumerate(found, start=1):
        rule = label(f"{n}.  {visible(merge.left)} + {visible(merge.right)}", bold=True)
        applies = splits[n] != splits[n - 1]
        tokens = chips([*map(visible, splits[n])], new=visible(merge.token))
        lines.append(
            [from_frame(n + 1, box) for box in (rule, tokens if applies else aside("no such pair"))]
        )
        titles.append(
            f"Merge {n} is applied wherever it fits" if applies else f"Merge {n} does not apply"
        )
    return Sheet(
        "A new word gets the merges in the order of the table",
        table(["merge", "the new word"], lines, START, (60, 18)),
        {"merges": [merge.token for merge in found], "tokens": splits[-1]},
        f"Nothing is counted any more: the table alone decides. It was learned from: {text}",
        titles[:-1],
        COMPUTED,
    )


def byte_mapping(text: str = "a café 🤗") -> Sheet:
    """Why GPT-2's tokens begin with Ġ."""
    if len(encoded := text.encode()) > MOST_BYTES:
        raise NlmError(f"The text has {len(encoded)} bytes.\nThe figure has room for {MOST_BYTES}.")
    symbols = {byte: symbol for symbol, byte in BYTE_OF.items()}
    side = 40
    columns = [[aside(name) for name in ("character", "UTF-8 bytes", "stored as")]]
    for character in text:
        own = character.encode()
        colour = MARK if character == " " else TOKEN
        codes = row(*(chip(f"{byte:02X}", colour, side) for byte in own), gap=2)
        stored = row(*(chip(symbols[byte], colour, side) for byte in own), gap=2)
        columns.append([chip(visible(character), colour, codes.width), codes, stored])
    wires = [Wire(*ends, "bt") for own in columns[1:] for ends in pairwise(own)]
    cells = grid([*zip(*columns, strict=True)], (10, 36), [END] + [CENTRE] * len(text))
    key = label("A space is byte 20 in hexadecimal, which becomes U+0120: Ġ", bold=True)
    return Sheet(
        "Byte-level BPE writes each byte as a visible character",
        column(wired(cells, wires), key, gap=36),
        {"bytes": [*encoded], "symbols": [symbols[byte] for byte in encoded]},
        "_ is a space. In GPT-2's tokenizer, a byte that is a visible Latin-1 character stands for "
        "itself, and the other 68 take the characters from U+0100 on, in order. Merges then work "
        "on these 256 symbols, so no text is unknown.",
        origin=COMPUTED,
    )


def playground(text: tuple[str, ...] = QUESTIONS[:4:3], model: tuple = TOKENIZERS) -> Sheet:
    """How real tokenizers split the same question."""
    splits = _splits(text, model)
    cells = []
    for string in text:
        cells += _listed(string, {name: own[string] for name, own in splits.items()}, 560, 560)
    return Sheet(
        "Each tokenizer has its own way to split a text",
        grid(cells[:-1], (14, 8), [END, END, START]),
        splits,
        f"The number is that of the tokens, without special ones. {LEGEND}",
        origin="Real tokenizers",
    )


def token_counts(text: tuple[str, ...] = QUESTIONS, model: tuple = TOKENIZERS) -> Sheet:
    """Tokens for one question, in eight languages."""
    splits = _splits(text, model)
    counts = {name: {string: len(own[string]) for string in text} for name, own in splits.items()}
    most = max(max(own.values()) for own in counts.values())

    unknown = {
        name: {string: sum(token in UNKNOWN for token in own[string]) for string in text}
        for name, own in splits.items()
    }

    def cell(count: int, lost: int) -> Box:
        warning = label(f"{lost} unknown", bold=True) if lost else bar(count / most, TOKEN, 110)
        return row(overlay(label(str(count)), Box(24)), warning, gap=6)

    cells: list[Line] = [
        [one, *(cell(counts[name][one], unknown[name][one]) for name in counts)] for one in text
    ]
    return Sheet(
        "One meaning can cost very different numbers of tokens"
        if text == QUESTIONS
        else "The number of tokens in each text",
        table(["", *(textwrap.fill(name, 13) for name in counts)], cells, START, (14, 14)),
        {"tokens": counts, "unknown": unknown},
        "A count with unknown tokens has no bar, since it is low only by losing the text. The "
        "default questions are a model's translations of the first.",
        origin="Real tokenizers",
    )


def _listed(
    text: str, splits: dict[str, list[str]], text_width: int, width: int, new: str | None = None
) -> list[list[Box]]:
    """Return rows for a grid: the text, each named split with its length, and a gap."""
    rows = [[aside(n), label(str(len(own))), chips(own, width, new)] for n, own in splits.items()]
    return [[Box(), Box(), paragraph(text, text_width, bold=True)], *rows, [Box(0, 10)]]


def _tokenizer(model: Any) -> Tokenizer:
    return getattr(model, "tokenizer", None) or Tokenizer.load(find_tokenizer(str(model)))


def _split(tokenizer: Tokenizer, text: str) -> list[str]:
    return tokenizer.labels(tokenizer.encode_bare([text])[0])


def _splits(texts: tuple[str, ...], models: tuple) -> dict[str, dict[str, list[str]]]:
    names = [name_of(model) for model in models]
    short = [name.rpartition("/")[2] for name in names]
    distinct = short if len({*short}) == len(short) else names
    tokenizers = zip(distinct, map(_tokenizer, models), strict=True)
    return {name: {text: _split(own, text) for text in texts} for name, own in tokenizers}


def _beginning_of(source: str) -> list[str]:
    texts = []
    room = READ_OF_A_CORPUS
    for passage in read_corpus(source, DataConfig()).passages():
        texts.append(passage.text[:room])
        if (room := room - len(passage.text)) <= 0:
            break
    return texts
