"""What a command may replace, what reaches the terminal, and when there is nowhere to write."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import helpers
from tests.helpers import NLM, nlm


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
def test_only_an_earlier_output_is_replaced_unasked(name, trained, tmp_path):
    command = "predict", trained, "a great film", "--output", tmp_path / name
    assert [nlm(*command).exit_code for _ in "12"] == [0, 0]
    (tmp_path / name).write_text(mine := "text,label\nmy own,rows\n")
    refused = nlm(*command)
    assert (refused.exit_code, "--overwrite" in refused.stderr) == (2, True)
    assert (tmp_path / name).read_text() == mine
    assert nlm(*command, "--overwrite").exit_code == 0
    assert b"my own" not in (tmp_path / name).read_bytes()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_escape_codes_in_a_label_are_shown_and_not_sent(flags, tmp_path):
    rows = [
        ("text", "label"),
        ("fine", "\x1b[2Jgood"),
        ("dull", "\x9b31mbad"),
        ("é", "\x1b[2JGood"),
    ]
    result = nlm("data", "classify", helpers.write_csv(tmp_path / "a.csv", rows), *flags)
    printed = result.stdout + result.stderr
    assert ("[2Jgood" in printed, {"\x1b", "\x9b"} & set(printed)) == (True, set())


def test_the_names_of_runs_stay_text_in_a_comparison(trained, tmp_path):
    runs = [shutil.copytree(trained, tmp_path / name) for name in ("a$x_$b", "_old")]
    assert nlm("compare", *runs, "--out", tmp_path / "c.html").exit_code == 0
    page = (tmp_path / "c.html").read_text("utf-8")
    assert [page.count(f">{run.name}</text>") for run in runs] == [page.count("<svg")] * 2


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "a.txt").write_text(helpers.story(20))
    flags = "--data", tmp_path / "a.txt", "--out", tmp_path / "run", "--set=tokenizer.name=word"
    result = nlm("train", "lm", *flags, env={"NLM_CACHE": str(tmp_path / "a.txt")})
    assert (result.exit_code, "Set NLM_CACHE" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_closed_pipe_loses_no_output_and_a_damaged_program_is_compiled_again(trained, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"NLM_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [*NLM, "predict", trained, "a great film", "--json", "--output", tmp_path / "o.csv"]
    reading, writing = os.pipe()
    os.close(reading)
    subprocess.run(command, env=environment, stdout=writing, stderr=writing, check=True)
    os.close(writing)
    assert "a great film,positive" in (tmp_path / "o.csv").read_text("utf-8")

    programs = list(tmp_path.glob("compiled/*/*-cache"))
    assert programs
    for program in programs:
        program.write_bytes(b"damaged")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "cache" not in result.stderr
    assert b"damaged" not in [path.read_bytes() for path in tmp_path.glob("compiled/*/*-cache")]


FULL = """
import resource, signal
from nlm_jax.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
main()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the size of files")
def test_a_full_disk_ends_in_one_message_with_the_cause(tiny_bert, reviews, tmp_path):
    flags = helpers.as_flags(helpers.QUICK | {"train.steps": 2, "train.recipe": "plain"})
    flags += ["--model", tiny_bert, "--data", reviews, "--out", tmp_path / "run"]
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", FULL, "train", "classify", *flags]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert "File too large.\n" in result.stderr.rpartition("Error: ")[2], result.stderr
