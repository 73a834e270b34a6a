"""The docs' examples run, and their tables cover what there is."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import nlm_jax
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.config.settings import KEYS, read_experiment
from nlm_jax.parameters import split_parameters
from tests import helpers

ROOT = Path(__file__).parent.parent
NOT_AT_HAND = ("tatoeba", "mnli", "qqp", "qnli", "squad", "swag")  # made by a script, or large
BRIEF = ["--set=train.steps=2", "--set=mesh.data=1"]
NARROW = ["--set=model.layers=1", "--set=model.width=32", "--set=model.heads=2"]
WRITERS = {
    "openai-community/gpt2": "decoder",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "decoder",
    "google-t5/t5-small": "encoder-decoder",
}


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "../README",
        "fine-tuning",
        helpers.on_request("generation"),
        "python",
        "tokenizers",
        "embeddings",
        "bert",
        "scaling",
        "experiments",
        "extending",
        helpers.on_request("before-transformers"),
        "figures",
    ],
)
def test_a_guides_examples_run(name, tiny_bert, reviews, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NLM_DATA", raising=False)
    for model in ("google-bert/bert-base-uncased", helpers.MINILM):  # folders win over hub names
        shutil.copytree(tiny_bert, model)
    for model, family in WRITERS.items():
        shutil.copytree(ROOT / f"tests/released/format-1/{family}/model", model)
    for data in ("reviews.csv", "test.csv"):
        shutil.copy(reviews, data)
    stars = [(text, 5 if label == "positive" else 1) for text, label in helpers.reviews(40)]
    helpers.write_csv(Path("stars.csv"), [("text", "stars"), *stars])
    for data in ("pairs.tsv", "test.tsv"):
        Path(data).write_text("".join(f"{t}\t{t[::-1]}\n" for t, _ in helpers.reviews(40)))
    Path("similar.tsv").write_text("film\tbook\t8\nfilm\tvery\t1\n")
    for data, lines in {"book.txt": 100, "other.txt": 10, "sources.txt": 2}.items():
        Path(data).write_text(helpers.story(lines))
    Path("exercise.txt").write_text("aab baac aab baac caaba aac\n")
    Path("names.conll").write_text("a O\nfilm B-THING\n\nthe O\nbook B-THING\n\n" * 4)
    records = {
        "questions": {"question": "it", "context": "a film", "answer": "film"},
        "endings": {"prompt": "it", "choices": ["is", "was"], "label": 1},
    }
    for stem, record in records.items():
        Path(f"{stem}.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
    blocks = re.findall(r"```(sh|python|toml)\n(.*?)```", page(f"docs/{name}.md"), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "toml":
            Path("rates.toml").write_text(code)
            continue
        if language == "python":
            exec(code, {})
            continue
        for line in re.split(r"\n+| && ", code.strip()):
            # CI runs the set-up and the demo from a wheel, and tests/figures draws them all.
            if line.startswith(("python3 ", ".venv/", "nlm figure all")):
                continue
            brief = BRIEF if line.startswith(("nlm train ", "nlm sweep ")) else []
            if line.startswith(("nlm train lm --data", "nlm train translate --data")):
                brief = NARROW + BRIEF
            result = helpers.nlm(*shlex.split(line)[1:], *brief)
            assert result.exit_code == 0, result.stderr


KILLED_AT_150 = """
import os, numpy as np
draws = np.random.default_rng
np.random.default_rng = lambda step: os.kill(os.getpid(), 9) if step == 150 else draws(step)
"""


@pytest.mark.slow
def test_the_guide_to_fit_is_killed_and_resumes_to_identical_weights(tmp_path, monkeypatch, capsys):
    def run(folder):
        monkeypatch.chdir(folder)
        exec(code, names := {})
        return split_parameters(names["trained"])[1]

    (code,) = re.findall(r"```python\n(.*?)```", page("docs/fit.md"), re.DOTALL)
    (cut := tmp_path / "cut").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED_AT_150 + code], cwd=cut).returncode == -9
    whole, resumed = run(tmp_path), run(cut)
    assert "Resuming from step 100" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    assert whole["layers.0.kernel"].addressable_shards[0].data.shape == (8, 16)
    first, *_, last = helpers.logged(cut / "runs/muon")
    assert last["loss"] < first["loss"] / 2


def test_every_key_and_public_name_is_documented():
    assert [key for key in KEYS if f"`{key}`" not in page("docs/commands.md")] == []
    names = [*nlm_jax.ops.__all__, *nlm_jax.layers.__all__, *nlm_jax.models.__all__]
    assert [name for name in names if f"`{name}`" not in page("docs/python.md")] == []
    zoo = page("docs/models.md") + page("docs/before-transformers.md")
    assert [name for name in ALL_PRESETS if f"`{name}`" not in zoo] == []


def test_a_users_attention_and_task_take_under_fifty_lines():
    code, *_ = re.findall(r"```python\n(.*?)```", page("docs/extending.md"), re.DOTALL)
    assert code.count("\n") < 50


def test_links_lead_to_files_and_headings():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page(path)):
            file = path.parent / (target or path.name)
            assert file.exists(), (path.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", page(file).lower())
                anchors = {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}
                assert anchor in anchors, (path.name, target, anchor)


@pytest.mark.data
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/**/*.toml")), ids=lambda path: path.stem
)
def test_an_experiment_names_known_keys_and_files(path):
    source = read_experiment(path).data.train
    if path.stem not in NOT_AT_HAND:
        assert all(
            Path(name).is_file() for name in ([source] if isinstance(source, str) else source)
        )
