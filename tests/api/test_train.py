import html
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError, ops
from nlm_jax.api import train
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.planning import device_settings
from nlm_jax.runtime import hardware
from tests import helpers

pytestmark = pytest.mark.report


def resolved(model, data, settings):
    sources = {"data.train": data, "model.name": model}
    return train.resolved(train.configured("classify", None, sources, settings))


def test_a_run_learns_and_its_results_are_those_of_its_saved_model(trained, tmp_path):
    model, fresh = nlm_jax.load(trained), helpers.reviews(50, seed=1)
    assert [p["label"] for p in model(text for text, _ in fresh)] == [label for _, label in fresh]
    assert model.labels == ("negative", "positive")
    assert (model.results["accuracy"], model.results["baseline"]["accuracy"]) == (1, 0.5)
    best = [line for line in helpers.logged(trained) if line["step"] == model.results["best_step"]]
    assert (best[-1]["eval_accuracy"], model.results["best_step"]) == (1, 200)

    moved = nlm_jax.load(shutil.copytree(trained / "model", tmp_path / "moved"))
    assert moved("a great film") == model("a great film")


def test_the_plain_recipe_saves_the_best_checkpoint_as_it_is(tiny_bert, reviews, tmp_path):
    results = helpers.train(tiny_bert, reviews, tmp_path, {"train.recipe": "plain"}).results
    best = [line for line in helpers.logged(tmp_path) if line["step"] == results["best_step"]]
    assert best[-1]["eval_loss"] == pytest.approx(results["loss"], rel=1e-4)
    assert helpers.logged(tmp_path)[0]["loss"] == pytest.approx(np.log(2), abs=0.05)
    assert "also chose the checkpoint" in results["headline"]["basis"]
    assert json.loads((tmp_path / "model/config.json").read_text())["num_hidden_layers"] == 2


@pytest.mark.parametrize("recipe", ["plain", "adaptive"])
def test_a_packed_batch_has_the_loss_and_gradients_of_the_padded_batch(recipe, tiny_bert, reviews):
    settings = helpers.QUICK | {"train.class_weights": {"positive": 3}, "train.recipe": recipe}
    plan = resolved(tiny_bert, reviews, settings)
    graph, parameters = split_parameters(plan.module())
    batch = plan.batches(0)
    assert len(batch["weights"]) < plan.batches.examples(0) == 16

    chosen = [plan.data.train.examples[index] for index in plan.data.order(plan.config).batch(0)]
    rows = [plan.data.spec.tokenizer.encode(example.texts[0]) for example in chosen]
    ids = np.array([row + [0] * (16 - len(row)) for row in rows])
    labels = np.array([example.label == "positive" for example in chosen], int)

    def padded(parameters):
        logits = join_parameters(graph, parameters)(ids, (ids > 0).astype(int))
        return (ops.cross_entropy(logits, labels) * (1 + 2 * labels)).sum()

    def packed(parameters):
        return plan.loss(join_parameters(graph, parameters), batch, None)[0]

    both = [jax.jit(jax.value_and_grad(loss))(parameters) for loss in (packed, padded)]
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), *both)


def test_devices_and_accumulation_do_not_change_the_run(tiny_bert, reviews, tmp_path):
    def log(name, settings):
        common = {"train.steps": 14, "model.dropout": 0, "train.class_weights": {"positive": 3}}
        helpers.train(tiny_bert, reviews, tmp_path / name, common | settings)
        return [value for line in helpers.logged(tmp_path / name) for value in line.values()]

    one = log("one", {})
    assert_allclose(log("four", {"mesh.data": 4}), one, atol=1e-4)
    assert_allclose(log("parts", {"mesh.data": 2, "train.accumulate": 3}), one, atol=1e-4)


def test_bfloat16_learns_too_and_saves_float32(tiny_bert, reviews, tmp_path, trained):
    model = helpers.train(tiny_bert, reviews, tmp_path, {"train.precision": "bfloat16"})
    assert model.results["accuracy"] == 1
    assert helpers.logged(tmp_path) != helpers.logged(trained)
    assert {value.dtype.name for value in helpers.saved_weights(tmp_path).values()} == {"float32"}


@pytest.mark.slow
def test_regression_learns_scores_of_any_size_and_continues_from_its_head(tiny_bert, tmp_path):
    rows = [
        (text, 90_000 if label == "positive" else 50_000) for text, label in helpers.reviews(200)
    ]
    data = helpers.write_csv(tmp_path / "prices.csv", [("text", "price"), *rows])
    first = helpers.train(tiny_bert, data, tmp_path / "first", task="regress")
    assert first.results["rmse"] < 5000 < first.results["baseline"]["rmse"]
    assert first("a great film")["value"] == pytest.approx(90_000, rel=0.1)
    # The loss is in the labels' units, and the fitted head starts a little below their variance.
    assert 0.5 < helpers.logged(tmp_path / "first")[0]["loss"] / 20_000**2 < 1
    assert "The largest errors" in (tmp_path / "first/report.html").read_text(encoding="utf-8")

    second = helpers.train(
        tmp_path / "first", data, tmp_path / "second", {"optim.lr": 1e-12}, "regress"
    )
    assert second.results["rmse"] == pytest.approx(first.results["rmse"], rel=1e-3)


