"""A classifier's score is of new texts, and its model is the one that each name promises."""

import json
import shutil

import numpy as np
import pytest

import nlm_jax
from nlm_jax.inference import explanation
from nlm_jax.sklearn import TextClassifier
from tests import helpers
from tests.helpers import INPUTS

pytestmark = pytest.mark.slow
FOLDED = {"train.steps": 12, "train.eval_every": None, "train.folds": 2}
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def by_default(task, name, out, **settings):
    return nlm_jax.train(
        task,
        data=INPUTS / name,
        out=out,
        settings={"mesh.data": 1, "train.precision": "float32"} | settings,
    )


@pytest.mark.hub
def test_quoted_texts_with_random_labels_score_chance(tmp_path, capsys):
    settings = {
        "train.freeze": True,
        "train.steps": 1,
    }  # The probe alone would learn them by heart.
    headline = by_default("classify", "near-duplicates.csv", tmp_path, **settings).results[
        "headline"
    ]
    assert headline["low"] < 0.5 < headline["high"]
    assert "60 rows form 20 groups" in capsys.readouterr().err
    assert json.loads((tmp_path / "config.json").read_text())["model"]["name"] == helpers.MINILM


def test_a_column_names_the_groups(tiny_bert, tmp_path):
    rows = [(f"t{n // 4}", *row) for n, row in enumerate(dict(helpers.reviews(80)).items())]
    data = helpers.write_csv(tmp_path / "a.csv", [("topic", "said", "verdict"), *rows])
    result = helpers.nlm(
        "audit", "classify", "--data", data, "--model", tiny_bert, "--group", "topic", "--json"
    )
    assert result.exit_code == 0 and "label: 'verdict'" in result.stderr
    flags = helpers.as_flags(helpers.QUICK | FOLDED | {"train.eval_every": "auto"})
    result = helpers.nlm(
        "train",
        "classify",
        "--data",
        data,
        "--model",
        tiny_bert,
        "--group",
        "topic",
        "--out",
        tmp_path / "run",
        "--json",
        *flags,
    )
    assert "form 20 groups" in result.stderr
    assert json.loads(result.stdout)["headline"]["rows"] % 4 == 0


@pytest.mark.hub
def test_german_gets_an_encoder_that_reads_it_and_keeps_it(tmp_path, capsys):
    for _ in range(2):
        by_default("classify", "german.csv", tmp_path, **{"train.steps": 1, "data.eval_share": 0})
    assert "not in English" in (said := capsys.readouterr().err) and "finished already" in said
    assert json.loads((tmp_path / "config.json").read_text())["model"]["name"] == MULTILINGUAL


@pytest.mark.hub
@pytest.mark.peer
def test_labels_that_rest_on_emoji_are_learned_and_transformers_agrees(tmp_path):
    import transformers

    model = by_default("classify", "emoji.csv", tmp_path, **{"data.eval_share": 0})
    texts = ["the hotel😍", "the hotel😡"]
    assert [found["label"] for found in model(texts)] == ["happy", "angry"]
    theirs = transformers.pipeline("text-classification", str(tmp_path / "model"))(texts)
    ours = [max(found["scores"].values()) for found in model(texts)]
    assert [found["score"] for found in theirs] == pytest.approx(ours, abs=1e-4)


def test_the_advice_for_long_texts_finds_a_verdict_at_their_end(tiny_bert, tmp_path, capsys):
    rows = [(f"{'this film and ' * 12}{text}", label) for text, label in helpers.reviews(100)]
    data = helpers.write_csv(tmp_path / "long.csv", [("text", "label"), *rows])
    helpers.train(tiny_bert, data, tmp_path / "start", {"train.steps": 1, "data.eval_share": 0})
    assert "--set data.truncation_side=left" in capsys.readouterr().err
    helpers.train(tiny_bert, data, tmp_path / "end", {"data.truncation_side": "left"})
    assert nlm_jax.load(tmp_path / "end").evaluate(data)["accuracy"] > 0.9


def test_few_rows_of_each_class_give_no_headline(tiny_bert, tmp_path):
    rows = [
        (f"{text} {word}", word) for word in helpers.GOOD for text in ("a", "the plot", "it is")
    ]
    data = helpers.write_csv(tmp_path / "few.csv", [("text", "label"), *rows])
    results = helpers.train(tiny_bert, data, tmp_path / "run", FOLDED).results
    assert not {"headline", "intervals"} & results.keys()
    assert "5 rows or fewer" in results["no_headline"]


