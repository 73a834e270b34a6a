"""The small files in inputs/, which are model-labelled, and what each must give."""

import json
import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import nlm_jax
from tests import helpers
from tests.data.readers import rows
from tests.data.test_readers import ROWS as CLEAN

INPUTS = Path(__file__).with_name("inputs")


def data(task, name, *flags):
    result = helpers.nlm("data", task, INPUTS / name, "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(task, name):
    result = helpers.nlm("data", task, INPUTS / name)
    assert result.exit_code == 2
    return result.stderr


@pytest.mark.parametrize(
    "name",
    [
        "clean.csv",
        "excel-semicolon-1252.csv",
        "excel-unicode-text.txt",
        "title-and-empty-rows.csv",
        "pandas-index.csv",
        "no-header.tsv",
        "typed-labels.csv",
    ],
)
def test_the_clean_rows_come_from_each_way_of_saving_them(name):
    assert rows(INPUTS / name) == CLEAN


@pytest.mark.parametrize(
    ("task", "name", "count", "labels"),
    [
        ("classify", "bare-quote.tsv", 4, {"negative": 2, "positive": 2}),
        ("classify", "windows-1250.csv", 4, {"dobry": 2, "zły": 2}),
        ("classify", "units.csv", 6, {"MW": 3, "mW": 3}),
        ("classify", "accept-reject.jsonl", 4, {"complaint": 2, "not complaint": 2}),
        ("classify", "flag-tuples.csv", 6, {"0": 2, "1": 3, "2": 2}),
        ("classify", "fasttext.txt", 3, {"bread": 2, "oven": 1, "tea": 1}),
        ("classify", "varying-keys.jsonl", 4, {"a": 2, "b": 2}),
        ("tag", "two-tag-columns.tsv", 2, {"LOC": 1, "ORG": 1, "PER": 1}),
        ("lm", "instructions.json", 6, {}),
    ],
)
def test_a_file_gives_its_rows_and_labels_with_no_flags(task, name, count, labels):
    summary = data(task, name)
    assert (summary["rows"], summary["labels"]) == (count, labels)


def test_texts_and_scores_are_as_they_were_written():
    assert rows(INPUTS / "bare-quote.tsv")[0][0] == '"Unclosed praise'
    assert rows(INPUTS / "windows-1250.csv")[0][0] == "Zażółć gęślą jaźń w środę"
    assert [score for _, score in rows(INPUTS / "decimal-comma.csv", "score")] == [4.5, 1.25, 3]
    assert rows(INPUTS / "fasttext.txt")[0] == ("why is my loaf flat", ("bread", "oven"))


@pytest.mark.parametrize(
    ("task", "name", "line"), [("classify", "empty-label.csv", 4), ("regress", "total-row.csv", 7)]
)
def test_a_bad_row_is_named_and_can_be_skipped(task, name, line):
    assert f"line {line}:" in refusal(task, name)
    summary = data(task, name, "--skip-bad-rows")
    assert (summary["rows"], [row["line"] for row in summary["skipped"]]) == (5, [line])


@pytest.mark.parametrize("flags", [[], ["--header"]])
def test_a_cell_that_is_named_like_a_column_displaces_no_header(flags, trained):
    name = "cell-named-like-a-column.csv"
    summary = data("classify", name, "--label", "aspect", *flags)
    assert (summary["rows"], summary["sample"][0]["text"]) == (7, "The fabric is sturdy")
    result = helpers.nlm("predict", trained, "--input", INPUTS / name, "--json", *flags)
    assert (len(result.stdout.splitlines()), "column 'text'" in result.stderr) == (7, True)


def test_a_first_row_is_dropped_only_if_it_is_surely_a_header(trained):
    assert "--no-header" in refusal("classify", "first-row-rare.csv")
    assert data("classify", "first-row-rare.csv", "--no-header")["rows"] == 7
    command = "predict", trained, "--input", INPUTS / "one-column.csv", "--json"
    assert len(helpers.nlm(*command).stdout.splitlines()) == 3


def test_the_advice_on_columns_of_flags_works_as_it_is_printed():
    advice = re.search(r"pass (--set '.*')\.", refusal("classify", "flag-columns.csv"))
    summary = data("classify", "flag-columns.csv", *shlex.split(advice[1]))
    assert summary["labels"] == {"money": 2, "sport": 2, "weather": 3}


def test_row_n_of_the_vectors_is_of_line_n(trained, tmp_path):
    model, output = nlm_jax.load(trained), tmp_path / "v.npy"
    for name in ("commas-in-prose.txt", "leading-blank.txt"):
        helpers.nlm("embed", trained, "--input", INPUTS / name, "--output", output)
        lines = (INPUTS / name).read_text().splitlines()
        expected = model.embed(lines) * [[bool(line)] for line in lines]
        np.testing.assert_allclose(np.load(output), expected, atol=1e-5)


def test_a_table_that_we_wrote_reads_back(trained, tmp_path):
    helpers.nlm("predict", trained, "--input", INPUTS / "signs.csv", "--output", tmp_path / "o.csv")
    assert "'@shop thanks for the refund,'+1," in (tmp_path / "o.csv").read_text("utf-8")
    assert rows(tmp_path / "o.csv") == rows(INPUTS / "signs.csv")
    assert [label for _, label in rows(INPUTS / "signs.csv")] == ["+1", "-1"] * 2


def test_near_copies_stay_on_one_side(tiny_bert, tmp_path):
    from nlm_jax.api.train import configured, prepared
    from nlm_jax.tokenizers import Tokenizer

    words = sorted({*(INPUTS / "near-copies.csv").read_text().lower().replace(",", " ").split()})
    helpers.write_tiny_bert(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(helpers.VOCABULARY[:5] + words))
    settings = {"model.name": tmp_path, "data.train": INPUTS / "near-copies.csv"}
    divided = prepared(configured("classify", None, settings, {"data.eval_share": 0.5}))
    encode = Tokenizer.load(tmp_path).encode
    splits = divided.train, divided.held_out
    train, held_out = ({tuple(encode(*e.texts)) for e in split.examples} for split in splits)
    assert (len(train), len(held_out), train & held_out) == (2, 2, set())


@pytest.mark.parametrize("nest", [lambda key: {"votes": {key: 1}}, lambda key: {key: 1}])
def test_keys_that_vary_take_memory_in_proportion_to_the_rows(nest, tmp_path):
    peaks, path = [], tmp_path / "a.jsonl"
    for count in (1000, 4000):
        records = ({"text": f"no. {n}", "label": n % 2} | nest(f"user{n}") for n in range(count))
        path.write_text("\n".join(map(json.dumps, records)))
        tracemalloc.start()
        assert len(rows(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]


def test_tags_and_spans_give_their_entities():
    assert data("tag", "zero-for-o.conll")["labels"].keys() == {"LOC", "PER"}
    found = [e for row in data("tag", "spans.jsonl")["sample"] for e in row["label"]]
    assert [f"{e['text']} {e['label']}" for e in found] == ["Mira PER", "Kiel LOC", "Oulu LOC"]


def test_each_example_keeps_its_instruction():
    first, second = "Rewrite sentence 0 more politely.", "Rewrite sentence 1 more politely."
    wanted = [first, f"{second}\n\nGive me item 1 now."]
    assert [row["text"] for row in data("translate", "instructions.json")["sample"][:2]] == wanted
    chats = [json.loads(row["text"]) for row in data("lm", "instructions.json")["sample"][:2]]
    assert [chat[0]["content"] for chat in chats] == wanted


def test_token_ids_are_never_read_as_text():
    assert "holds token ids, which are for lm" in refusal("mlm", "token-ids.jsonl")


def test_exact_chinese_translations_score_100():
    from nlm_jax.tasks import translate

    targets = [target for _, target in rows(INPUTS / "english-chinese.tsv", "target")]
    assert translate.metrics(targets, targets, False)["bleu"] == pytest.approx(100)