@pytest.mark.slow
def test_the_report_shows_the_mistakes_as_text_and_fetches_nothing(
    trained, reviews, tmp_path, capsys
):
    hostile = "great " * 8 + "<script>alert(1)</script> $x$ [/s]"
    rows = [(hostile, "negative"), ("great " * 40, "positive"), *helpers.reviews(3)]
    held_out = helpers.write_csv(tmp_path / "dev.csv", [("text", "label"), *rows])
    helpers.train(trained, reviews, tmp_path / "run", {"optim.lr": 1e-9}, eval_data=held_out)
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert html.escape(hostile) in re.sub(r"</?span[^>]*>", "", page)
    assert not re.search(r"""<script|<link|src=|href="[^#]|url\([^#]""", page)
    assert page.count("<svg") == 4
    assert re.findall(r"<td[^>]*rgba[^>]*>(\d+)<", page) == ["2", "1", "0", "2"]

    printed = capsys.readouterr().err
    assert "'negative' 100 (50%), 'positive' 100 (50%)" in printed
    assert "20.0% truncated (1) at 32 tokens" in printed
    assert re.search(r"in both splits, exactly or nearly: 3.*\n.*dev.csv, line 4", printed)
    assert "random weights" not in printed


def test_running_a_finished_run_again_changes_nothing(trained, tiny_bert, reviews, tmp_path):
    before = helpers.contents(trained)
    moved = shutil.copy(reviews, tmp_path / "renamed.csv")
    free = {
        "mesh.data": 2,
        "train.log_every": 7,
        "train.checkpoint_every": 3,
        "train.accumulate": 2,
    }
    assert helpers.train(tiny_bert, moved, trained, free).results == nlm_jax.load(trained).results
    assert helpers.contents(trained) == before


def test_a_changed_run_is_refused_with_the_change_named(trained, tiny_bert, reviews, tmp_path):
    before = helpers.contents(trained)
    other_data = helpers.write_csv(
        tmp_path / "other.csv", [("text", "label"), *helpers.reviews(200, 1)]
    )
    cased = shutil.copytree(tiny_bert, tmp_path / "cased")
    (cased / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    for model, data, settings, message in [
        (cased, reviews, {}, "model.name was"),
        (tiny_bert, reviews, {"train.seed": 1}, "train.seed was 0, and is now 1"),
        (tiny_bert, reviews, {"optim.lr": "auto"}, "optim.lr was 0.005"),
        (tiny_bert, other_data, {}, "data.train was"),
        (helpers.write_tiny_bert(tmp_path, layers=1), reviews, {}, "model.name was"),
    ]:
        with pytest.raises(NlmError, match=message):
            helpers.train(model, data, trained, settings)
    assert helpers.contents(trained) == before


@pytest.mark.slow
def test_auto_precision_stays_as_it_was_resolved(
    tiny_bert, reviews, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)  # a relative --out, too
    request.addfinalizer(hardware.present_devices.cache_clear)
    for machine in ("float32", "bfloat16"):
        monkeypatch.setattr(hardware, "fastest_precision", lambda machine=machine: machine)
        hardware.present_devices.cache_clear()
        helpers.train(tiny_bert, reviews, "run", {"train.precision": "auto"})
        assert json.loads(Path("run/config.json").read_text())["train"]["precision"] == "float32"
        Path("run/results.json").unlink()


def test_a_folder_with_other_things_in_it_is_not_used(tiny_bert, reviews, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(NlmError, match="is not a run folder"):
        helpers.train(tiny_bert, reviews, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_two_runs_cannot_share_a_folder(tiny_bert, reviews, tmp_path):
    with nlm_jax.Run(tmp_path), pytest.raises(NlmError, match="Another process"):
        helpers.train(tiny_bert, reviews, tmp_path)


def test_a_batch_too_large_for_memory_is_accumulated(tiny_bert, reviews, monkeypatch):
    assert resolved(tiny_bert, reviews, {"mesh.data": 1}).config.train.accumulate == 1
    monkeypatch.setattr(device_settings, "ACTIVATIONS_ON_A_CPU", 100_000)
    assert 1 < resolved(tiny_bert, reviews, {"mesh.data": 1}).config.train.accumulate <= 16


def test_evaluation_counts_each_row_once_on_any_mesh(trained, tmp_path):
    rows = [(text, "positive") for text, _ in helpers.reviews(333, seed=2)]
    data = helpers.write_csv(tmp_path / "test.csv", [("text", "label"), *rows])
    for devices in (1, 3, 4):
        scores = nlm_jax.load(trained, settings={"mesh.data": devices}).evaluate(data)
        assert (scores["rows"], scores["accuracy"]) == (333, 166 / 333)