@pytest.mark.parametrize("classes", [3, 21])
def test_one_row_of_each_class_gives_a_model_and_no_score(tiny_bert, tmp_path, capsys, classes):
    data, settings = INPUTS / f"one-row-per-class-{classes}.csv", FOLDED | {"train.folds": None}
    model = helpers.train(tiny_bert, data, tmp_path, settings)
    assert len(model.labels) == classes and "accuracy" not in model.results
    assert "nothing to score" in capsys.readouterr().err


@pytest.mark.report
def test_the_report_explains_the_model_that_made_each_mistake(tiny_bert, tmp_path, monkeypatch):
    rows = [(text, "ab"[n % 3 % 2]) for n, (text, _) in enumerate(helpers.reviews(40))]
    data = helpers.write_csv(tmp_path / "noise.csv", [("text", "label"), *rows])
    explain, agreeing = explanation.Explainer.explain, []

    def spy(self, texts, output, *rest):
        logits = helpers.run(self.model, *self.spec.tokenizer.batch(texts).values())
        agreeing.append(int(logits.argmax()) == output)
        return explain(self, texts, output, *rest)

    monkeypatch.setattr(explanation.Explainer, "explain", spy)
    settings = FOLDED | {"train.steps": 300, "train.recipe": "plain", "train.keep_best": False}
    model = helpers.train(tiny_bert, data, tmp_path / "run", settings | {"model.dropout": 0})
    assert model.evaluate(data)["accuracy"] > 0.9  # so that its words would tell of no mistake
    assert len(agreeing) > 2 and all(agreeing)


def test_the_last_step_names_the_runs_model_before_and_after_it_is_extended(
    tiny_bert, reviews, tmp_path
):
    settings = FOLDED | {"optim.schedule": "constant", "train.keep_every": 6}
    expected = helpers.train(tiny_bert, reviews, tmp_path, settings)("a fine film")["scores"]
    for steps in (12, 18):
        helpers.train(tiny_bert, reviews, tmp_path, settings | {"train.steps": steps})
        for name in (f"{tmp_path}@12", tmp_path / "kept/12"):
            assert nlm_jax.load(name)("a fine film")["scores"] == pytest.approx(expected, abs=1e-6)


def test_a_base_that_is_replaced_and_folds_that_are_cut_off_change_nothing(
    tiny_bert, reviews, tmp_path
):
    base, settings = shutil.copytree(tiny_bert, tmp_path / "base"), FOLDED | {"train.lora_rank": 2}
    expected = helpers.train(base, reviews, tmp_path / "calm", settings)

    def replace(_):
        tensors = helpers.load_file(tiny_bert / "model.safetensors")
        helpers.save_file({n: -t for n, t in tensors.items()}, tmp_path / "other")
        shutil.copyfile(tmp_path / "other", base / "model.safetensors")

    found = helpers.train(base, reviews, run := tmp_path / "run", settings, trackers=[replace])
    assert found.results["loss"] == expected.results["loss"]
    with pytest.raises(nlm_jax.NlmError, match="other weights"):
        nlm_jax.load(run / "adapter")

    shutil.copyfile(tiny_bert / "model.safetensors", base / "model.safetensors")
    (run / "results.json").unlink()
    (run / "folds.npz").write_bytes((run / "folds.npz").read_bytes()[:100])
    assert helpers.train(base, reviews, run, settings).results["loss"] == expected.results["loss"]


def test_an_estimator_is_calibrated_keeps_its_names_and_survives_a_refused_fit(tiny_bert, tmp_path):
    texts, labels = zip(*helpers.reviews(40), strict=True)
    names = {"positive": "C++", "negative": "1 star"}
    settings = helpers.QUICK | FOLDED | {"train.folds": None}
    fitted = TextClassifier(tiny_bert, settings).fit(texts, [[names[label]] for label in labels])
    assert set(fitted.predict(texts)) <= set(fitted.model_.labels) == {"C++", "1 star"}
    table = {"text": texts, "label": [names[label] for label in labels]}
    trained = helpers.train(tiny_bert, table, tmp_path, settings | {"train.round_shapes": True})
    expected = [[p["scores"][name] for name in fitted.classes_] for p in trained(texts)]
    np.testing.assert_allclose(fitted.predict_proba(texts), expected, atol=1e-5)
    assert "calibration_error" in trained.results

    with pytest.raises(nlm_jax.NlmError, match="empty"):
        fitted.fit(["", "a film"], ["x", "y"])
    with pytest.raises(ValueError, match="grade for each aspect"):
        fitted.fit(texts[:2], [[0, 2, 2], [1, 1, 0]])
    np.testing.assert_allclose(fitted.predict_proba(texts), expected, atol=1e-5)
    assert [*fitted.classes_] == ["1 star", "C++"]
