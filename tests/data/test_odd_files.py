"""Inputs of the kinds that fuzzing the parsers turned up. Each gets a message, not a crash."""

import pytest

from nlm_jax import NlmError
from nlm_jax.config.experiment_files import read_experiment
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.inputs import InputLayout, Inputs
from nlm_jax.data.reading import Columns
from nlm_jax.hub.word_vectors import read_vectors
from tests import helpers

HUGE = "9" * 5000  # more digits than Python turns into a number
NO_CONTEXT = '{"data": [{"paragraphs": [{"qas": [{"id": 7, "question": "q", "answers": []}]}]}]}'


@pytest.mark.parametrize(
    ("task", "name", "contents", "message"),
    [
        ("classify", "a.jsonl", '{"text": "a", "label": "b", "\\ud800": 1}', "not valid Unicode"),
        ("answer", "a.csv", f"question,context,answer,start\nq,a,a,{HUGE}", "not at its offset"),
        ("answer", "a.json", '{"data": [{"paragraphs": []},]}', "not valid JSON"),
        ("answer", "a.jsonl", '{"question": "q",}\n' * 2, "not a valid JSON object"),
        ("answer", "a.json", NO_CONTEXT, "(id 7): the text is empty"),
        ("choose", "a.csv", "question,A,B,C,label\nWhich?,x,,z,A", "a choice is empty"),
    ],
    ids=["half a character", "a huge offset", "a comma", "commas", "no context", "no choice"],
)
def test_an_odd_row_is_named(task, name, contents, message, tmp_path):
    (tmp_path / name).write_text(contents)
    result = helpers.nlm("data", task, tmp_path / name)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_missing_folder_of_data_points_to_the_data_root():
    assert "NLM_DATA" in helpers.nlm("data", "classify", "no-glue/train.tsv").stderr


def test_vectors_with_a_huge_count_are_refused(tmp_path):
    (tmp_path / "a.vec").write_text(f"{HUGE} 2\na 1 2\nb 3 4\n")
    with pytest.raises(NlmError, match="line 2"):
        read_vectors(tmp_path / "a.vec")


@pytest.mark.parametrize("name", ["~draft.csv", HUGE], ids=["a tilde", "too long"])
def test_an_experiment_may_name_any_path(name, tmp_path):
    (tmp_path / "a.toml").write_text(f'task = "lm"\ndata.train = "{name}"')
    assert read_experiment(tmp_path / "a.toml", tmp_path).data.train == str(tmp_path / name)


def test_each_file_of_a_glob_is_predicted_from_the_column_that_was_announced(tmp_path):
    (tmp_path / "a.csv").write_text("text,title\nthe first text,A title\n")
    (tmp_path / "b.csv").write_text("title\nAnother title\n")
    inputs = Inputs(InputLayout(), f"{tmp_path}/*.csv", DataConfig(), Columns())
    texts = [one.texts for part in inputs.parts() for one in part]
    assert texts == [("the first text",), ("Another title",)]
