"""What only a whole process can show."""

import os
import signal
import subprocess
import sys
import time
from importlib import resources

import pytest

from nlm_jax.api.demo import SENTENCES
from tests import helpers

pytestmark = pytest.mark.slow
NLM = [sys.executable, "-m", "nlm_jax"]


def test_importing_the_package_and_asking_for_help_load_no_jax():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nlm_jax", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "predict" in result.stdout
    assert "nlm_jax.cli.commands" in imported
    assert "jax" not in imported


def test_killed_and_run_again_a_run_ends_with_identical_weights(tiny_bert, reviews, tmp_path):
    settings = {"train.steps": 150, "train.checkpoint_every": 7, "train.log_every": 1}
    settings |= {"train.metric": "loss", "train.patience": 0}
    command = [*NLM, "train", "classify", "--model", tiny_bert, "--data", reviews]
    command += helpers.as_flags(helpers.QUICK | settings)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    subprocess.run([*command, "--out", whole], check=True)

    log = parts / "metrics.jsonl"
    for lines, cause, code in [
        (20, signal.SIGKILL, -9),
        (50, signal.SIGTERM, 143),
        (90, signal.SIGKILL, -9),
    ]:
        with subprocess.Popen([*command, "--out", parts]) as process:
            while process.poll() is None and not (
                log.exists() and log.read_text().count("\n") > lines
            ):
                time.sleep(0.005)
            process.send_signal(cause)
        assert process.returncode == code
    assert "has not finished" in helpers.nlm("predict", parts, "a film").stderr
    last = subprocess.run([*command, "--out", parts], check=True, capture_output=True, text=True)

    assert "Resuming from step" in last.stderr
    helpers.assert_same_weights(whole, parts)
    assert helpers.logged(parts) == helpers.logged(whole)


def test_the_demo_offline_says_what_it_needs_and_how_to_pass_a_folder(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = subprocess.run(
        [*NLM, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert helpers.MINILM in result.stderr
    assert "--model FOLDER" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.hub
def test_the_demo_classifies_the_lectures_sentences_without_having_seen_them(tmp_path):
    bundled = (resources.files("nlm_jax.api") / "demo_reviews.tsv").read_text(encoding="utf-8")
    assert not any(sentence.lower() in bundled.lower() for sentence in SENTENCES)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    printed = subprocess.check_output([*NLM, "demo", "--json", "--out", tmp_path], env=environment)
    assert [row["label"] for row in helpers.json_lines(printed)] == ["positive", "negative"]
