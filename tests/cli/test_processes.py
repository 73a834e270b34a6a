"""What only a whole process can show."""

import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import resources

import pytest

from nlm_jax.api.demo import SENTENCES
from tests import helpers
from tests.helpers import NLM
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow


def printed_and_imported(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nlm_jax", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_training_a_tokenizer_loads_no_jax(tmp_path):
    (data := tmp_path / "story.txt").write_text(helpers.story(30))
    flags = f"--data={data}", "--vocab-size=60", f"--out={tmp_path / 'tokenizer'}"
    _, imported = printed_and_imported("tokenizer", "train", "bpe", *flags)
    assert "tokenizers" in imported and "jax" not in imported


def test_importing_the_package_and_asking_for_help_load_no_jax():
    printed, imported = printed_and_imported("--help")
    assert "predict" in printed
    assert "nlm_jax.cli.commands" in imported
    assert "jax" not in imported


def test_a_run_started_twice_or_killed_ends_with_the_same_weights(tiny_bert, reviews, tmp_path):
    settings = {"train.steps": 90, "train.checkpoint_every": 7, "train.log_every": 1}
    settings |= {"train.metric": "loss", "train.patience": 0}
    command = [*NLM, "train", "classify", "--model", tiny_bert, "--data", reviews]
    command += helpers.as_flags(helpers.QUICK | settings)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    rivals = [subprocess.Popen([*command, "--out", whole], stderr=subprocess.PIPE) for _ in "ab"]
    said = [rival.communicate()[1] for rival in rivals]
    assert sorted(rival.returncode for rival in rivals) == [0, 2]
    assert sum(b"Another process is training" in words for words in said) == 1

    log = parts / "metrics.jsonl"
    for lines, cause, code in [
        (12, signal.SIGKILL, -9),
        (30, signal.SIGTERM, 143),
        (50, signal.SIGKILL, -9),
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


def test_a_killed_download_recovers_and_the_model_then_works_offline(trained, tmp_path):
    command, victims = [*NLM, "predict", "owner/model", "a great film"], []

    def halfway(name):
        if name == "model.safetensors" and victims:
            victims.pop().kill()

    def predict(environment):
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    files = {path.name: data for path, data in helpers.contents(trained / "model").items()}
    with serving("owner/model", files, tmp_path, halfway) as environment:
        victims.append(process := subprocess.Popen(command, env=environment))
        assert process.wait() == -signal.SIGKILL
        early = predict(environment | {"HF_HUB_OFFLINE": "1"})
        assert (early.returncode, "network" in early.stderr) == (2, True)
        assert predict(environment).stdout.startswith("positive")
    assert predict(environment).stdout.startswith("positive")


def test_accents_and_spaces_in_paths_work_in_an_ascii_locale(tiny_bert, reviews, tmp_path):
    model = shutil.copytree(tiny_bert, tmp_path / "mes données/modèle")
    data, out = shutil.copy(reviews, model.with_name("é.csv")), model.with_name("résultat 1")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*NLM, "train", "classify", "--model", model, "--data", data, "--out", out]
    flags = helpers.as_flags(helpers.QUICK | {"train.steps": 2})
    subprocess.run([*command, *flags], env=environment, check=True)
    assert (out / "checkpoints/2").is_dir()
    assert helpers.nlm("predict", out, "naïve").exit_code == 0


def test_a_second_run_compiles_nothing_large(trained, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"NLM_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    first, second = (
        subprocess.run([*NLM, "predict", trained, "a film"], env=environment, capture_output=True)
        for _ in range(2)
    )
    hit = b"cache hit for 'jit__forward'"
    assert (hit in first.stderr, hit in second.stderr, second.stdout) == (False, True, first.stdout)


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
