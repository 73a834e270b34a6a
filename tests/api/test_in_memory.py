"""A table in memory gives what the same rows give in a file."""

import json

import numpy as np
import pandas
import pyarrow
import pytest
from numpy.testing import assert_array_equal

import nlm_jax
from nlm_jax import NlmError
from tests import helpers

TEXTS, LABELS = map(list, zip(*helpers.reviews(200), strict=True))
COLUMNS = {"text": TEXTS, "label": LABELS}
TABLES = {
    "dict of lists": COLUMNS,
    "dict of arrays": {name: np.array(cells) for name, cells in COLUMNS.items()},
    "list of dicts": pandas.DataFrame(COLUMNS).to_dict("records"),
    "pandas": pandas.DataFrame(COLUMNS, index=range(200, 0, -1)).astype({"label": "category"}),
    "arrow": pyarrow.table(COLUMNS),
}


@pytest.fixture(scope="module")
def model(trained):
    return nlm_jax.load(trained)


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_is_scored_predicted_for_and_embedded_as_its_file_is(table, model, reviews):
    assert model.evaluate(table) == model.evaluate(reviews)
    assert model(table) == model(TEXTS)
    assert_array_equal(model.embed(table), model.embed(TEXTS))
    with pytest.raises(NlmError, match="Give one of its columns"):
        model.tokenizer.batch(table)


def test_a_run_on_a_table_is_the_run_on_its_file(tiny_bert, trained):
    """A finished run is given back only if its data has the same fingerprint."""
    again = helpers.train(tiny_bert, TABLES["pandas"], trained)
    assert again.results == json.loads((trained / "results.json").read_text())
    with pytest.raises(NlmError, match="holds a different run"):
        helpers.train(tiny_bert, TABLES["pandas"][1:], trained)


def test_a_language_model_trains_on_one_table_and_is_scored_on_another(tmp_path):
    settings = helpers.SMALL | {"train.steps": 2, "tokenizer.name": "character"}
    data, other = {"text": TEXTS[:20]}, [{"text": text} for text in TEXTS[20:24]]
    model = nlm_jax.train("lm", data=data, eval_data=other, out=tmp_path, settings=settings)
    assert model.evaluate(other)["loss"] == pytest.approx(model.results["loss"])
    assert model.evaluate(other)["tokens"] == sum(len(text) + 1 for text in TEXTS[20:24])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            pandas.DataFrame({"text": TEXTS[:2], "label": ["positive", pandas.NA]}),
            "line 2: the label is empty",
        ),
        ({"text": TEXTS, "label": LABELS[1:]}, r"lengths \[200, 199\]"),
        ({"text": "a film", "label": "positive"}, "'text' is not a list"),
        ({"train": TABLES["arrow"]}, r"data\['train'\]"),
    ],
)
def test_a_bad_table_is_named(table, message, model):
    with pytest.raises(NlmError, match=message):
        model.evaluate(table)
