"""Each kind of worksheet, solved in plain Python from what it gives, against its key."""

import json
import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from nlm_jax.figures.drawing import printed, styled
from nlm_jax.teaching.questions import TOPICS
from nlm_jax.teaching.worksheets import A4, MARGIN, SCALE, numbers_of, page_of, worksheet
from tests import helpers


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def shares(scores, given, keys):
    """Take the softmax by the sheet's own table, which must have every score."""
    table = dict(zip(keys, given["exponentials"][0], strict=True))
    return [table[score] / sum(table[other] for other in scores) for score in scores]


def attention(given):
    q = [dot(given["x"][0], column) for column in zip(*given["W"], strict=True)]
    scores = [dot(q, key) / 2 for key in given["K"]]
    weights = shares(scores, given, [n / 2 for n in range(-4, 5)])
    output = [dot(weights, column) for column in zip(*given["V"], strict=True)]
    return {"q": [q], "scores": [scores], "weights": [weights], "output": [output]}


def masks(given):
    ((window,),), (segments,) = given["window"], given["segments"]
    rows = enumerate(given["scores"], start=1)
    return {
        "weights": [shares(row[:n], given, range(3)) + [0] * (3 - n) for n, row in rows],
        "local": [[int(0 <= i - j < window) for j in range(5)] for i in range(5)],
        "packed": [
            [int(j <= i and 0 < segments[i] == segments[j]) for j in range(5)] for i in range(5)
        ],
    }


def positions(given):
    ((p,),), ((shift,),) = given["position"], given["shift"]
    encoding = [f(angle) for angle in (p, p / 10) for f in (math.sin, math.cos)]
    assert {round(x, 5) for x in encoding} <= {x for row in given["waves"] for x in row}
    found = {"encoding": [encoding], "input": [np.add(encoding, given["embedding"][0])]}
    for name, offset in {"turned": 0, "shifted": shift}.items():
        pairs = zip(given["vectors"], given["positions"], strict=True)
        turned = [complex(*vector) * 1j ** (at + offset) for vector, (at,) in pairs]
        found[name] = [[z.real, z.imag] for z in turned]
        found[f"{name} product"] = [[dot(*found[name])]]
    assert found["turned product"] == found["shifted product"]
    return found | {"it depends on": [["their distance"]]}


def bpe(given):
    words = [f" {' '.join(word)} " for word, _ in given["corpus"] + [[given["new word"][0][0], 0]]]
    merges = []
    for _ in range(3):
        counts = Counter()
        for word, (_, times) in zip(words, given["corpus"], strict=False):
            for pair in pairwise(word.split()):
                counts[pair] += times
        ((left, right), most), (_, second) = counts.most_common(2)
        assert most > second
        merges.append([left, right, most])
        for _ in range(2):  # Two pairs in a row share the space between them.
            words = [word.replace(f" {left} {right} ", f" {left}{right} ") for word in words]
    *split, new = ([word.strip()] for word in words)
    return {"merges": merges, "split": split, "tokens": [new]}


def beam_search(given):
    table = dict(zip(["A", "B", "C", ""], given["next token"], strict=True))

    def search(width):
        kept = [[["", 1]]]
        for _ in range(3):
            longer = [
                [f"{text} {token}".strip(), p * q]
                for text, p in kept[-1]
                for token, q in zip("ABC", table[text[-1:]], strict=True)
            ]
            longer.sort(key=lambda beam: -beam[1])
            assert all(a[1] - b[1] > 1e-9 for a, b in pairwise(longer[: width + 1]))
            kept.append(longer[:width])
        return kept

    greedy, (_, first, second, last) = search(1)[-1], search(2)
    assert last[0][1] > greedy[0][1]
    return {"greedy": greedy, "step 1": first, "step 2": second, "best": last[:1]}


@pytest.mark.parametrize("topic", TOPICS)
def test_a_plain_solution_agrees_with_the_key_for_fifty_seeds(topic):
    sheets = [numbers_of(worksheet(topic, seed)) for seed in range(50)]
    for sheet in sheets:
        key = {name: rows for q in sheet["questions"] for name, rows in q["answers"].items()}
        solved = globals()[topic.replace("-", "_")](sheet["given"])
        assert solved.keys() == key.keys()
        for name, rows in solved.items():
            assert key[name] == [pytest.approx(list(row), abs=1e-4) for row in rows], name
    assert len({json.dumps(sheet["given"]) for sheet in sheets}) == 50


@pytest.mark.parametrize("topic", TOPICS)
def test_a_page_is_legible_and_only_the_key_has_the_answers(topic):
    sheet = worksheet(topic, 1)
    with styled():
        blank, key = (
            printed("", "", page_of(sheet, 1, k), A4, MARGIN, SCALE) for k in (False, True)
        )
    helpers.assert_legible(key, least_size=10)
    cells = sum(
        len(row)
        for q in numbers_of(sheet)["questions"]
        for rows in q["answers"].values()
        for row in rows
    )
    assert len(helpers.texts_in(key)) - len(helpers.texts_in(blank)) == cells


def test_the_command_repeats_itself_and_keeps_a_file_that_was_changed(tmp_path):
    def written(folder, *flags):
        return helpers.nlm("worksheet", "attention", "--seed", 7, "--out", folder, "--json", *flags)

    first, second = written(tmp_path / "a"), written(tmp_path / "b")
    assert first.stdout == second.stdout and json.loads(first.stdout)["seed"] == 7
    for name in "attention-7.pdf", "attention-7-key.pdf":
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    (tmp_path / "a/attention-7.pdf").write_text("my notes")
    assert written(tmp_path / "a").exit_code == 2
    assert (tmp_path / "a/attention-7.pdf").read_text() == "my notes"
    assert "Did you mean masks" in helpers.nlm("worksheet", "mask").stderr
