"""The default recipe on small files: every row trains, and the score is honest."""

import itertools
import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.errors import Interrupted
from nlm_jax.planning.preparation import prepare
from nlm_jax.tasks.fine_tuning import job as fine_tuning
from nlm_jax.tasks.fine_tuning.reading_checks import MULTILINGUAL
from tests import helpers
from tests.helpers import BAD, FILLER, GOOD

pytestmark = [pytest.mark.slow, pytest.mark.report]
THAI = [("อาหารอร่อยมาก" + "ก" * n, "good") for n in range(6)]
THAI += [("บริการแย่มาก" + "ก" * n, "bad") for n in range(6)]


def train(model, data, out, settings=None, task="classify", **arguments):
    """With none of the settings that ask for evaluations on the way."""
    settings = {"train.precision": "float32", "mesh.data": 1} | (settings or {})
    return nlm_jax.train(task, model=model, data=data, out=out, settings=settings, **arguments)


def written(path, rows):
    return helpers.write_csv(path, [("text", "label"), *rows])


def job_for(model, data, settings=None):
    settings = {"model.name": model, "data.train": data} | (settings or {})
    return prepare(apply(RunConfig("classify"), settings), model / "no-tokenizer")


@pytest.fixture(scope="module")
def small(tmp_path_factory, tiny_bert):
    folder = tmp_path_factory.mktemp("small")
    train(tiny_bert, written(folder / "data.csv", helpers.reviews(60)), folder / "run")
    return folder


def test_the_model_is_that_of_a_run_on_every_row_with_its_logits_scaled(small, tiny_bert, tmp_path):
    train(tiny_bert, small / "data.csv", tmp_path, {"data.eval_share": 0})
    unscored, ours = helpers.saved_weights(tmp_path), helpers.saved_weights(small / "run")
    scale = ours["classifier.weight"][0, 0] / unscored["classifier.weight"][0, 0]
    assert scale != 1
    for name, value in unscored.items():
        np.testing.assert_allclose(ours[name], value * scale ** ("classifier" in name), atol=1e-5)


def test_training_on_is_scored_only_on_rows_that_no_earlier_run_learned(small, tmp_path, capsys):
    again = train(small / "run", small / "data.csv", tmp_path / "again", {"train.steps": 2})
    assert "headline" not in again.results
    assert "has learned 60 of these rows" in capsys.readouterr().err

    fresh = [(f"{word} " * 3 + "films . " * n + ".", "positive") for n, word in enumerate(GOOD)]
    quoted = [(f"{text} {text}", label) for text, label in helpers.reviews(12)]
    learned = [(text.upper(), label) for text, label in helpers.reviews(60)]
    data = written(tmp_path / "more.csv", learned + quoted + fresh)
    folds = job_for(tmp_path / "again/model", data).data.all_folds
    assert sorted(example.texts[0] for example in folds.examples) == sorted(t for t, _ in fresh)

    moved = shutil.copytree(small / "run/model", tmp_path / "moved")
    results = train(moved, data, tmp_path / "run", {"train.steps": 2, "train.folds": 1}).results
    assert "If the starting model was fine-tuned on those rows" in results["headline"]["basis"]


def test_training_on_from_a_released_run_is_scored_on_the_rows_that_it_held_out():
    stored = Path(__file__).parents[1] / "released/format-1"
    model, data = stored / "encoder/model", stored / "reviews.csv"
    held_out = job_for(model, data, {"train.recipe": "plain"}).data.held_out.examples
    assert sorted(job_for(model, data).data.all_folds.examples) == sorted(held_out) != []


def test_with_nothing_to_calibrate_on_rare_classes_are_not_weighed_up(tiny_bert, tmp_path):
    rows = [(text, "rare" if n < 6 else "usual") for n, (text, _) in enumerate(helpers.reviews(60))]
    data = written(tmp_path / "data.csv", rows)
    assert job_for(tiny_bert, data).task.class_weights["rare"] > 4
    assert job_for(tiny_bert, data, {"data.eval_share": 0}).train.task.class_weights is None


