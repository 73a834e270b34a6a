"""A field that changes what should be learned is followed, or is named."""

import json
import random

import numpy as np
import pandas as pd
import pytest

from nlm_jax import NlmError, in_memory
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.conversations import parsed
from nlm_jax.tasks import task_named
from tests import helpers
from tests.data.readers import entities, rows_of
from tests.helpers import INPUTS, shown, write_jsonl

WORDS = [
    "plain",
    "naïve",
    "大型",
    "한국",
    "ไทย",
    "עברית",
    "🎉",
    "👩‍🔬",
    "𠮷野",
    "a,b",
    '"q"',
    "007",
]


def read(task, source, **settings):
    return task_named(task).read(str(source), DataConfig(**settings))


def test_spans_are_counted_in_the_unit_that_fits_their_words():
    found = entities(read("tag", INPUTS / "utf16-offsets.jsonl"))
    assert found[:2] == [
        [("Mara Quill", "PER"), ("Porto", "LOC")],
        [("Teo Brandt", "PER"), ("Ghent", "LOC")],
    ]


def test_spans_that_fit_both_units_name_the_emoji(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "🎉我在北京住", "label": [[3, 5, "LOC"]]}])
    assert "🎉" in shown("tag", path) and "data.offsets" in shown("tag", path)
    assert entities(read("tag", path, offsets="characters")) == [[("北京", "LOC")]]
    assert entities(read("tag", path, offsets="utf-16")) == [[("在北", "LOC")]]


