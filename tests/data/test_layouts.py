"""What annotation tools, fastText and instruction data sets write."""

import json

import pytest

from nlm_jax import NlmError
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.corpus import read_any_corpus
from nlm_jax.tasks import task_named
from tests.data.readers import entities


@pytest.fixture
def read(tmp_path):
    def read(task, contents, name="data.jsonl", **config):
        if name.endswith(".json"):
            contents = json.dumps(contents, indent=1)
        elif not isinstance(contents, str):
            contents = "\n".join(map(json.dumps, contents))
        (tmp_path / name).write_text(contents, encoding="utf-8")
        if task == "lm":
            return read_any_corpus(str(tmp_path / name), DataConfig(**config))
        return task_named(task).read(str(tmp_path / name), DataConfig(**config), None)

    return read


def labels(dataset):
    return [example.label for example in dataset.examples]


def task(text, *annotations):
    """One of Label Studio's. Each annotation is a list of a kind and a value."""
    results = (
        [{"from_name": "answer", "type": kind, "value": value} for kind, value in annotation]
        for annotation in annotations
    )
    return {"id": 1, "annotations": [{"result": r} for r in results], "data": {"text": text}}


TEXT = "  Zoe\u0308 Ray's in New York."  # Spaces and a loose accent shift the offsets.
SPANS = [(2, 10, "PER"), (16, 24, "LOC")]
MARKED = [{"start": start, "end": end, "labels": [name]} for start, end, name in SPANS]
OF_DOCCANO = [{"start_offset": a, "end_offset": b, "label": name} for a, b, name in SPANS]
OF_PRODIGY = [{"start": a, "end": b, "label": name, "token_start": 0} for a, b, name in SPANS]
IN_A_CELL = json.dumps(MARKED).replace('"', '""')
TOKENS = [{"text": "No", "start": 0, "end": 2, "id": 0}]
TAGGED = {
    "doccano.jsonl": [{"id": 1, "text": TEXT, "label": SPANS}, {"text": "No one", "label": []}],
    "relations.jsonl": [{"text": TEXT, "entities": OF_DOCCANO}, {"text": "No one", "entities": []}],
    "prodigy.jsonl": [
        {"text": TEXT, "tokens": TOKENS, "spans": OF_PRODIGY, "answer": "accept"},
        {"text": TEXT, "tokens": TOKENS, "spans": OF_PRODIGY[:1], "answer": "reject"},
        {"text": "No one", "tokens": TOKENS, "answer": "accept"},
    ],
    "studio.json": [task(TEXT, [("labels", span) for span in MARKED]), task("No one", [])],
    "studio-min.json": [{"text": TEXT, "label": MARKED, "annotator": 1}, {"text": "No one"}],
    "pandas.csv": f'text,entities\n"{TEXT}","{SPANS}"\nNo one,[]\n',
    "unquoted.csv": f'entities,text\n"{IN_A_CELL}",{TEXT}\n[],No one\n',
}


@pytest.mark.parametrize("name", TAGGED)
def test_spans_are_the_same_from_every_tool(read, name):
    expected = [[("Zoë Ray", "PER"), ("New York", "LOC")], []]
    assert entities(read("tag", TAGGED[name], name)) == expected


@pytest.mark.parametrize("spans", [[[0, 3, "A"], [2, 5, "B"]], [[4, 99, "A"]], [[3, 4, "A"]]])
def test_spans_that_cannot_be_tags_are_named(read, spans):
    records = [{"text": "one two", "label": some} for some in ([[0, 3, "A"]], spans)]
    with pytest.raises(NlmError, match="line 2: a span overlaps another, or is not in the text"):
        read("tag", records)


def test_a_spans_own_text_settles_its_unit_or_shows_that_it_is_misplaced(read):
    span = {"start": 3, "end": 7, "text": "Cara", "label": "A"}
    assert entities(read("tag", [{"text": "😀 Cara left", "label": [span]}])) == [[("Cara", "A")]]
    with pytest.raises(NlmError, match="line 1: a span is not at its offsets"):
        read("tag", [{"text": "Cara left", "label": [span]}])


def test_a_stand_in_for_o_is_named_and_not_made_an_entity(read):
    with pytest.raises(NlmError, match="the tag '_' is not O"):
        read("tag", "Mira B-PER\nwent _\nhome _\n", "a.conll")


def test_the_outer_tags_are_read_where_none_is_nested(read):
    contents = "1\tMira\tB-PER\tO\n2\tgeht\tO\tO\n"
    assert entities(read("tag", contents, "a.tsv")) == [[("Mira", "PER")]]


def chose(*names):
    return [("choices", {"choices": names})]


