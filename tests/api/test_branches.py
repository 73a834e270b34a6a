"""Keeping checkpoints, extending a run, and branching from one."""

import json
import shutil

import pytest

import nlm_jax
from nlm_jax import NlmError
from tests import helpers

LM = helpers.SMALL | {
    "model.dropout": 0.1,
    "data.max_length": 24,
    "tokenizer.name": "character",
    "train.batch_size": 4,
    "train.eval_every": 20,
    "train.keep_every": 20,
    "optim.schedule": "constant",
    "optim.warmup_steps": 3,
    "decode.max_new_tokens": 2,
}
ONE_DEVICE = {"mesh.data": 1}


class Stop(Exception):
    pass


def stop_at(step):
    def tracker(line):
        if line["step"] == step:
            raise Stop

    return tracker


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """They differ in length, so that the batches' shapes have to be chosen."""
    path = tmp_path_factory.mktemp("documents") / "documents.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text, _ in helpers.reviews(150)))
    return path


def train(data, out, steps, settings=None, **options):
    settings = LM | {"train.steps": steps} | (settings or {})
    return nlm_jax.train("lm", data=data, out=out, settings=settings, **options)


@pytest.fixture(scope="module")
def sixty(documents):
    train(documents, out := documents.with_name("sixty"), 60)
    return out


def test_a_run_that_is_extended_is_the_longer_run_bit_for_bit(documents, sixty, tmp_path):
    short = train(documents, tmp_path, 40, {"train.keep_every": None})
    with pytest.raises(Stop):
        train(documents, tmp_path, 60, {"train.keep_every": None}, trackers=[stop_at(50)])
    with pytest.raises(NlmError, match=r"has not finished(.|\n)*@40"):
        nlm_jax.load(tmp_path)
    assert train(documents, tmp_path, 60).results["steps"] == 60
    assert helpers.logged(tmp_path) == helpers.logged(sixty)
    helpers.assert_same_weights(tmp_path, sixty)
    earlier = nlm_jax.load(f"{tmp_path}@40", settings=ONE_DEVICE)
    assert earlier.score("the", " film") == short.score("the", " film")


def test_a_branch_inherits_all_and_is_its_parent_bit_for_bit_even_without_it(sixty, tmp_path):
    parent, out = shutil.copytree(sixty, tmp_path / "parent"), tmp_path / "branch"
    before, settings = helpers.contents(parent), {"train.branch": f"{parent}@20"}
    with pytest.raises(Stop):
        nlm_jax.train("lm", out=out, settings=settings, trackers=[stop_at(30)])
    assert helpers.contents(parent) == before
    shutil.rmtree(parent)
    assert helpers.nlm("train", "lm", "--from", f"{parent}@20", "--out", out).exit_code == 0
    assert helpers.logged(out) == helpers.logged(sixty)
    helpers.assert_same_weights(out, sixty)


@pytest.mark.parametrize(
    ("steps", "shares"),
    [(24, [1, 3 / 4, 2 / 4, 1 / 4]), (30, [1] * 5 + [5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6])],
)
def test_a_cool_down_falls_from_the_parents_rate(sixty, tmp_path, steps, shares):
    settings = {"train.branch": f"{sixty}@20", "optim.schedule": "wsd", "train.steps": steps}
    nlm_jax.train("lm", out=tmp_path, settings=settings)
    rates = [line["lr"] for line in helpers.logged(tmp_path) if "lr" in line]
    assert rates[19:] == pytest.approx([1e-2 * share for share in [1, *shares]])


def test_a_kept_step_is_a_model_with_the_loss_that_was_logged_there(documents, tmp_path):
    run, settings = tmp_path / "run", {"data.eval": documents}
    with pytest.raises(Stop):
        train(documents, run, 60, settings, trackers=[stop_at(45)])
    for line in (line for line in helpers.logged(run) if "eval_loss" in line):
        found = nlm_jax.load(f"{run}@{line['step']}", settings=ONE_DEVICE).evaluate(documents)
        assert found["loss"] == pytest.approx(line["eval_loss"], abs=1e-5)
    assert line["step"] == 40
    with pytest.raises(NlmError, match="no model of step 30, only of 20, 40"):
        nlm_jax.load(f"{run}@30")

    train(documents, run, 60, settings | {"train.keep_every": None, "train.checkpoint_every": 5})
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["20", "40", "55", "60"]
    with pytest.raises(NlmError, match=r"--set train\.steps=55"):
        nlm_jax.load(f"{run}@55")
    settings = {"train.branch": f"{run}@55", "train.steps": 55}
    assert nlm_jax.train("lm", out=tmp_path / "at", settings=settings).results["best_step"] == 55


def test_a_schedule_that_has_fallen_says_to_branch(documents, tmp_path):
    train(documents, tmp_path, 4, linear := {"optim.schedule": "linear", "optim.warmup_steps": 0})
    before = helpers.contents(tmp_path)
    with pytest.raises(NlmError, match=r"cannot be extended.*\nBranch .* --from"):
        train(documents, tmp_path, 8, linear)
    assert helpers.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("step", "settings", "message"),
    [
        ("@25", {}, "steps 20, 40, 60"),
        ("", {}, "names no checkpoint"),
        ("@40", {"train.steps": 10}, "set it to 50"),
        ("@20", {"train.batch_size": 8}, r"place in the data, but:\s+train.batch_size was 4"),
        ("@20", {"optim.name": "lion"}, "optim.name was"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(sixty, tmp_path, step, settings, message):
    with pytest.raises(NlmError, match=message):
        nlm_jax.train(
            "lm", out=tmp_path / "new", settings={"train.branch": f"{sixty}{step}"} | settings
        )
    assert not (tmp_path / "new").exists()


def test_a_cross_validated_classifier_is_extended_by_epochs(tiny_bert, reviews, tmp_path):
    def run(name, epochs):
        settings = {"train.epochs": epochs, "train.steps": None, "train.eval_every": None}
        settings |= {"optim.schedule": "constant", "optim.warmup": 0, "train.folds": 1}
        settings["train.keep_every"] = 100
        return helpers.train(tiny_bert, reviews, tmp_path / name, settings).results["loss"]

    first, calibrated = run("extended", 1), helpers.contents(tmp_path / "extended/model")
    shutil.copytree(tmp_path / "extended", tmp_path / "killed")
    (tmp_path / "killed/results.json").unlink()  # as if it was killed after its folds
    assert first != run("extended", 2) == run("killed", 2) == run("whole", 2)
    helpers.assert_same_weights(tmp_path / "extended", tmp_path / "whole")
    kept = helpers.contents(tmp_path / "extended/kept/13")
    assert sorted(kept.values()) == sorted(calibrated.values())


def test_pre_training_goes_on_while_the_held_out_loss_gets_worse(tmp_path):
    (text := tmp_path / "text.txt").write_text("ab" * 450 + "aabb" * 25)
    results = train(text, tmp_path / "run", 30, {"train.eval_every": 2}).results
    assert results["steps"] == 30 > results["best_step"] + 12