@pytest.mark.parametrize("unit", ["utf-32-le", "utf-16-le"])
@pytest.mark.parametrize("seed", range(10))
def test_spans_keep_their_text_in_any_script(tmp_path, seed, unit):
    draws, records, expected = random.Random(seed), [], []
    for _ in range(20):
        words = draws.choices(WORDS, k=draws.randint(2, 8))
        marked = sorted(draws.sample(range(len(words)), 2))
        edges = [(" ".join([*words[:n], ""]), " ".join(words[: n + 1])) for n in marked]
        counts = ([len(t.encode(unit)) // len("a".encode(unit)) for t in e] for e in edges)
        records.append({"text": " ".join(words), "label": [[*c, "X"] for c in counts]})
        expected.append([(words[n], "X") for n in marked])
    assert entities(read("tag", write_jsonl(tmp_path / "spans.jsonl", records))) == expected


def test_other_layouts_of_spans_are_read():
    assert entities(read("tag", INPUTS / "swedish-genitives.jsonl"))[0] == [
        ("Erik", "PER"),
        ("Stockholm", "LOC"),
    ]
    assert read("tag", INPUTS / "swedish-genitives.jsonl").rows == 48
    assert shown("tag", INPUTS / "span-and-type.jsonl")["labels"] == {"PER": 6, "LOC": 6}
    by_characters = read("tag", INPUTS / "character-rows.tsv")
    assert by_characters.rows == 4 and by_characters.examples[0].texts[0].startswith("김하늘")
    assert shown("tag", INPUTS / "character-rows.tsv")["labels"] == {"PER": 4, "LOC": 4}


def test_grades_and_soft_labels_are_not_taken_for_sets_of_classes(tmp_path):
    assert "a grade for each aspect" in shown("classify", INPUTS / "one-grade-per-aspect.jsonl")
    for lists in ([[0.1, 0.9], [0.8, 0.2]], [["bad", "bad"], ["bad", "good"]]):
        records = [{"text": f"text {n}", "labels": some} for n, some in enumerate(lists)]
        assert "soft labels" in shown("classify", write_jsonl(tmp_path / "a.jsonl", records))
    records = [{"text": "a b", "labels": [3, 7]}, {"text": "c d", "labels": [7, 9]}]
    found = shown("classify", write_jsonl(tmp_path / "a.jsonl", records))
    assert found["labels"] == {"3": 1, "7": 2, "9": 1}


def test_pairs_have_the_query_first_a_row_for_each_passage_and_their_negatives():
    query, passage = "what is the capital of Peru", "Lima is the seat of government of Peru."
    assert read("embed", INPUTS / "answer-query.jsonl").examples[0].texts == (query, passage)
    listed = read("embed", INPUTS / "query-pos-lists.jsonl").examples
    assert len(listed) == 24 and listed[0].texts == (query, passage) != listed[1].texts
    hard = "Cusco is a large city in Peru.", "14 times 3 is 42."
    assert read("embed", INPUTS / "many-negatives.jsonl").examples[0].texts[2:] == hard


def test_a_translator_does_not_learn_replies_that_are_marked_wrong():
    targets = [target for _, target in read("translate", INPUTS / "disliked-replies.jsonl").read()]
    assert len(targets) == 6 and "It is Lima." in targets and "It is Cusco." not in targets


def test_a_target_or_a_class_that_is_called_label_marks_nothing():
    rows = [{"id": n, "text": f"text {n}", "label": n % 2 == 0} for n in range(4)]
    classed = [{"source": f"a {n}", "target": f"b {n}", "label": n} for n in range(4)]
    with in_memory.as_sources(one=rows, other=classed) as sources:
        assert [read("translate", source).rows for source in sources] == [4, 4]


def from_memory(table):
    with in_memory.as_sources(data=table) as (source,):
        return rows_of(read("classify", source, skip_bad_rows=True))


def test_tables_in_memory_are_read_as_they_look():
    rows = [("a fine film", "good"), ("a dull book", "bad")]
    frame = pd.DataFrame([*rows, ("no label here", pd.NA)], columns=["text", "label"], dtype=object)
    assert from_memory(dict(frame.items())) == rows
    assert from_memory(frame.assign(note="see the other sheet").set_index("text")) == rows
    assert from_memory(frame.set_index("text").rename_axis(None)) == rows
    assert from_memory(frame.set_axis(["said", "verdict"], axis=1).rename_axis("number")) == rows
    with pytest.raises(NlmError, match="more than one column called 'text'"):
        from_memory(pd.concat([frame, frame["text"]], axis=1))


def test_a_flag_that_is_given_twice_is_never_half_ignored(reviews, trained):
    assert "more than once" in shown("classify", reviews, "--label", "text", "--label", "label")
    twice = helpers.nlm("predict", trained, "--input", reviews, "--input", reviews)
    assert twice.exit_code == 2 and "2 sources" in twice.stderr


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("seed", range(5))
def test_a_conversation_reads_back_as_it_was_written(tmp_path, seed, kind):
    draws = random.Random(seed)

    def message(role):
        found = {"role": role, "content": " ".join(draws.choices(WORDS, k=3))}
        if role == "assistant" and draws.random() < 0.5:
            arguments = {"days": draws.randint(0, 9), "share": 0.5, "all": True, "code": "007"}
            found["tool_calls"] = [{"function": {"name": "look", "arguments": arguments}}]
        return found | ({"weight": 0} if role == "assistant" and draws.random() < 0.3 else {})

    chats = [[*map(message, ["user", "assistant"] * draws.randint(1, 3))] for _ in range(10)]
    path = tmp_path / f"chats.{kind}"
    if kind == "parquet":
        pd.DataFrame({"messages": chats}).to_parquet(path)
    elif kind == "csv":
        helpers.write_csv(path, [("messages",), *((json.dumps(chat),) for chat in chats)])
    else:
        write_jsonl(path, [{"messages": chat} for chat in chats])
    found = [parsed(passage.text)[0] for passage in read("lm", path).passages()]
    assert json.dumps(found, sort_keys=True) == json.dumps(chats, sort_keys=True)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize("seed", range(5))
def test_a_table_reads_back_as_it_was_written(tmp_path, seed, kind):
    draws, path = np.random.RandomState(seed), tmp_path / f"table.{kind}"
    rows = [
        (draws.choice([" ", "\n"]).join(draws.choice(WORDS, 4)), draws.choice(WORDS))
        for _ in range(30)
    ]
    frame = pd.DataFrame(rows, columns=["text", "label"])
    if kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{kind.replace('xlsx', 'excel')}")(path, index=False)
    assert [(*e.texts, e.label) for e in read("classify", path).examples] == rows