def test_label_studios_choices_are_one_class_or_several(read):
    one = [task("fine", chose("Good"), chose("Good")), task("dull", chose("Bad"))]
    assert labels(read("classify", one, "a.json")) == ["Good", "Bad"]
    several = [task("fine", chose("b", "a")), task("dull", [])]
    assert labels(read("classify", several, "a.json")) == [("a", "b"), ()]
    short = [{"text": "fine", "topic": {"choices": ["b", "a"]}}, {"text": "dull", "topic": "a"}]
    assert labels(read("classify", short, "a.json")) == [("a", "b"), ("a",)]
    rated = [task("fine", [("rating", {"rating": 4})]), task("dull", [("rating", {"rating": 1})])]
    assert labels(read("regress", rated, "a.json")) == [4, 1]


def test_a_task_with_no_clear_annotation_is_a_bad_row(read):
    tasks = [task("fine", chose("Good")), task("new"), task("so so", chose("Good"), chose("Bad"))]
    dataset = read("classify", tasks, "a.json", skip_bad_rows=True)
    reasons = ["the task is not annotated", "the annotations disagree"]
    assert (labels(dataset), [row.reason for row in dataset.skipped]) == (["Good"], reasons)


def test_prodigys_rejected_rows_are_never_taken_as_true(read):
    answers = [("a", "accept"), ("b", "accept"), ("a", "reject"), ("b", "ignore")]
    for field in (lambda n: {"label": n}, lambda n: {"accept": [n]}, lambda n: {"topic": n}):
        dataset = read("classify", [{"text": "x", "answer": a} | field(n) for n, a in answers])
        assert labels(dataset) == ["a", "b"]
        assert "2 row(s) whose answer is ignore or reject left out" in dataset.describe()


@pytest.mark.parametrize(
    ("contents", "config"),
    [
        ("__label__up Sales rose, he said .\n__label__down Profit fell .\n", {}),
        ("Sales rose, he said . __label__up\nProfit fell . __label__down\n", {}),
        ("Sales rose, he said .@up\nProfit fell .@down\n", {}),
        ("Sales rose, he said .~up\nProfit fell .~down\n", {"delimiter": "~"}),
    ],
)
def test_a_label_beside_each_line(read, contents, config):
    found = [(*e.texts, e.label) for e in read("classify", contents, "a.txt", **config).examples]
    assert found == [("Sales rose, he said .", "up"), ("Profit fell .", "down")]


def test_an_unusual_delimiter_gets_advice_that_names_the_flag(read):
    with pytest.raises(NlmError, match="--delimiter"):
        read("classify", "Sales rose .~up\nProfit fell .~down\n", "a.txt")


def test_a_flag_column_with_a_usual_name_is_not_taken_for_the_label(read):
    with pytest.raises(NlmError, match=r'label_columns=\["price", "quality"\]'):
        read("classify", "text,price,quality\ntoo dear,1,0\nit broke,0,1\n", "a.csv")


TURNS = [("system", "Be brief."), ("user", "Add them.\n\n1 and 2"), ("assistant", "3")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHARED = [
    {"from": f, "value": v} for f, (_, v) in zip(("system", "human", "gpt"), TURNS, strict=True)
]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"id": "a", "conversations": SHARED},
        {"system": "Be brief.", "conversations": SHARED[1:]},
        {"system": "Be brief.", "instruction": "Add them.", "input": "1 and 2", "output": "3"},
        {"system": "Be brief.", "prompt": TURNS[1][1], "completion": "3"},
        {"System": "Be brief.", "Instruction": "Add them.", "Input": "1 and 2", "Output": "3"},
        {"system_prompt": "Be brief.", "prompt": "Add them.", "input": "1 and 2", "response": "3"},
        {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
    ],
)
def test_a_conversation_is_the_same_in_every_layout(read, record):
    assert [json.loads(p.text) for p in read("lm", [record] * 2).passages()] == [MESSAGES] * 2


def test_a_prompt_with_no_completion_is_a_bad_row(read):
    with pytest.raises(NlmError, match="line 2: a message lacks"):
        read("lm", [{"prompt": "Hi", "completion": text} for text in ("Hello", "")])


def test_a_rejected_completion_is_a_bad_row(read):
    records = [{"prompt": "Hi", "completion": "Go", "answer": a} for a in ("accept", "reject")]
    with pytest.raises(NlmError, match="line 2: the answer is not accept"):
        read("lm", records)


def test_a_table_of_prompts_needs_no_flag(read):
    corpus = read("lm", "Prompt,Completion\nAdd one and two,It is three\n", "a.csv")
    assert (corpus.has_chats, corpus.rows) == (True, 1)


def test_several_fasttext_labels_before_a_tab(read):
    contents = "__label__a __label__b\tone text\n__label__a\tanother text\n"
    assert labels(read("classify", contents, "a.txt")) == [("a", "b"), ("a",)]
