"""A run that starts from another run's model, or from a model that is edited meanwhile."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.api.train import configured, prepared
from nlm_jax.data.batching.batches import BatchPlan
from nlm_jax.files import read_json
from tests import helpers, stand_in_hub

SETTINGS = helpers.SMALL | {"tokenizer.name": "word", "data.max_length": 8, "train.steps": 5}
SETTINGS |= {"train.batch_size": 8, "data.eval_share": 0}


def test_each_further_run_begins_with_what_none_has_seen(tmp_path, monkeypatch):
    (data := tmp_path / "story.txt").write_text(helpers.story(110))
    seen, placement = [], BatchPlan.placement

    def recording(plan, examples):
        found = placement(plan, examples)
        seen.extend(found[0][found[0] >= 0].tolist())
        return found

    monkeypatch.setattr(BatchPlan, "placement", recording)
    nlm_jax.train("lm", data=data, out=tmp_path / "a", settings=SETTINGS)
    further = {k: v for k, v in SETTINGS.items() if not k.startswith(("model", "tokenizer"))}
    nlm_jax.train("lm", model=tmp_path / "a", data=data, out=tmp_path / "b", settings=further)
    assert len(set(seen)) == len(seen) == 80

    sources = {"model.name": tmp_path / "b", "data.train": data, "train.batch_size": 3}
    config = configured("lm", None, further, sources)
    order = (third := prepared(config)).order(config)
    left = len(third.train.sizes) - 80
    seen += np.concatenate([order.batch(step) for step in range(-(-left // 3))]).tolist()
    assert sorted(seen) == list(range(len(third.train.sizes)))


def stop(line):
    signal.raise_signal(signal.SIGTERM)


def test_only_an_edit_that_changes_the_starting_model_blocks_a_resume(tiny_bert, reviews, tmp_path):
    start, settings = shutil.copytree(tiny_bert, tmp_path / "start"), {"train.steps": 4}
    arguments = start, reviews, tmp_path / "run", settings | {"train.recipe": "plain"}
    with pytest.raises(KeyboardInterrupt):
        helpers.train(*arguments, trackers=[stop])
    helpers.edit_json(start / "config.json", hidden_act="relu")
    with pytest.raises(NlmError, match=r"model\.name\) has changed"):
        helpers.train(*arguments)
    helpers.edit_json(start / "config.json", hidden_act="gelu", transformers_version="9")
    assert helpers.train(*arguments).results["steps"] == 4


@pytest.mark.slow
def test_a_run_resumes_with_its_revision_after_the_hubs_model_has_changed(
    tiny_bert, reviews, tmp_path
):
    files = {path.name: path.read_bytes() for path in tiny_bert.iterdir()}
    flags = helpers.as_flags(helpers.QUICK | {"train.steps": 2, "train.recipe": "plain"})
    train = ["train", "classify", "--model", "owner/model", "--data", reviews, *flags]

    def nlm(*arguments):
        return subprocess.run([*helpers.NLM, *arguments], env=env, capture_output=True, text=True)

    with stand_in_hub.serving("owner/model", files, tmp_path / "hub") as env:
        assert nlm(*train, "--out", tmp_path / "run").returncode == 0
        first = stand_in_hub.commit_of(files)
        assert read_json(tmp_path / "run/config.json")["revision"] == first
        (tmp_path / "run/results.json").unlink()
        files["vocab.txt"] = files["vocab.txt"].replace(b"great", b"grand")
        assert "Resuming from step 2" in nlm(*train, "--out", tmp_path / "run").stderr
        shown = [
            nlm("tokenizer", "show", f"owner/model@{at}", "great") for at in ("main", first, "no")
        ]
    assert ["great" in result.stdout for result in shown[:2]] == [False, True]
    assert "has no revision no" in shown[2].stderr


def test_conversations_too_long_are_counted_and_the_advice_keeps_them_whole(tmp_path, capsys):
    chats = [{"prompt": "a film " * n, "completion": "great"} for n in (1, 9)]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    tokenizer = nlm_jax.tokenizers.train_tokenizer("word", ["a film great"], 10)
    tokenizer.save(tmp_path / "words")
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    helpers.edit_json(tmp_path / "words/tokenizer_config.json", chat_template=template)
    settings = SETTINGS | {"tokenizer.name": tmp_path / "words", "model.name": "llama-tiny"}
    prepared(configured("lm", None, settings, {"data.train": data}))
    said = capsys.readouterr().err
    assert "1 of 2 conversation(s)" in said and "lack the start. data.max_length=18" in said
    whole = {"data.train": data, "data.max_length": 18}
    assert len(prepared(configured("lm", None, settings, whole)).train.sizes) == 2