def test_the_summary_and_the_report_open_with_the_estimate_and_its_basis(small, tiny_bert):
    results = nlm_jax.load(small / "run").results
    headline = results["headline"]
    assert (headline["value"], headline["rows"]) == (results["accuracy"], 60)
    assert headline["low"] < headline["value"] <= headline["high"]
    assert results["baselines"]["word_counts"]["accuracy"] > 0.8
    assert helpers.logged(small / "run")[-1]["eval_accuracy"] == results["accuracy"]

    again = ["--model", tiny_bert, "--data", small / "data.csv", "--out", small / "run"]
    printed = helpers.nlm("train", "classify", *again, "--set=train.precision=float32").stdout
    assert re.match(r"The accuracy is .*95% interval.*\nIt is cross-validated on 60 rows", printed)
    assert re.search(r"accuracy .*\(baseline 0.5, word counts .*, frozen encoder", printed)

    page = (small / "run/report.html").read_text(encoding="utf-8")
    parts = ["quotes rows of your data", "95% interval", "Word counts", "worst first"]
    parts += ["confident mistakes", "perfectly calibrated", "share of rows answered", "optim.lr"]
    assert (places := [page.index(part) for part in parts]) == sorted(places)
    assert not re.search(r"decode\.|embed\.|train\.mask_share|train\.patience", page)


def test_random_labels_on_near_copies_score_no_better_than_chance(tiny_bert, tmp_path):
    generator, rows = random.Random(0), []
    for words in generator.sample(list(itertools.combinations(FILLER, 3)), 60):
        text, label = " ".join(words), generator.choice("ab")
        rows += [(copy, label) for copy in (text, text.upper(), text.title().replace(" ", "  "))]
    data = written(tmp_path / "data.csv", rows)
    model = train(tiny_bert, data, tmp_path / "run", {"train.steps": 400, "model.dropout": 0})
    assert model.evaluate(data)["accuracy"] > 0.9
    headline = model.results["headline"]
    assert headline["low"] < 0.5
    assert headline["high"] - headline["low"] > 0.2  # as for 60 rows, and not 180
    assert max(max(found["scores"].values()) for found in model(FILLER)) < 0.8

    held_out = job_for(tiny_bert, data, {"data.eval_share": 0.3})
    assert "Texts in both splits, exactly or nearly: 0" in held_out.describe()
    assert len(held_out.data.held_out.examples) % 3 == 0
    other = written(tmp_path / "other.csv", [(f"{text} ".title(), a) for text, a in rows[:9:3]])
    assert len(job_for(tiny_bert, data, {"data.eval": other}).data.seen_in_both) == 3


def test_a_run_that_is_stopped_in_a_fold_resumes_to_the_same_end(
    small, tiny_bert, tmp_path, monkeypatch
):
    def counted(*arguments, rehearse=fine_tuning.rehearse):
        def batches():
            if len(folds) == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            yield from arguments[2]

        folds.append(arguments)
        return rehearse(*arguments[:2], batches(), arguments[3])

    folds = []
    monkeypatch.setattr(fine_tuning, "rehearse", counted)
    with pytest.raises(Interrupted, match="while cross-validating"):
        train(tiny_bert, small / "data.csv", tmp_path)
    train(tiny_bert, small / "data.csv", tmp_path)
    assert len(folds) == 6  # only the one that was cut short is run twice
    helpers.assert_same_weights(tmp_path, small / "run")
    assert helpers.logged(tmp_path) == helpers.logged(small / "run")


@pytest.mark.parametrize(
    ("rows", "settings", "trained", "folds"),
    [
        (16, {}, 16, 5),
        (600, {}, 600, 2),
        (1999, {}, 1999, 1),
        (2000, {}, 1800, 0),
        (2000, {"train.folds": 3}, 2000, 3),
        (100, {"train.folds": 0}, 90, 0),
        (100, {"data.eval_share": 0}, 100, 0),
        (100, {"train.recipe": "plain"}, 90, 0),
    ],
)
def test_how_the_rows_are_divided(rows, settings, trained, folds, tiny_bert, tmp_path):
    texts = itertools.islice(itertools.product(FILLER, repeat=4), rows)
    draws = random.Random(0)  # An unknown word of its own keeps a text from being a near-copy.
    texts = (f"{' '.join(words)} x{draws.randbytes(20).hex()}" for words in texts)
    data = written(tmp_path / "d.csv", [(text, "ab"[n % 2]) for n, text in enumerate(texts)])
    job = job_for(tiny_bert, data, settings)
    assert (len(job.train.examples), len(job.data.folds)) == (trained, folds)


def test_texts_that_are_cut_get_a_warning_and_windows_read_them_whole(tiny_bert, tmp_path):
    generator = random.Random(0)
    rows = [
        (" ".join(generator.choices(FILLER, k=30) + generator.choices(words, k=30)), label)
        for words, label in [(GOOD, "good"), (BAD, "bad")] * 40
    ]
    command = ["train", "classify", "--model", tiny_bert, "--set=mesh.data=1", "--json"]
    command += ["--data", written(tmp_path / "data.csv", rows), "--set=train.folds=2"]
    # This encoder is random, and the default rate is for a trained one.
    command += ["--set=optim.lr=3e-4"]
    cut = helpers.nlm(*command, "--out", tmp_path / "cut")
    assert "Warning: 100% of the texts are cut at 32 tokens" in cut.stderr
    assert re.search(r"Warning: .*worse than .* word counts.*truncation_side=left", cut.stderr)
    whole = helpers.nlm(*command, "--out", tmp_path / "whole", "--set=data.windows=true")
    assert "are cut" not in whole.stderr
    assert json.loads(whole.stdout)["accuracy"] > 0.9 > 0.75 > json.loads(cut.stdout)["accuracy"]
    assert not job_for(tmp_path / "whole/model", tmp_path / "data.csv").train.truncated.any()
    found = nlm_jax.load(tmp_path / "whole")([text for text, _ in rows[:10]])
    assert [one["label"] for one in found] == [label for _, label in rows[:10]]


def test_a_script_that_the_model_cannot_read_stops_the_run_before_it_begins(tiny_bert, tmp_path):
    data = written(tmp_path / "thai.csv", [(f"a {text} .", label) for text, label in THAI])
    with pytest.raises(NlmError, match=rf"cannot read .*thai.csv, line \d.*\n.*{MULTILINGUAL}"):
        train(tiny_bert, data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.hub
def test_thai_gets_the_encoder_that_the_english_one_names_when_it_refuses(tmp_path):
    config = apply(RunConfig("classify"), {"data.train": written(tmp_path / "thai.csv", THAI)})
    with pytest.raises(NlmError, match="100% of their characters") as refusal:
        prepare(apply(config, {"model.name": helpers.MINILM}), tmp_path / "tokenizer")
    (name,) = re.findall(r"--model (\S+),", str(refusal.value))
    job = prepare(config, tmp_path / "tokenizer")
    assert (job.start.name, job.warnings()) == (name, [])


@pytest.mark.parametrize("task", ["regress", "tag", "choose", "answer"])
def test_the_other_tasks_are_cross_validated_too(task, tiny_bert, tmp_path):
    def record(number, text):
        (word,), tokens = {*GOOD, *BAD} & {*text.split()}, text.split()
        return {
            "regress": {"text": text, "score": 100 + 50 * (word in GOOD)},
            "tag": {"tokens": tokens, "tags": ["B-MOOD" if t == word else "O" for t in tokens]},
            "choose": {"prompt": text, "choices": ["fine", *BAD[: 1 + number // 39]], "label": 0},
            "answer": {"question": "it", "context": text, "answer": word},
        }[task]

    lines = [json.dumps(record(n, text)) for n, (text, _) in enumerate(helpers.reviews(40))]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    settings = {"train.steps": 100, "train.folds": 2}
    results = train(tiny_bert, tmp_path / "data.jsonl", tmp_path / "run", settings, task).results
    headline = results["headline"]
    assert headline["rows"] == 16
    assert headline["low"] <= results[headline["metric"]] <= headline["high"]
    assert headline["value"] < 15 if task == "regress" else headline["value"] > 0.8
